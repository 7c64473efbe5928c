"""Run the benchmarks for the current device (see SYMCL_FLAGS), checking every result.

Each ratio is the peer's median time over ours in this run, so more is better.
"""

import argparse
import fnmatch
import gc
import json
import os
import sys
import tempfile
import traceback
from dataclasses import asdict
from pathlib import Path

import symcl
from benchmarks import changing_shapes, compile_time, in_place, kernels, networks, torch_routes, training_costs
from benchmarks.harness import HEADER, PEERS, Absent, Bench, Case, Row

_MODULES = (kernels, networks, torch_routes, changing_shapes, training_costs, compile_time, in_place)
_ALL = {name: case for module in _MODULES for name, case in module.CASES.items()}
CASES: dict[str, Case] = dict(sorted(_ALL.items(), key=lambda item: not item[1].first))


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="cases, or patterns such as 'gemm*' (default: all for this device)")
    parser.add_argument("--list", action="store_true", help="show the cases and stop")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows to this file")
    parser.add_argument("--skip", default="", metavar="PEERS", help=f"leave out any of: {','.join(PEERS)}")
    parser.add_argument("--small", action="store_true", help="try every case at a tiny size; the times mean nothing")
    parser.add_argument("--cold", action="store_true", help="start with empty caches, to time first calls")
    parser.add_argument("--seconds", type=float, default=0.5, help="time spent on each median (default: 0.5)")
    arguments = parser.parse_args(argv)
    arguments.skip = {name for name in arguments.skip.split(",") if name}
    if unknown := arguments.skip - set(PEERS):
        parser.error(f"no peer is called {min(unknown)!r}; choose from {', '.join(PEERS)}")
    for pattern in arguments.names:
        if not fnmatch.filter(CASES, pattern):
            parser.error(f"no case matches {pattern!r}; choose from {', '.join(CASES)}")
    return arguments


def _run(bench: Bench, names: list[str], destination: Path | None) -> bool:
    """Print the rows as they come, and say whether every case ran and gave right results."""
    rows: list[Row] = []
    failed, skipped = {}, {}
    print(HEADER)
    for name in names:
        try:
            for row in CASES[name].run(bench):
                rows.append(row)
                print(row, flush=True)
        except Absent as reason:
            skipped[name] = str(reason)
            print(f"{name}: skipped, because {reason}")
        except Exception as error:
            failed[name] = f"{type(error).__name__}: {error}"
            print(f"{name}: FAILED\n{traceback.format_exc(limit=-4)[-1500:]}", flush=True)
        gc.collect()
        if destination:  # after each case, so that a run that is cut short keeps what it measured
            results = [asdict(row) | {"ratio": row.ratio, "correct": row.correct} for row in rows]
            report = {"device": bench.description, "small": bench.small, "rows": results}
            report |= {"failed": failed, "skipped": skipped, "absent_peers": bench.absent}
            destination.write_text(json.dumps(report, indent=1) + "\n")
    for peer, reason in bench.absent.items():
        print(f"No {peer}: {reason}")
    return not failed and all(row.correct for row in rows)


def main(argv: list[str] | None = None) -> int:
    """The exit status is 1 if a case failed or gave a wrong result. A low ratio is only marked."""
    arguments = _arguments(argv)
    if arguments.list:
        for name, case in CASES.items():
            print(f"{name:26}{'/'.join(case.kinds):9}{case.summary}")
        return 0
    with tempfile.TemporaryDirectory() as empty:
        flags = {"floatX": "float32"}
        if arguments.cold:
            flags["base_compiledir"] = empty
            os.environ.update(CUDA_CACHE_PATH=empty, POCL_CACHE_DIR=empty)
        with symcl.change_flags(**flags):
            bench = Bench(arguments.small, arguments.seconds, arguments.skip)
            print(bench.description)
            if bench.kind == "cpu" and "OPENBLAS_CORETYPE" in os.environ:
                print("OPENBLAS_CORETYPE is set, which may slow NumPy. Unset it and OPENBLAS_L2_SIZE for fair ratios.")
            names = [name for pattern in arguments.names for name in fnmatch.filter(CASES, pattern)]
            names = names or [name for name, case in CASES.items() if bench.small or bench.kind in case.kinds]
            return 0 if _run(bench, list(dict.fromkeys(names)), arguments.json) else 1


if __name__ == "__main__":
    sys.exit(main())
