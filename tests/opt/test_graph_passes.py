"""Each rewrite fires, keeps values and errors, and can be turned off by its pass's name."""

import numpy as np
import pytest

import symcl
import symcl.tensor as T
from symcl.errors import ConfigError, ShapeError
from symcl.gradient import grad, grad_clip
from symcl.graph.core import Apply, Constant, Op
from symcl.graph.interpreter.evaluation import evaluate
from symcl.graph.ops.views import DimShuffle
from symcl.graph.rewriting.patterns import function_name
from symcl.graph.traversal import toposort
from symcl.opt.passes import ALL, excluded_passes
from symcl.opt.simplify import simplify

NONE = frozenset()
x, y, a, b = T.dvector("x"), T.dvector("y"), T.dmatrix("a"), T.dmatrix("b")
f, small, index = T.fvector("f"), T.bvector("small"), T.ivector("index")
rng = np.random.default_rng(0)
VALUES = {
    x: np.array([0.5, -2, 0, np.inf, np.nan]),
    y: np.array([1.0, 2, 3, 4, 5]),
    a: rng.normal(size=(3, 4)),
    b: rng.normal(size=(4, 2)),
    f: np.array([0.1, 3, -7, 1e30, 0], "float32"),
    small: np.array([-128, 127, 0, 1, -1], "int8"),
    index: np.array([4, 0, 4], "int32"),
}


def operations(*outputs):
    """The operations in a graph by name, in alphabetical order, apart from those that only read a shape."""
    names = (function_name(node) or type(node.op).__name__ for node in toposort(outputs))
    return " ".join(sorted(name for name in names if name != "Extent"))


def written_out_matmul():
    return (a[:, :, None] * b).sum(1)


# Each expression, and what is left of it.
REWRITES = {
    "stabilise": [(T.log(1 + T.exp(y)), "softplus")],
    "merge": [
        (T.exp(x * 2) - T.exp(x * 2), "exp mul sub"),
        ((x + y) * (y + x), "add mul"),
        ((x * np.arange(5.0)) / (x * np.arange(5.0)), "mul true_div"),
    ],
    "constant_folding": [
        (x * (T.exp(T.constant(1.0)) + 2), "mul"),
        (T.constant(np.eye(2)).T.sum(), ""),
        (x[: T.constant([1, 2, 3]).shape[0] * 2 - 4], "Slice"),
    ],
    "algebra": [
        ((x * 1 + 0) / 1 - 0, ""),
        (1 * (0 + x), ""),
        (small * 1.0, "cast_float32"),
        (x * T.ones_like(x), ""),
        (x + T.zeros_like(y), "Broadcast"),
        (T.neg(-x), ""),
        (x - -y, "add"),
        (f.astype("float64").astype("float32"), ""),
        (small.astype("int32").astype("float64"), "cast_float64"),
        (a.T.T, ""),
        (T.unbroadcast(T.addbroadcast(T.unbroadcast(x[None], 0), 0), 0), "DimShuffle Rebroadcast"),
        (x**2, "sqr"),
        (small**3, "mul sqr"),
        (y**0.5 + y**-0.5 + y**-2, "add add inv rsqrt sqr sqrt"),
        (grad((y**3).sum(), y), "Broadcast mul mul sqr"),
        (grad_clip(x, 0, 1), ""),
        (T.exp(T.ones_like(x) * 2), "Broadcast"),
        (T.tanh(a.T * 2).sum(1).shape[0], ""),
        (T.zeros_like(a).shape[1], ""),
        (x[:].reshape(x.shape), ""),
        (y + grad((y[1:3] * x[:2]).sum(), y), "Broadcast SetSlice Slice Slice mul"),
        (y - 0.5 * grad(T.exp(y[index]).sum(), y), "Gather Scatter exp mul neg"),
    ],
    "gemm": [
        (written_out_matmul(), "Contraction"),
        ((a[:, None] * b.T).sum(2, keepdims=True), "Contraction DimShuffle"),
        (T.dot(b.T, a.T), "Contraction"),
        (T.dot(a, b).T, "Contraction"),
    ],
}
CASES = [(name, *case) for name, cases in REWRITES.items() for case in cases]


@pytest.mark.parametrize(("name", "expression", "left"), CASES)
def test_a_rewrite_fires_only_with_its_pass(name, expression, left):
    before = [(node, list(node.inputs)) for node in toposort([expression])]
    (result,), (without,) = simplify([expression], NONE), simplify([expression], excluded_passes(name))
    assert operations(result) == left
    assert operations(without) != left
    assert result.type == without.type == expression.type
    expected, *got = evaluate([expression, result, without], VALUES)
    np.testing.assert_allclose(got, [expected] * 2, rtol=1e-12)
    assert before == [(node, node.inputs) for node in toposort([expression])]


@pytest.mark.parametrize("name", [None, *(pytest.param(name, marks=pytest.mark.full) for name in sorted(ALL))])
def test_results_on_the_device_do_not_depend_on_a_pass(name):
    expressions = [expression for _, expression, _ in CASES]
    mode = symcl.Mode().excluding(*filter(None, [name]))
    results = symcl.function(list(VALUES), expressions, mode=mode)(*VALUES.values())
    for got, expected in zip(results, evaluate(expressions, VALUES), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-12)


