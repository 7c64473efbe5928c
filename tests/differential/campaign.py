"""Runs many fresh random graphs on the default device, and carries on after a failure, a crash or a hang.

PYTHONPATH=tests python -m differential.campaign --graphs 1000 --processes 4
"""

import argparse
import faulthandler
import multiprocessing
import random
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from threading import Lock

from support.targets import device_for

import symcl
from differential.graphs import KINDS, graphs_from
from differential.judging import disagreements
from symcl.linker.opencl import parallel_builds
from symcl.linker.planning import sizes

_MIX = "real:small=90,real:changing=5,real:large=5"
_HANG_SECONDS = 600
_FUNCTIONS_PER_PROCESS = 50  # PoCL keeps the files of each program until its process ends


def _complaints(first, count, target, kind):
    """An exception is traced to the graphs that raise it alone."""
    device = device_for(target)
    try:
        return disagreements(graphs_from(first, kind, device, count), device)
    except Exception:
        report = f"{count} from seed {first}: {traceback.format_exc(limit=-4)[-2000:]}"
    seeds = range(first, first + count) if count > 1 else ()
    return [line for seed in seeds for line in _complaints(seed, 1, target, kind)] or [report]


def _check_in_worker(*job):
    assert symcl.get_device().name != "numpy", "No OpenCL device works"
    symcl.config.cache_size = 0  # no program is met twice
    sizes._STATIC_PLANS = parallel_builds._MAX_WORKERS = 1
    parallel_builds._KERNELS_IN_GPU_PROGRAM = parallel_builds._CHARACTERS_IN_GPU_PROGRAM = 10**9  # for one builder
    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
    start = time.process_time()
    return _complaints(*job), time.process_time() - start


class Campaign:
    """Hands out seeds, keeping each case near its share of the graphs."""

    def __init__(self, options):
        self.options, self.start, self.lock = options, time.monotonic(), Lock()
        pairs = [entry.split("=") for entry in options.mix.split(",")]
        self.shares = {tuple(case.split(":")): float(share) for case, share in pairs}
        self.begun, self.done, self.failures = Counter(), Counter(), 0

    def _next_function(self):
        with self.lock:
            left = self.options.graphs - self.begun.total()
            if left <= 0 or time.monotonic() - self.start > self.options.seconds:
                return None
            first = self.options.seed + self.begun.total()
            target, kind = min(self.shares, key=lambda case: self.begun[case] / self.shares[case])
            count = min(KINDS[kind][1], left)
            self.begun[target, kind] += count
            return first, count, target, kind

    def work(self):
        """Keep one worker process busy, and replace it if it dies."""
        context, worker = multiprocessing.get_context("spawn"), None
        while job := self._next_function():
            first, count, target, kind = job
            worker = worker or ProcessPoolExecutor(1, context, max_tasks_per_child=_FUNCTIONS_PER_PROCESS)
            try:
                complaints, seconds = worker.submit(_check_in_worker, *job).result()
            except BrokenProcessPool:
                complaints, seconds, worker = [f"{count} from seed {first}: crashed or hung"], 0, None
            with self.lock:
                self.done[target, kind] += count
                self.failures += len(complaints)
                progress = f"{self.done.total()}: {count} {target}:{kind} from seed {first} in {seconds:.1f} s"
                print(progress, *(f"FAILED {target}:{kind} {line}" for line in complaints), sep="\n", flush=True)
        if worker:
            worker.shutdown()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--graphs", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="begin nothing new after this long")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first; by default a fresh one")
    parser.add_argument("--mix", default=_MIX, help="TARGET:KIND=SHARE,... (default: %(default)s)")
    campaign = Campaign(options := parser.parse_args(arguments))
    print(f"On {symcl.get_device().info}, from seed {options.seed}", flush=True)
    with ThreadPoolExecutor(options.processes) as threads:
        for thread in [threads.submit(campaign.work) for _ in range(options.processes)]:
            thread.result()
    print(", ".join(f"{target}:{kind} {count}" for (target, kind), count in campaign.done.items()))
    elapsed = time.monotonic() - campaign.start
    print(f"{campaign.done.total()} graphs ran in {elapsed:.0f} s, with {campaign.failures} failures")
    return int(bool(campaign.failures))


if __name__ == "__main__":
    sys.exit(main())
