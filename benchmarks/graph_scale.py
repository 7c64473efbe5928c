"""Time and memory of building, differentiating and optimising graphs of 5,000 and of 50,000 nodes.

Run `python -m benchmarks.graph_scale`. It fails if ten times the nodes cost more than 15 times as much.
"""

import gc
import itertools
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator

import symcl.tensor as T
from symcl.gradient import grad
from symcl.graph.core import Variable
from symcl.graph.traversal import toposort
from symcl.opt.passes import simplify

SIZES = (5_000, 50_000)
LIMIT = 15
PHASES = ("build", "grad", "optimise")

Builder = Callable[[int], tuple[Variable, list[Variable]]]


def chain(steps: int) -> tuple[Variable, list[Variable]]:
    """One long line of elementwise work, with something for each pass to do."""
    x = y = T.vector()
    for _ in range(steps):
        y = T.log(1 + T.exp(y * 1)) - y**2
    return y.sum(), [x]


def switches(steps: int) -> tuple[Variable, list[Variable]]:
    """Choices nested as deeply as the graph is long."""
    x = y = T.vector()
    for step in range(steps):
        y = T.switch(x > step, T.sqrt(y), x)
    return y.sum(), [x]


def unrolled(steps: int) -> tuple[Variable, list[Variable]]:
    """A recurrent network without scan, whose weights and inputs are used at every step."""
    inputs, weights, state = T.tensor3(), T.matrix(), T.matrix()
    for step in range(steps):
        state = T.tanh(T.dot(state, weights.T) + inputs[step])
    return state.sum(), [inputs, weights]


def wide(steps: int) -> tuple[Variable, list[Variable]]:
    """Very many parameters side by side."""
    parameters = [T.vector() for _ in range(steps)]
    return T.concatenate([T.nnet.sigmoid(p * 2) for p in parameters]).sum(), parameters


def phases(build: Builder, steps: int) -> Iterator[None]:
    """Pause after each phase."""
    cost, parameters = build(steps)
    yield
    gradients = grad(cost, parameters)
    yield
    simplify([cost, *gradients], frozenset())
    yield


def seconds(build: Builder, steps: int) -> list[float]:
    """The processor time of each phase."""
    gc.collect()
    marks = [time.process_time(), *(time.process_time() for _ in phases(build, steps))]
    return [after - before for before, after in itertools.pairwise(marks)]


def peaks(build: Builder, steps: int) -> list[float]:
    """The most memory held by the end of each phase, in MiB."""
    gc.collect()
    tracemalloc.start()
    found = [tracemalloc.get_traced_memory()[1] / 2**20 for _ in phases(build, steps)]
    tracemalloc.stop()
    return found


def main() -> int:
    """Print the table. The exit status is 1 if a ratio is over the limit."""
    print("graph     phase       small s  large s  ratio  small MiB  large MiB  ratio")
    worst = 0.0
    for build in (chain, switches, unrolled, wide):
        per_step = len(toposort([build(100)[0]])) / 100
        counts = [round(size / per_step) for size in SIZES]
        times = [list(map(min, seconds(build, count), seconds(build, count))) for count in counts]
        memory = [peaks(build, count) for count in counts]
        for phase, t, large_t, m, large_m in zip(PHASES, *times, *memory):
            print(
                f"{build.__name__:10}{phase:10}{t:9.3f}{large_t:9.3f}{large_t / t:7.1f}"
                f"{m:11.1f}{large_m:11.1f}{large_m / m:7.1f}",
                flush=True,
            )
            worst = max(worst, large_t / t, large_m / m)
    print(f"The largest ratio is {worst:.1f}; the limit is {LIMIT}.")
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