@pytest.mark.parametrize(
    "expression",
    [
        x - x,
        x / x,
        x * 0,
        T.log(T.exp(x)),
        T.sqrt(T.sqr(x)),
        x.astype("float32").astype("float64"),
        f.astype("int64").astype("float32"),
        x + -small,
        (a * a).sum(1),
        (a[:, :, None] * b).sum((0, 1)),
        (a[:, :, None] * b).max(1),
        T.alloc(1.0, 3000, 3000),
        T.arange(10**7),
        T.constant(np.arange(100.0)[:, None]) + T.constant(np.arange(100.0)[None]),
        T.constant(np.arange(2.0))[T.constant([5])],
    ],
)
def test_what_must_stay_stays(expression):
    (result,) = simplify([expression], NONE)
    assert set(operations(result).split()) - {"DimShuffle"} == set(operations(expression).split()) - {"DimShuffle"}


def test_a_scatter_that_is_used_twice_is_not_repeated():
    gradient = grad(T.exp(y[index]).sum(), y)
    assert operations(*simplify([y + gradient, gradient * gradient], NONE)).count("Scatter") == 1


def test_the_gradients_of_a_written_out_matmul_are_matmuls_too():
    gradients = grad(T.tanh(written_out_matmul()).sum(), [a, b])
    results = simplify(gradients, NONE)
    assert operations(*results).count("Contraction") == 3
    for got, expected in zip(evaluate(results, VALUES), evaluate(gradients, VALUES)):
        np.testing.assert_allclose(got, expected, rtol=1e-12)


@pytest.mark.parametrize(
    "expression",
    [
        (x + y[:2]).shape[0],
        T.exp(x + y[:2]).shape[0],
        T.zeros_like(x + y[:2]).shape[0],
        T.addbroadcast(a, 0).shape[1],
        T.unbroadcast(T.addbroadcast(a, 0), 0),
        T.zeros((2, -a.shape[0])).shape[0],
        a[:0].max(0).shape[0],
        x * T.ones((2,)),
        x + np.zeros(2),
        x ** T.alloc(2, 3),
        T.ones((2,)) + T.ones((3,)),
        T.switch(1, x, y[:2]),
        x[:2] + grad(y[index].sum(), y),
        (a[:, :, None] * a).sum(1),
        (T.alloc(a[:, :, None], 3, 4, 7) * b).sum(1),
    ],
)
def test_no_rewrite_hides_a_shape_error(expression):
    with pytest.raises(ShapeError, match="test_graph_passes.py"):
        evaluate(simplify([expression], NONE), VALUES)


def test_constants_that_only_compare_equal_are_not_merged():
    results = simplify([T.constant(0.0), T.constant(-0.0), T.constant([[0.0, 0]]), T.constant([[0.0], [0]])], NONE)
    assert len(set(results)) == 4


def test_a_quotient_of_integers_keeps_the_dtype_that_it_was_made_with():
    with symcl.change_flags(floatX="float32"):
        narrow = [small / index[0], T.ones_like(small) / 3]
    with symcl.change_flags(floatX="float64"):
        outputs = [*narrow, small / index[0], T.ones_like(small) / 3]
    for got, expected in zip(evaluate(simplify(outputs, NONE), VALUES), evaluate(outputs, VALUES)):
        np.testing.assert_array_equal(got, expected, strict=True)


class Host(Op):
    __props__ = ("setting",)

    def __init__(self, setting, has_effects=False):
        self.setting, self.has_effects = setting, has_effects

    def make_node(self, value):
        return Apply(self, [value], [value.type()])


@pytest.mark.parametrize(
    ("ops", "count"),
    [([Host(1), Host(1)], 1), ([Host(1), Host(2)], 2), ([Host([1]), Host([2])], 2), ([Host(1, True)] * 2, 2)],
)
def test_a_users_operations_are_merged_if_pure_and_equal_but_never_folded(ops, count):
    assert len(toposort(simplify([op(T.constant(1.0)) for op in ops], NONE))) == count


def test_nothing_looks_behind_a_stop_variable():
    negated, one = -x, T.constant(np.ones(5))
    (result,) = simplify([-negated * one], NONE, [negated, one])
    assert [node.inputs[-1] for node in toposort([result], [negated])] == [negated, one]


def test_inner_graphs_are_simplified():
    steps, _ = symcl.scan(lambda state: T.log(1 + T.exp(state * 1)), outputs_info=y, n_steps=2)
    (loop,) = [node.op for node in toposort(simplify([steps], NONE)) if hasattr(node.op, "subgraphs")]
    assert operations(*loop.subgraphs[0].outputs) == "softplus"


def test_with_every_pass_off_the_graph_is_the_users_own():
    expressions = [expression for _, expression, _ in CASES]
    assert simplify(expressions, ALL) == expressions


def test_a_new_node_is_credited_to_the_line_of_the_old_one():
    power = x**2
    assert simplify([power], NONE)[0].origin == power.origin


def test_long_chains_of_rewrites_do_not_recurse():
    chain, number = a, T.constant(0.0, dtype="float64")
    for _ in range(3000):
        chain, number = DimShuffle((1, 0))(chain * 1), number + 1
    chain, number = simplify([chain, number], NONE)
    assert chain is a
    assert isinstance(number, Constant) and number.data == 3000


def test_pass_names():
    assert excluded_passes("merge:gemm, fusion") == excluded_passes(["merge", "gemm", "fusion"]) != NONE
    assert excluded_passes("") == NONE
    with pytest.raises(ConfigError, match="Did you mean 'stabilise'.*merge.*launch_packing"):
        excluded_passes("stabilize")
