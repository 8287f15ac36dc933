"""Messages for the user: errors without a traceback, warnings and progress bars."""

import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from huggingface_hub.errors import GatedRepoError
from tqdm import tqdm


class UserError(Exception):
    """A problem with a flag or a file. The message names it and the remedy."""


def require(condition: object, message: str) -> None:
    """Raises `UserError` with this message unless the condition is true."""
    if not condition:
        raise UserError(message)


def warn(message: str) -> None:
    """Prints a warning to stderr without breaking a progress bar."""
    tqdm.write(f"warning: {message}", file=sys.stderr)


def warn_in_main_process(message: str) -> None:
    """Warns of something that every process of a run finds, but only in the first of them."""
    if os.environ.get("RANK", "0") == "0":
        warn(message)


def print_in_main_process(message: str) -> None:
    """Prints a line in the first of a run's processes, also before Accelerate has started."""
    if os.environ.get("RANK", "0") == "0":
        print(message)


def progress(*values: Any, **options: Any) -> tqdm:
    """A tqdm progress bar that redraws rarely outside a terminal, to keep log files short."""
    in_terminal = sys.stderr.isatty() or sys.stdout.isatty()  # `accelerate launch` makes stderr a pipe
    interval_seconds = 0.3 if in_terminal else 30
    return tqdm(*values, mininterval=interval_seconds, maxinterval=60, **options)


def first_line(error: BaseException) -> str:
    """The first line of an exception's message, or else its type. The Hub gives its reason apart from that."""
    line = str(error).strip().partition("\n")[0] or type(error).__name__
    if isinstance(error, GatedRepoError):
        line += " It is gated: accept its terms on its page, and run `hf auth login`."
    return " ".join([line, *(getattr(error, "server_message", None) or "").splitlines()])


@contextmanager
def plain_errors() -> Iterator[None]:
    """Wraps a script's `main`: bad input, failed file operations and a lack of memory exit without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # or printing a file name in another encoding would raise
    try:
        yield
    except (UserError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory|bad_alloc", str(error)):
            raise
        remedy = "lower --batch_size or, in training, --segment_seconds or the model's size"
        raise SystemExit(f"error: out of memory: {remedy} ({first_line(error)})") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None  # the shell's exit status for Ctrl-C


@contextmanager
def as_user_error(message: str) -> Iterator[None]:
    """Turns any exception in the block into a `UserError` with this message and the first line of the original.

    It catches everything because the Hub's clients raise many unrelated types, which change with their HTTP library.
    """
    try:
        yield
    except Exception as error:
        raise UserError(f"{message} ({first_line(error)})") from None


def listing(names: Sequence[str], most: int = 5) -> str:
    """Joins the first few names for a message, as in "a, b and 3 more"."""
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most} more"
    return text
