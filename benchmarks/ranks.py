"""Data-parallel LeNet training: one rank against several, each with one CPU thread, on the same whole batch.

`python -m benchmarks.ranks` starts the jobs on this machine, and checks that they reach the same parameters.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import symcl
import symcl.tensor as T
from benchmarks.harness import relative_error
from benchmarks.models.architectures import Layers, lenet

_WEIGHTS = {"0": (20, 1, 5, 5), "3": (50, 20, 5, 5), "7": (500, 800), "9": (10, 500)}
_RESNET50_VALUES = 25_557_032
_CHECKED_STEPS, _LARGEST_ERROR = 3, 1e-3
_ONE_THREAD = dict.fromkeys(("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT", "OPENBLAS_NUM_THREADS"), "1")


def _median_time(call: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        call()
        symcl.get_device().synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _measure(batch: int, repeats: int) -> None:
    """One rank's part. Rank 0 prints the results."""
    from symcl.distributed import all_reduce, rank, shard

    generator = np.random.default_rng(0)
    variables = {}
    for name, shape in _WEIGHTS.items():
        scale = np.prod(shape[1:]) ** -0.5
        variables[f"{name}.weight"] = symcl.shared(generator.normal(0, scale, shape).astype("float32"))
        variables[f"{name}.bias"] = symcl.shared(np.zeros(shape[0], "float32"))
    parameters = list(variables.values())
    x = symcl.shared(shard(generator.standard_normal((batch, 1, 28, 28), "float32")))
    y = symcl.shared(shard(generator.integers(10, size=batch, dtype="int32")))
    loss = T.nnet.categorical_crossentropy(T.nnet.softmax(lenet(Layers(variables, True), x)), y).mean()
    step = symcl.function([], updates=symcl.optim.sgd(all_reduce(symcl.grad(loss, parameters)), parameters, 0.01, 0.9))

    def values() -> np.ndarray:
        return np.concatenate([parameter.get_value().ravel()[::97] for parameter in parameters])

    def exchange_time(arrays: list[Any], repeats: int) -> float:
        sums = [symcl.Out(total, on_device=True) for total in all_reduce(arrays, "sum")]
        return _median_time(symcl.function([], sums), repeats)

    before = values()
    for _ in range(_CHECKED_STEPS):
        step()
    large = [symcl.shared(part) for part in np.array_split(np.ones(_RESNET50_VALUES, "float32"), 16)]
    results = {
        "change": (values() - before).tolist(),
        "step": _median_time(step, repeats),
        "exchange": exchange_time(parameters, repeats),
        "bytes": sum(parameter.get_value().nbytes for parameter in parameters),
        "large_exchange": exchange_time(large, min(repeats, 7)),
    }
    if rank() == 0:
        print(json.dumps(results))


def _job(launcher: list[str], ranks: int, batch: int, repeats: int) -> dict[str, Any]:
    options = ["--measure", "--batch", str(batch), "--repeats", str(repeats)]
    flags = f"{os.environ.get('SYMCL_FLAGS', '')},device=cpu,floatX=float32"
    output = subprocess.check_output(
        [*launcher, "-n", str(ranks), sys.executable, "-m", "benchmarks.ranks", *options],
        env=os.environ | _ONE_THREAD | {"SYMCL_FLAGS": flags},
    )
    return json.loads(output.splitlines()[-1])


def main() -> int:
    """The exit status is 1 if the jobs' parameters differ."""
    parser = argparse.ArgumentParser("python -m benchmarks.ranks", description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="of the second job (default: 2)")
    parser.add_argument("--batch", type=int, default=256, help="over all ranks (default: 256)")
    parser.add_argument("--repeats", type=int, default=40, help="steps for each median (default: 40)")
    parser.add_argument("--launcher", help="the command that takes -n (default: the mpiexec beside Python, or on PATH)")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    ranks, batch, repeats = arguments.ranks, arguments.batch, arguments.repeats
    if arguments.measure:
        _measure(batch, repeats)
        return 0
    if min(ranks, batch, repeats) < 1 or batch % ranks:
        parser.error("the numbers must be positive, and --batch a multiple of --ranks")
    found = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    if not (arguments.launcher or found):
        parser.error('there is no mpiexec; run `pip install ".[mpi]" mpich`')
    launcher = arguments.launcher.split() if arguments.launcher else [found]
    one, many = (_job(launcher, count, batch, repeats) for count in (1, ranks))
    error = relative_error([many["change"]], [np.array(one["change"])])
    print(f"LeNet, batch {batch}: {one['step'] * 1e3:.1f} ms with one rank, {many['step'] * 1e3:.1f} ms with {ranks}")
    print(f"Speed-up: {one['step'] / many['step']:.2f}")
    print(
        f"Communication, timed alone: {many['bytes'] / 1e6:.2f} MB in {many['exchange'] * 1e3:.2f} ms, "
        f"{many['exchange'] / many['step']:.1%} of a step"
    )
    print(f"As many values as ResNet-50 has: {_RESNET50_VALUES * 4e-6:.0f} MB in {many['large_exchange'] * 1e3:.0f} ms")
    print(f"The parameters' changes in {_CHECKED_STEPS} steps differ by {error:.1e}; the limit is {_LARGEST_ERROR:.0e}")
    return int(not error <= _LARGEST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
