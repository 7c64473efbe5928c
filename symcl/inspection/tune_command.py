"""`symcl tune`: runs a script with the tuner on, and lists or clears what it has found."""

import argparse
import os
import runpy
import sys

from symcl.configuration import change_flags, config
from symcl.errors import SymclError
from symcl.inspection.layout import aligned, duration
from symcl.linker import driver
from symcl.linker.winners import load_winners, problem_text, schedule_text, winners_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's arguments."""
    parser.add_argument("--budget", metavar="SECONDS", help="the time for each function (default: flag tune_budget)")
    parser.add_argument(
        "--clear", action="store_true", help="first forget the stored results of this machine's devices"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments; without one, only list")


def _list_winners() -> None:
    found = {winners_path(info): (info, winners) for info in driver.list_devices() if (winners := load_winners(info))}
    for path, (info, winners) in found.items():
        rows = [("PRODUCT", "DEFAULT", "TUNED", "TRIED", "SCHEDULE")]
        for winner in winners.values():
            times = duration(winner.default_seconds), duration(winner.seconds)
            rows.append((problem_text(winner.problem), *times, str(len(winner.tried)), schedule_text(winner.schedule)))
        print(f"{info}, in {path}:", *aligned(rows, 4), sep="\n")
    if not found:
        print("No tuning results are stored. `symcl tune script.py` tunes the products that a script runs on a GPU.")


def _run_script(command: list[str]) -> None:
    sys.argv[:] = command
    sys.path.insert(0, os.path.dirname(os.path.realpath(command[0])))
    try:
        runpy.run_path(command[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    except SymclError as error:  # the command line would show only its message, but the user needs the script's line
        raise RuntimeError(f"{command[0]} failed.") from error


def run(arguments: argparse.Namespace) -> int:
    """Return the exit status."""
    if arguments.script and not os.path.exists(arguments.script[0]):
        raise SymclError(f"There is no script {arguments.script[0]!r}.")
    with change_flags(tune=True, tune_budget=arguments.budget or config.tune_budget):
        for path in map(winners_path, driver.list_devices() if arguments.clear else ()):
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise SymclError(f"Cannot remove {path}: {error.strerror}.") from None
        if arguments.script:
            _run_script(arguments.script)
    _list_winners()
    return 0
