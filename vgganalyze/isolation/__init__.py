"""Running a model's code without side effects on the process or on its other threads."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

from vgganalyze.isolation.interrupts import defer_interrupts_in_cleanup
from vgganalyze.isolation.random_state import seed_random_state
from vgganalyze.isolation.streams import ignore_warnings

# Held while process-wide state (patches, `sys.path`, the working directory) is changed or read.
PROCESS_LOCK = threading.RLock()
# `is_owned` means that only this package's code has run since the frameworks were imported, so
# nothing else can have configured them or registered a model with them.
LIBRARIES = SimpleNamespace(is_owned=False)
GC_THRESHOLD = 200_000  # new objects between garbage collections


@contextmanager
def isolate_process_state() -> Iterator[None]:
    """Serialize with other calls, seed the random generators and ignore this thread's warnings.

    Every other context manager that changes process-wide state must be entered inside this one,
    so that neither a concurrent call nor Ctrl-C can prevent its cleanup.
    """
    with defer_interrupts_in_cleanup(), PROCESS_LOCK, ignore_warnings(), seed_random_state():
        # A model's copy then dies young, and causes no full collection of the framework's objects.
        threshold = gc.get_threshold()[0]
        gc.set_threshold(threshold and max(threshold, GC_THRESHOLD))
        try:
            yield
        finally:
            gc.set_threshold(threshold)
