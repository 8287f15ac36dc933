"""Keeping Ctrl-C from being lost within libsndfile."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import soundfile


@contextmanager
def defer_ctrl_c() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends. Any soundfile call on a Python file object needs this.

    libsndfile reaches such a file through callbacks. A `KeyboardInterrupt` in one is dropped, and so are its bytes.
    """
    if threading.current_thread() is not threading.main_thread():  # only the main thread handles signals
        yield
        return
    received = []
    handler = signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def open_soundfile(source: BinaryIO | str | bytes, *values: Any, **options: Any) -> Iterator[soundfile.SoundFile]:
    """A `soundfile.SoundFile` that is opened and closed with Ctrl-C held back."""
    file = None
    try:
        with defer_ctrl_c():
            file = soundfile.SoundFile(source, *values, **options)
        yield file
    finally:
        if file is not None:
            with defer_ctrl_c():
                file.close()
