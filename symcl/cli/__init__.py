"""The `symcl` command. This package is private."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from symcl import __version__
from symcl.cli import cache, devices, doctor, running, tuning
from symcl.configuration import FLAGS
from symcl.errors import SymclError


def _doctor(arguments: argparse.Namespace) -> int:
    try:
        return 0 if doctor.examine_machine(lambda text: print(text, flush=True)) else 1
    except BrokenPipeError:  # the reader has seen enough, as `head` does; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


@dataclass(frozen=True)
class Command:
    """A subcommand. `run` returns the exit status."""

    name: str
    summary: str
    run: Callable[[argparse.Namespace], int]
    add_arguments: Callable[[argparse.ArgumentParser], None] | None = None


COMMANDS = [
    Command("devices", "list each device string with its name, memory and float64 support", devices.run),
    Command("doctor", "test each device and the cache, and name the remedy for each fault", _doctor),
    Command("cache", "show the compiled programs by device, or clear them", cache.run, cache.add_arguments),
    Command(
        "run", "run an unchanged Theano program, with `theano` standing for symcl", running.run, running.add_arguments
    ),
    Command("tune", "run a script, and store the fastest matmul schedules for it", tuning.run, tuning.add_arguments),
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
