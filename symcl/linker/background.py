"""Lets a second thread launch a long plan, while the caller goes on to prepare the next one."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from queue import SimpleQueue

from symcl.linker import driver

is_allowed = ContextVar("is_allowed", default=False)


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """For a caller with much to do before it needs the results. Any other would only wait for the thread to wake."""
    token = is_allowed.set(True)
    try:
        yield
    finally:
        is_allowed.reset(token)


class Background:
    """Holds one job at a time, which must be harmless to run twice.

    Whichever thread comes first runs it. One that fails is kept, so `finish` tries it again and raises its error.
    """

    def __init__(self) -> None:
        self._job: Callable[[], None] | None = None
        self._running = threading.RLock()
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._awake: SimpleQueue[None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(self, job: Callable[[], None]) -> None:
        """Hand a job over, once the last one is done."""
        with self._running:
            self.finish()
            self._job = job
        if self._thread is None:
            with contextlib.suppress(RuntimeError):  # no thread can start, as at exit
                thread = threading.Thread(target=self._work, name="symcl-launch", daemon=True)
                thread.start()
                self._thread = thread
        if self._thread is None:
            self.finish()
        else:
            self._wake.put(None)
            self._awake.get()  # or the thread would have to wait for the GIL

    def finish(self) -> None:
        """Return when no job is left."""
        if self._job is not None:
            driver.check_process()
            with self._running:
                if self._job is not None:
                    self._job()
                    self._job = None

    def _work(self) -> None:
        while True:
            self._awake.put(self._wake.get())
            with contextlib.suppress(Exception):
                self.finish()
