"""Time and memory of building, differentiating, simplifying and planning graphs of 5,000 and of 50,000 nodes.

Run `python -m benchmarks.graph_scale`. It fails if ten times the nodes cost more than 15 times as much.
"""

import argparse
import gc
import itertools
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable

import numpy as np

import symcl.tensor as T
from symcl.codegen.generate import generate
from symcl.gradient import grad
from symcl.graph.core import Constant, Variable
from symcl.graph.garbage_collection import deferred_gc
from symcl.graph.shapes.integers import Shape
from symcl.graph.traversal import leaves, toposort
from symcl.linker.planning.memory import assign_buffers
from symcl.opt.partition import Stage, split_into_stages
from symcl.opt.request import Request
from symcl.opt.simplify import simplify
from symcl.opt.specialise import specialise
from symcl.opt.target import Target

LIMIT = 15
_ROUNDS = 3
PHASES = ("build", "grad", "simplify", "plan")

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


GRAPHS = {build.__name__: build for build in (chain, switches, unrolled, wide)}


def _usage() -> tuple[float, float]:
    """Processor seconds so far, and the most memory held so far in MiB."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time(), peak / 2 ** (20 if sys.platform == "darwin" else 10)


@deferred_gc()  # as it is while a function makes a plan
def plan(inputs: list[Variable], outputs: list[Variable], steps: int) -> None:
    """All that a first call does before the driver compiles: stages, lowering, layout, fusion, OpenCL C and memory."""
    (stage,) = split_into_stages(inputs, outputs)
    assert isinstance(stage, Stage)
    shapes: list[Shape] = [(steps, 32, 32)[3 - x.ndim :] for x in stage.inputs]
    specialisation = specialise(stage, Request(shapes, {}, {}, {}, (), inputs), Target(), frozenset())
    kernels = generate(specialisation.launches, specialisation.setting)
    assign_buffers(kernels, {holder for holder, _ in specialisation.outputs}, specialisation.setting)


def phases(build: Builder, steps: int, plans: bool = True) -> list[tuple[float, float]]:
    """The time of each phase, and the growth in memory by its end."""
    marks = [_usage()]
    cost, parameters = build(steps)
    marks.append(_usage())
    gradients = grad(cost, parameters)
    marks.append(_usage())
    outputs = simplify([cost, *gradients], frozenset())
    marks.append(_usage())
    if plans:
        plan([x for x in leaves(outputs) if not isinstance(x, Constant)], outputs, steps)
        marks.append(_usage())
    return [(after[0] - before[0], after[1] - marks[0][1]) for before, after in itertools.pairwise(marks)]


def measure(build: Builder, nodes: int, plans: bool) -> list[tuple[float, float]]:
    """The phases of a graph of about this many nodes, in a process that has done nothing else."""
    steps = round(nodes * 100 / len(toposort([build(100)[0]])))
    gc.collect()
    gc.freeze()  # or the child's first full collection would copy every page that it inherited
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(phases, (build, steps, plans))


def compare(build: Builder, nodes: int) -> list[np.ndarray]:
    """The mean costs of each phase at two sizes, which take turns, since a shared machine's speed drifts.

    Planning is long enough to be steady, so only the first round has it.
    """
    runs: dict[int, list[list[tuple[float, float]]]] = {nodes: [], 10 * nodes: []}
    for number in range(_ROUNDS):
        for size in (nodes, 10 * nodes, nodes):
            runs[size].append(measure(build, size, plans=number == 0))
    return [
        np.array([np.mean([run[phase] for run in found if len(run) > phase], 0) for phase in range(len(PHASES))])
        for found in runs.values()
    ]


def main(arguments: list[str] | None = None) -> int:
    """Print the table. The exit status is 1 if a ratio is over the limit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=GRAPHS)
    parser.add_argument("--nodes", type=int, default=5000, help="of the smaller graph, before it is differentiated")
    options = parser.parse_args(arguments)
    print("graph     phase       small s  large s  ratio  small MiB  large MiB  ratio")
    worst = 0.0
    for name in options.graphs:
        small, large = compare(GRAPHS[name], options.nodes)
        for phase, (t, m), (large_t, large_m) in zip(PHASES, small, large):
            ratios = large_t / t, large_m / max(m, 1)
            times, sizes = f"{t:9.3f}{large_t:9.3f}{ratios[0]:7.1f}", f"{m:11.1f}{large_m:11.1f}{ratios[1]:7.1f}"
            print(f"{name:10}{phase:10}{times}{sizes}", flush=True)
            worst = max(worst, *ratios)
    print(f"The largest ratio is {worst:.1f}; the limit is {LIMIT}.")
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
