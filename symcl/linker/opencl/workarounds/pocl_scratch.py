"""A folder of this process's own, in which PoCL links and loads kernels.

Fault: PoCL trusts the files in its usual cache, so one that is truncated or half written crashes every later process
(pocl/pocl#534). symcl's cache is checked, and makes that one unnecessary.
Ends: not fixed as of PoCL 3.0, the newest wheel; the report is still open.
"""

import contextlib
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from symcl.configuration import config
from symcl.errors import DeviceError

_PREFIX = "symcl-scratch-"
_MINIMUM_FREE_BYTES = 32 * 2**20
_folder: str | None = None


def _parents() -> list[str]:
    parents = [os.environ.get("POCL_CACHE_DIR")]
    with contextlib.suppress(OSError):
        parents.append(tempfile.gettempdir())
    parents.append(config.base_compiledir)
    if sys.platform != "win32":
        parents += ["/var/tmp", "/dev/shm"]
    return [parent for parent in parents if parent]


def _can_hold_kernels(parent: str) -> bool:
    if hasattr(os, "ST_NOEXEC") and os.statvfs(parent).f_flag & os.ST_NOEXEC:
        return False
    return shutil.disk_usage(parent).free >= _MINIMUM_FREE_BYTES


def _claim(folder: str | Path) -> int:
    """Lock a folder until the descriptor is closed or the process ends, however it ends."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _sweep(parent: str, prefix: str) -> None:
    """Remove what this user's killed processes left. A new folder is spared: its owner may be about to lock it."""
    for folder in Path(parent).glob(prefix + "*"):
        with contextlib.suppress(OSError):
            status = folder.lstat()
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > 60:
                os.close(_claim(folder))
                shutil.rmtree(folder, ignore_errors=True)


def create() -> str | None:
    """Make the folder in the first place that is writable, has room and may hold executables."""
    global _folder
    # Locks on a folder do not reach other hosts, so each host sweeps only its own.
    prefix = _PREFIX if sys.platform == "win32" else f"{_PREFIX}{os.uname().nodename.encode().hex()[-24:]}-"
    for parent in _parents():
        with contextlib.suppress(OSError):
            os.makedirs(parent, mode=0o700, exist_ok=True)
            if _can_hold_kernels(parent):
                _folder = tempfile.mkdtemp(prefix=prefix, dir=parent)
                if sys.platform != "win32":
                    _claim(_folder)
                    _sweep(parent, prefix)
        if _folder:
            break
    return _folder


def folder() -> str | None:
    """The folder, if one could be made. It goes even if the process is killed, when a later one starts."""
    return _folder


def lack_of_room(nbytes: int) -> DeviceError | None:
    """The error to raise if the folder cannot take this much more. Only a write tells, as there may be a quota."""
    if _folder is None:
        return None
    try:
        with tempfile.TemporaryFile(dir=_folder) as file:
            file.write(bytes(nbytes))
    except OSError as error:
        return DeviceError(
            f"PoCL cannot write its kernels to {_folder}: {error.strerror}. Free {-(-nbytes // 2**20)} MiB there, or "
            "start again with POCL_CACHE_DIR set to a folder that has room and that nothing clears meanwhile."
        )
    return None


def remove() -> None:
    """Remove the folder, once no kernel will run again."""
    if _folder:
        shutil.rmtree(_folder, ignore_errors=True)
