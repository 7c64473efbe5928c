"""`symcl tune`: the command that runs a script with autotuning on, and lists or clears the autotune database."""

import argparse

from symcl.cli.running import check_script, run_as_main
from symcl.configuration import change_flags, config
from symcl.errors import SymclError
from symcl.inspection.formatting import aligned, duration
from symcl.linker.autotune.database import database_path, load_results, problem_text, schedule_text
from symcl.linker.opencl import driver


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's arguments."""
    parser.usage = "%(prog)s [-h] [--budget SECONDS] [--clear] [SCRIPT [ARGUMENT ...]]"
    parser.epilog = "Only matmuls and convolutions on a GPU are autotuned. Later runs use the results with no flag."
    parser.add_argument(
        "--budget", metavar="SECONDS", help="the time for each function (default: the flag tune_budget)"
    )
    parser.add_argument(
        "--clear", action="store_true", help="first forget the stored results of this machine's devices"
    )
    parser.add_argument(
        "script", metavar="SCRIPT", nargs=argparse.REMAINDER, help="a script and its arguments; without one, only list"
    )


def _list_results() -> None:
    found = {database_path(info): (info, results) for info in driver.list_devices() if (results := load_results(info))}
    for path, (info, results) in found.items():
        rows = [("MATMUL", "DEFAULT", "TUNED", "TRIED", "SCHEDULE")]
        for result in results.values():
            times = duration(result.default_seconds), duration(result.seconds)
            rows.append((problem_text(result.problem), *times, str(len(result.tried)), schedule_text(result.schedule)))
        print(f"{info}, in {path}:", *aligned(rows, 4), sep="\n")
    if not found:
        print("No tuning results are stored. `symcl tune script.py` autotunes the matmuls that a script runs on a GPU.")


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
    _list_results()
    return 0
