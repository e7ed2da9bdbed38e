"""Keeping the calling thread's warnings and prints out of the results."""

import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

from vgganalyze.isolation.patches import is_single_threaded


class _ThreadMatcher:
    """Takes the place of a warning filter's message pattern, and matches in one thread."""

    def __init__(self) -> None:
        self.thread_id: int | None = threading.get_ident()

    def match(self, _: str) -> bool:
        return threading.get_ident() == self.thread_id


@contextmanager
def ignore_warnings() -> Iterator[None]:
    """Ignore this thread's warnings. `warnings.catch_warnings` would ignore every thread's."""
    matcher, filters = _ThreadMatcher(), warnings._get_filters()  # type: ignore[attr-defined]
    filters.insert(0, entry := ("ignore", matcher, Warning, None, 0))
    try:
        yield
    finally:
        matcher.thread_id = None  # another thread may hold a copy of the list
        with suppress(ValueError):  # the model's code called `resetwarnings`
            filters.remove(entry)


class _ThreadStream:
    """`sys.stderr` for the thread that creates it, and the previous `sys.stdout` for the others."""

    def __init__(self) -> None:
        self._thread_id, self._stdout = threading.get_ident(), sys.stdout

    def __getattr__(self, name: str) -> Any:
        is_owner = threading.get_ident() == self._thread_id
        return getattr(sys.stderr if is_owner else self._stdout, name)


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect this thread's prints and, if it is the only thread, file descriptor 1 too."""
    if not (is_single_threaded() and sys.__stdout__ and sys.__stderr__):
        with redirect_stdout(_ThreadStream()):
            yield
        return
    sys.__stdout__.flush()
    saved_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.__stdout__.flush()
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)


@contextmanager
def disable_warning_logs() -> Iterator[None]:
    import logging

    disabled_level = logging.root.manager.disable
    logging.disable(max(logging.WARNING, disabled_level))
    try:
        yield
    finally:
        logging.disable(disabled_level)
