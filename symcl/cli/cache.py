"""`symcl cache`: the command that shows or clears the disk cache of built programs."""

import argparse

from symcl.configuration import config, parse_device
from symcl.errors import DeviceError, SymclError
from symcl.inspection.formatting import aligned
from symcl.linker.cache import disk_cache
from symcl.linker.opencl import driver
from symcl.linker.opencl.pool import format_bytes
from symcl.linker.reporting import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's arguments."""
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show", help="default: show")
    parser.add_argument("device", nargs="?", help="only this device's programs, as openclP:D")


def _identity_of(spec: str) -> str:
    devices = driver.devices_by_name()
    try:
        return devices[parse_device(spec)].identity
    except (KeyError, ValueError):
        raise DeviceError(f"Expected one of the devices {', '.join(devices) or '(none)'}, got {spec!r}.") from None


def run(arguments: argparse.Namespace) -> int:
    """Return the exit status."""
    cache = disk_cache()
    identity = _identity_of(arguments.device) if arguments.device else None
    entries = [entry for entry in cache.usage() if identity in (None, entry.identity)]
    if cache.last_fault:
        raise SymclError(f"Cannot read the cache {cache.path}: {cache.last_fault}")
    programs, size = sum(entry.programs for entry in entries), format_bytes(sum(entry.size for entry in entries))
    total = f"{counted(programs, 'program')} ({size})"
    if arguments.action == "clear":
        if not cache.clear(identity):
            raise SymclError(f"Cannot clear the cache {cache.path}: {cache.last_fault}")
        print(f"Removed {total} from {cache.path}")
        return 0
    print(f"{cache.path} holds {total}; its cap is {format_bytes(config.cache_size)}.")
    if entries:
        rows = [("DEVICE", "NAME", "PROGRAMS", "SIZE")]
        for entry in entries:
            # Device strings shift when drivers come and go, so they are looked up now and never stored.
            names = ", ".join(info.name for info in driver.list_devices() if info.identity == entry.identity)
            rows.append((names or "(absent)", entry.model, str(entry.programs), format_bytes(entry.size)))
        print(*aligned(rows), sep="\n")
    return 0
