"""`symcl tune`: runs a script with the tuner on, and lists or clears what it has found."""

import argparse

from symcl.cli.running import check_script, run_as_main
from symcl.configuration import change_flags, config
from symcl.errors import SymclError
from symcl.inspection.layout import aligned, duration
from symcl.linker.autotune.database import database_path, load_results, problem_text, schedule_text
from symcl.linker.opencl import driver


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's arguments."""
    parser.usage = "%(prog)s [-h] [--budget SECONDS] [--clear] [SCRIPT [ARGUMENT ...]]"
    parser.epilog = "Only products on a GPU are tuned. Later runs use the results with no flag."
    parser.add_argument(
        "--budget", metavar="SECONDS", help="the time for each function (default: the flag tune_budget)"
    )
    parser.add_argument(
        "--clear", action="store_true", help="first forget the stored results of this machine's devices"
    )
    parser.add_argument(
        "script", metavar="SCRIPT", nargs=argparse.REMAINDER, help="a script and its arguments; without one, only list"
    )


def _list_winners() -> None:
    found = {database_path(info): (info, winners) for info in driver.list_devices() if (winners := load_results(info))}
    for path, (info, winners) in found.items():
        rows = [("PRODUCT", "DEFAULT", "TUNED", "TRIED", "SCHEDULE")]
        for winner in winners.values():
            times = duration(winner.default_seconds), duration(winner.seconds)
            rows.append((problem_text(winner.problem), *times, str(len(winner.tried)), schedule_text(winner.schedule)))
        print(f"{info}, in {path}:", *aligned(rows, 4), sep="\n")
    if not found:
        print("No tuning results are stored. `symcl tune script.py` tunes the products that a script runs on a GPU.")


def run(arguments: argparse.Namespace) -> int:
    """Return the exit status."""
    if arguments.script:
        check_script(arguments.script[0])
    with change_flags(tune=True, tune_budget=arguments.budget or config.tune_budget):
        for path in map(database_path, driver.list_devices() if arguments.clear else ()):
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise SymclError(f"Cannot remove {path}: {error.strerror}.") from None
        if arguments.script and (status := run_as_main(arguments.script)):
            return status
    _list_winners()
    return 0
