"""Compares a device's results with the interpreter's, allowing for as much rounding as the graph amplifies."""

import warnings

import numpy as np

import symcl
from differential.graphs import is_short
from symcl.errors import SymclWarning
from symcl.graph.interpreter.evaluation import evaluate, evaluate_node
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.reductions import Moments, Reduce
from symcl.graph.ops.softmax import Softmax
from symcl.graph.traversal import leaves
from symcl.linker.link import optimised

_MOVING = ("views", "slicing", "windows", "modifiers")
_CHOOSING = ("switch", "maximum", "minimum", "identity", "relu")
_NOISY_RUNS = (4, 28)  # more follow before a complaint, as a few disturbances may cancel or miss a pole


def _rounds(op):
    if isinstance(op, Elemwise):
        return op.scalar_op.name not in _CHOOSING
    if isinstance(op, Reduce):
        return op.kind in ("sum", "prod")
    return not type(op).__module__.endswith(_MOVING) and type(op).__name__ != "Gather"


def _epsilon(dtype, float64):
    return float(np.finfo("float32" if dtype == "float64" and not float64 else dtype).eps)


def _with_partial_sums_rounded(total, terms, axes, numbers, float64):
    """Sums of long or huge terms round on the way, even where they end at a short number or cancel."""
    sizes = np.nan_to_num(np.abs(terms.astype("float64")), posinf=0)
    rounds = (~is_short(terms) | (sizes > 2**24)).any(axes) & np.isfinite(total)
    noise = _epsilon(total.dtype, float64) * np.maximum(np.abs(total), sizes.max(axes, initial=0))
    return np.where(rounds, total + noise * numbers.choice([-1, 1], total.shape), total).astype(total.dtype)


def _noisy_step(numbers, float64):
    """Runs a node, then disturbs each number that it may have rounded by a few units in the last place."""

    def step(node, values):
        results = evaluate_node(node, values, step)
        if isinstance(node.op, Moments):  # a running mean rounds at the size of the values, even if it ends at 0
            mean, deviation = results[0], np.sqrt(results[1].astype("float64"))
            noise = _epsilon(mean.dtype, float64) * deviation * numbers.choice([-1, 1], mean.shape)
            results[0] = np.asarray(mean + noise).astype(mean.dtype)
        if isinstance(node.op, Softmax) and node.op.logarithm:  # the sum rounds near 1, however small its logarithm is
            noise = _epsilon(results[0].dtype, float64) * numbers.choice([-1, 1], results[0].shape)
            results[0] = (results[0] + noise).astype(results[0].dtype)
        if isinstance(node.op, Reduce) and node.op.kind == "sum" and results[0].dtype.kind == "f":
            results[0] = _with_partial_sums_rounded(results[0], values[0], node.op.axes, numbers, float64)
        # A costly function may round to a short number, as tanh does to 1. A short variance has rounded on the way.
        is_inexact = isinstance(node.op, Moments) or (isinstance(node.op, Elemwise) and node.op.scalar_op.costly)
        for position, value in enumerate(results):
            if value.dtype.kind == "f" and _rounds(node.op):
                noise = 2 * _epsilon(value.dtype, float64) * value * numbers.choice([-1.5, -1, 1, 1.5], value.shape)
                is_exact = ~np.isfinite(value) if is_inexact else is_short(value)
                results[position] = np.where(is_exact, value, value + noise).astype(value.dtype)
        return results

    return step


def _difference(got, wanted, disturbed, float64):
    """What is wrong with a result, or None."""
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return f"{got.dtype}{got.shape} in place of {wanted.dtype}{wanted.shape}"
    disturbed = [other for other in disturbed if other.shape == wanted.shape]
    right = (got == wanted) | ((got != got) & (wanted != wanted))
    if wanted.dtype.kind == "f":
        exact, finite = wanted.astype("float64"), np.isfinite(wanted)
        spread = np.max([np.abs(other - exact) for other in disturbed], axis=0)
        typical = np.abs(exact[finite]).mean() if finite.any() else 0
        units = 4 if wanted.dtype == "float16" else 64
        rounding = units * _epsilon(wanted.dtype, float64) * (np.abs(exact) + typical) + np.finfo(wanted.dtype).tiny
        right |= finite & (np.abs(got - exact) <= 30 * np.nan_to_num(spread, nan=np.inf) + rounding)
        for other in disturbed:
            right |= ~(finite & np.isfinite(other)) & (other != wanted) & ((other == other) | (wanted == wanted))
    else:
        for other in disturbed:
            right |= other != wanted
    if right.all():
        return None
    where = tuple(np.argwhere(~right)[0].tolist())
    return f"{np.sum(~right)} of {wanted.dtype}{wanted.shape} wrong: at {where}, {got[where]} for {wanted[where]}"


def judge(graph, call, results, float64):
    """A complaint about each of the results of one call that is wrong."""
    reference = optimised(graph.inputs, graph.outputs, symcl.get_device("numpy"), frozenset())
    values = {x: graph.values[x][call] for x in graph.inputs}
    step = _noisy_step(np.random.default_rng(0), float64)
    with np.errstate(all="ignore"):
        wanted = evaluate(reference, values)
        if all(np.array_equal(a, b, equal_nan=True) and a.dtype == b.dtype for a, b in zip(results, wanted)):
            return
        disturbed = []
        for count in _NOISY_RUNS:
            disturbed += [evaluate(reference, values, step) for _ in range(count)]
            complaints = [_difference(a, b, others, float64) for a, b, *others in zip(results, wanted, *disturbed)]
            if not any(complaints):
                return
    for number, complaint in enumerate(complaints):
        if complaint:
            yield f"seed {graph.seed} ({' '.join(graph.steps)}), call {call}, output {number}: {complaint}"


def function_of(graphs, device, mode=None):
    """One function for all the graphs, as most of the time goes to starting a build, and its arguments at each call."""
    outputs = [y for graph in graphs for y in graph.outputs]
    used = set(leaves(outputs, ()))
    values = {x: graph.values[x] for graph in graphs for x in graph.inputs if x in used}
    calls = [[arrays[call] for arrays in values.values()] for call in range(graphs[0].kind.calls)]
    return symcl.function(list(values), outputs, mode=mode, device=device), calls


def disagreements(graphs, device, mode=None):
    """A line for each output on which the device and the interpreter differ."""
    function, calls = function_of(graphs, device, mode)
    found = []
    for call, arguments in enumerate(calls):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*has no float64", SymclWarning)
            results = function(*arguments)
        for graph in graphs:
            found += judge(graph, call, results[: len(graph.outputs)], device.target.float64)
            del results[: len(graph.outputs)]
    return found
