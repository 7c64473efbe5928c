"""`symcl run`: Python's command line, with the alias for Theano installed."""

import argparse
import os
import runpy
import sys
import traceback

from symcl.compat import install
from symcl.errors import SymclError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's arguments."""
    parser.usage = "%(prog)s [-h] [-m] PROGRAM [ARGUMENT ...]"
    parser.epilog = "THEANO_FLAGS and .theanorc apply. Example: symcl run train.py --epochs 3"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "program", metavar="PROGRAM", nargs=argparse.REMAINDER, help="the script or module, then its own arguments"
    )


def check_script(path: str) -> None:
    """Refuse a script that is not there, before anything is changed for it."""
    if not os.path.exists(path):
        raise SymclError(f"There is no script {path!r}.")


def run_as_main(command: list[str], is_module: bool = False) -> int:
    """Run a script or a module with its arguments, and return its exit status."""
    program = command[0]
    sys.argv[:] = command
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(program)))
    try:
        if is_module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(program, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    except SymclError:  # the command line would show only its message, but the user needs the line in the script
        traceback.print_exc()
        return 1
    return 0


def run(arguments: argparse.Namespace) -> int:
    """Return the program's exit status."""
    if not arguments.program:
        raise SymclError("Expected a script to run, as in `symcl run train.py`.")
    if not arguments.is_module:
        check_script(arguments.program[0])
    install(legacy=True)
    os.environ.setdefault("KERAS_BACKEND", "theano")
    return run_as_main(arguments.program, arguments.is_module)
