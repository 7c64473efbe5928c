"""The `symcl` command. This package is private."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from symcl import __version__
from symcl.cli import doctor, running, tuning
from symcl.configuration import FLAGS, config, parse_device
from symcl.errors import DeviceError, SymclError
from symcl.inspection.layout import aligned
from symcl.linker.cache import disk_cache
from symcl.linker.opencl import driver
from symcl.linker.opencl.pool import format_bytes
from symcl.linker.reporting import counted


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    print(*aligned(rows), sep="\n")


def _devices(arguments: argparse.Namespace) -> int:
    rows = [("DEVICE", "TYPE", "NAME", "PLATFORM", "MEMORY", "FLOAT64")]
    for info in driver.list_devices():
        float64 = "yes" if info.target.float64 else "no"
        rows.append((info.name, info.kind, info.model, info.platform, format_bytes(info.memory), float64))
    _print_table([*rows, ("numpy", "host", "NumPy interpreter", "-", "-", "yes")])
    if not driver.list_devices():
        print("No OpenCL device was found; `symcl doctor` says how to get one.")
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    try:
        return 0 if doctor.examine_machine(lambda text: print(text, flush=True)) else 1
    except BrokenPipeError:  # the reader has seen enough, as `head` does; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _cache_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show", help="default: show")
    parser.add_argument("device", nargs="?", help="only this device's programs, as openclP:D")


def _identity_of(spec: str) -> str:
    devices = driver.devices_by_name()
    try:
        return devices[parse_device(spec)].identity
    except (KeyError, ValueError):
        raise DeviceError(f"Expected one of the devices {', '.join(devices) or '(none)'}, got {spec!r}.") from None


def _cache(arguments: argparse.Namespace) -> int:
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
        _print_table(rows)
    return 0


@dataclass(frozen=True)
class Command:
    """A subcommand. `run` returns the exit status."""

    name: str
    summary: str
    run: Callable[[argparse.Namespace], int]
    add_arguments: Callable[[argparse.ArgumentParser], None] | None = None


COMMANDS = [
    Command("devices", "list each device string with its name, memory and float64 support", _devices),
    Command("doctor", "test each device and the cache, and name the remedy for each fault", _doctor),
    Command("cache", "show the compiled programs by device, or clear them", _cache, _cache_arguments),
    Command(
        "run", "run an unchanged Theano program, with `theano` standing for symcl", running.run, running.add_arguments
    ),
    Command("tune", "run a script, and store the fastest kernels for it", tuning.run, tuning.add_arguments),
]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="symcl",
        description="A symbolic graph compiler for OpenCL devices.",
        epilog="Flags come from ~/.symclrc and SYMCL_FLAGS, as in SYMCL_FLAGS=device=gpu,floatX=float32. "
        f"They are: {', '.join(flag.name for flag in FLAGS)}.",
    )
    parser.add_argument("--version", action="version", version=f"symcl {__version__}")
    parser.set_defaults(command=None)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in COMMANDS:
        subparser = subparsers.add_parser(command.name, help=command.summary, description=command.summary)
        subparser.set_defaults(command=command)
        if command.add_arguments:
            command.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help()
        return 0
    try:
        return arguments.command.run(arguments)
    except SymclError as error:
        print(f"symcl: {error}", file=sys.stderr)
        return 1
