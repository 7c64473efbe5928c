"""Time and memory of building, differentiating and optimising graphs of 5,000 and of 50,000 nodes.

Run `python -m benchmarks.graph_scale`. It fails if ten times the nodes cost more than 15 times as much.
"""

import gc
import itertools
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable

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


def _usage() -> tuple[float, float]:
    """Processor seconds so far, and the most memory held so far in MiB."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time(), peak / 2 ** (20 if sys.platform == "darwin" else 10)


def _phases(build: Builder, steps: int) -> list[tuple[float, float]]:
    marks = [_usage()]
    cost, parameters = build(steps)
    marks.append(_usage())
    gradients = grad(cost, parameters)
    marks.append(_usage())
    simplify([cost, *gradients], frozenset())
    marks.append(_usage())
    return [(after[0] - before[0], after[1] - marks[0][1]) for before, after in itertools.pairwise(marks)]


def measure(build: Builder, nodes: int) -> list[tuple[float, float]]:
    """The time of each phase and the growth in memory by its end, in a process that has done nothing else."""
    steps = round(nodes * 100 / len(toposort([build(100)[0]])))
    gc.collect()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_phases, (build, steps))


def main() -> int:
    """Print the table. The exit status is 1 if a ratio is over the limit."""
    print("graph     phase       small s  large s  ratio  small MiB  large MiB  ratio")
    worst = 0.0
    for build in (chain, switches, unrolled, wide):
        small, large = (measure(build, nodes) for nodes in SIZES)
        for phase, (t, m), (large_t, large_m) in zip(PHASES, small, large):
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
