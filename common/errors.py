"""Talking to the user: mistakes without a traceback, warnings and progress."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


class UserError(Exception):
    """A problem with a flag or a file. The message names it and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def warn(message: str) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)


def progress(*values: Any, **options: Any) -> Any:
    """A progress bar that keeps log files short."""
    return tqdm(*values, mininterval=0.3 if sys.stderr.isatty() else 30, maxinterval=60, **options)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def plain_errors() -> Iterator[None]:
    """Wraps a script's `main`: bad input and refused file operations end with one message."""
    try:
        yield
    except (UserError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


@contextmanager
def as_user_error(message: str) -> Iterator[None]:
    """The Hub's clients raise many unrelated types, which change with their HTTP library."""
    try:
        yield
    except Exception as error:
        raise UserError(f"{message} ({first_line(error)})") from None
