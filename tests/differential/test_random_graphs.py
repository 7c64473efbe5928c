"""Random graphs and their gradients against the NumPy interpreter.

SYMCL_TEST_GRAPHS=1000 runs about that many fresh graphs, spread over the cases, in place of the fixed sample.
"""

import os

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.targets import device_for

import symcl
from differential.graphs import KINDS, Graph, Kind, graphs_from
from differential.judging import disagreements, function_of, judge
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.scalar.table import FUNCTIONS
from symcl.graph.traversal import toposort
from symcl.linker.planning import sizes
from symcl.opt.lowering.context import _RULES
from symcl.opt.passes import PIPELINE, GraphPhase

LATER_PASSES = list(dict.fromkeys(name for each in PIPELINE if not isinstance(each, GraphPhase) for name in each.names))

FRESH = int(os.environ.get("SYMCL_TEST_GRAPHS", "0"))
QUICK = [("real", "small"), ("real", "changing"), ("real", "large")]
CASES = [(target, kind) for target in ("real", "gpu", "small", "narrow_cpu") for kind in KINDS]


@pytest.mark.parametrize(
    ("target", "kind"), [pytest.param(*case, marks=[] if case in QUICK else pytest.mark.full) for case in CASES]
)
def test_devices_agree_with_the_interpreter(target, kind, monkeypatch, request):
    monkeypatch.setattr(sizes, "_STATIC_PLANS", 1)
    cases = CASES if request.config.getoption("--full") else QUICK
    functions = FRESH * 3 // len(cases) // sum(count for _, count in KINDS.values())

    @settings(
        max_examples=max(functions, 2),
        derandomize=not FRESH,
        phases=[Phase.generate],  # a smaller seed is no simpler graph; the complaint names the graph's own
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.integers(0, 2**32))
    def check(number):
        assert not disagreements(graphs_from(number * 32, kind, device_for(target)), device_for(target))

    check()


@pytest.mark.full
@pytest.mark.parametrize("name", LATER_PASSES)
def test_with_a_pass_switched_off(name):
    graphs = graphs_from(1000 * LATER_PASSES.index(name), "small", device_for("real"))
    assert not disagreements(graphs, device_for("real"), symcl.Mode().excluding(name))


@pytest.mark.full
def test_the_graphs_reach_every_primitive_and_scalar_function():
    ops = [node.op for seed in range(4000) for node in toposort(Graph(seed, Kind()).outputs)]
    kinds = [kind for kind in _RULES if kind.__module__.startswith("symcl.")]  # other tests add their own
    assert not [kind for kind in kinds if not any(isinstance(op, kind) for op in ops)]
    # Only the back end makes fma.
    assert set(FUNCTIONS) - {op.scalar_op.name for op in ops if isinstance(op, Elemwise)} == {"fma"}


def test_a_small_error_is_noticed():
    """Otherwise the allowance for rounding could hide anything."""
    graphs = [graph for seed in range(150) if (graph := Graph(seed, Kind())).outputs[0].dtype == "float32"]
    noticed = []
    for graph in graphs:
        function, (arguments,) = function_of([graph], "numpy")
        results = function(*arguments)
        if abs(results[0]).sum() > 0:
            assert not list(judge(graph, 0, results, True))
            noticed.append(bool(list(judge(graph, 0, [results[0] * 1.001, *results[1:]], True))))
    assert sum(noticed) >= 0.8 * len(noticed) > 20
