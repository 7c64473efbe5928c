"""`symcl run`: Python's command line, with the alias installed."""

import argparse
import os
import runpy
import sys
import traceback

from symcl.compat.importing import install
from symcl.errors import SymclError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's arguments."""
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, then its own arguments")


def run(arguments: argparse.Namespace) -> int:
    """Run the program as `__main__`, and return its exit status."""
    if not arguments.program:
        raise SymclError("Expected a script to run, as in `symcl run train.py`.")
    program = arguments.program[0]
    if not arguments.is_module and not os.path.exists(program):
        raise SymclError(f"There is no script {program!r}.")
    install(legacy=True)
    os.environ.setdefault("KERAS_BACKEND", "theano")
    sys.argv[:] = arguments.program
    sys.path.insert(0, os.getcwd() if arguments.is_module else os.path.dirname(os.path.realpath(program)))
    try:
        if arguments.is_module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(program, run_name="__main__")
    except SymclError:  # the command line would show only its message, but the user needs the line in the script
        traceback.print_exc()
        return 1
    return 0
