"""A wait for an OpenCL event that Ctrl-C can interrupt."""

import contextlib
import os
import threading
import time

from symcl.linker.opencl.bindings.handles import DeviceEvent

_yield_processor = getattr(os, "sched_yield", lambda: time.sleep(0))


def _watch(event: DeviceEvent, done: "threading.Lock") -> None:
    with contextlib.suppress(Exception):  # the waiting thread meets the same error
        event.wait()
    done.release()


def wait(event: DeviceEvent, poll_seconds: float) -> None:
    """Block until a flushed event completes, and raise pyopencl's error if its command failed.

    The driver's own wait holds signals back. So the main thread polls briefly, which is also the quickest way to
    see a short command end, and then sleeps on a lock while another thread waits in the driver.
    """
    if event.command_execution_status > 0 and threading.current_thread() is threading.main_thread():
        deadline = time.perf_counter() + poll_seconds
        while event.command_execution_status > 0:
            if time.perf_counter() > deadline:
                _sleep_until(event)
                break
            _yield_processor()
    event.wait()


def _sleep_until(event: DeviceEvent) -> None:
    done = threading.Lock()
    done.acquire()
    try:
        # Not a daemon: a thread that returns from the driver into a finalised interpreter aborts the process.
        threading.Thread(target=_watch, args=(event, done), name="symcl-wait", daemon=False).start()
    except RuntimeError:  # no thread can start, as at exit
        return
    while not done.acquire(timeout=0.1):  # Windows delivers Ctrl-C only between waits
        pass
