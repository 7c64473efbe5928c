"""ifelse computes only the branch that it takes. An index out of range shows when it does more."""

import numpy as np
import pytest
from tables import V

import symcl
import symcl.tensor as T
from symcl.graph.ops.control import MAX_NESTING, Conditional
from symcl.graph.rewriting.branches import close_branches
from symcl.graph.traversal import toposort
from symcl.ifelse import ifelse
from symcl.tensor.loops import scan


@pytest.fixture(params=[None, "numpy"], ids=["device", "numpy"])
def run(request):
    def compiled(inputs, outputs, **keywords):
        f = symcl.function(inputs, outputs, device=request.param, **keywords)
        return lambda *values: [y.tolist() for y in f(*values)]

    return compiled


def test_only_the_chosen_branch_runs(run):
    c, x, i = T.bscalar(), T.dvector(), T.ivector()
    f = run([c, x, i], [ifelse(c, x * 2, x[i]), ifelse(V(1, "int8"), V([1]), V([1, 2])[V([9], "int32")])])
    assert f(1, [1, 2], [9]) == [[2, 4], [1]] and f(0, [1, 2], [1]) == [[2], [1]]
    with pytest.raises(IndexError, match="test_ifelse.py"):
        f(0, [1, 2], [9])


def test_forms_and_types():
    c, x = T.dscalar(), T.dmatrix()
    assert type(ifelse(c, [x], [x])) is list and type(ifelse(c, (x, x), (x, x))) is tuple
    assert ifelse(c, T.drow(), x).type == x.type and ifelse(1, 1, 2).dtype == "int8"
    with pytest.raises(TypeError, match="same dtype"):
        ifelse(c > 0, T.fvector(), T.dvector())
    with pytest.raises(TypeError, match="scalar"):
        ifelse(x, c, c)
    with pytest.raises(ValueError, match="equally long"):
        ifelse(c, [x], [x, x])


def test_choices_on_one_condition_run_together():
    c, x = T.dscalar(), T.dvector()
    first = ifelse(c, [x + 1, x + 2], [x, x])
    closed = close_branches([*first, ifelse(c, first[0] * 2, x)])
    assert [len(node.outputs) for node in toposort(closed) if isinstance(node.op, Conditional)] == [2, 1]


def test_lazy_after_givens_and_when_shared_by_choices(run):
    c, d, x, y, i = T.bscalar(), T.bscalar(), T.dvector(), T.dvector(), T.iscalar()
    inner = T.exp(x)
    picked = inner[i] * 2
    f = run([c, d, y, i], [ifelse(c, picked, y[0]), ifelse(d, picked + 1, y[1])], givens={inner: y + 1})
    assert f(0, 0, [1, 2], 9) == [1, 2] and f(0, 1, [1, 2], 1) == [1, 7] and f(1, 1, [1, 2], 0) == [4, 5]


def test_gradients_are_lazy(run):
    c, x, i = T.bscalar(), T.dvector(), T.ivector()
    picked = x[i]
    cost = ifelse(c, (T.log(picked) * picked).sum(), (x**3).sum()) ** 2
    first, of_picked = symcl.grad(cost, [x, picked])
    f = run([c, x, i], [first, of_picked, symcl.grad(first.sum(), x)])
    assert f(0, [1, -2], [9]) == [[-42, -168], [0], [6, 528]]
    got = f(1, [1, np.e], [1])
    np.testing.assert_allclose(np.concatenate(got), [0, 4 * np.e, 4 * np.e, 0, 10])


def test_gradients_of_nested_and_separate_choices_are_lazy(run):
    c, d, x, i = T.bscalar(), T.bscalar(), T.dvector(), T.iscalar()
    picked, zero = x[i] ** 2, T.constant(0, dtype="float64")
    separate = ifelse(c, picked, zero) + ifelse(d, picked * 10, zero)
    nested = ifelse(c, ifelse(d, picked, x[0]), ifelse(d, picked * 10, x[1]))
    f, g = (run([c, d, x, i], [cost, symcl.grad(cost, x)]) for cost in (separate, nested))
    assert f(0, 0, [1, 3], 9) == [0, [0, 0]] and f(0, 1, [1, 3], 1) == [90, [0, 60]]
    assert f(1, 1, [1, 3], 1) == [99, [0, 66]]
    assert g(1, 0, [1, 3], 9) == [1, [1, 0]] and g(0, 0, [1, 3], 9) == [3, [0, 1]]
    assert g(1, 1, [1, 3], 1) == [9, [0, 6]] and g(0, 1, [1, 3], 1) == [90, [0, 60]]


def test_lazy_in_a_loop_and_around_one(run):
    x, w, i = T.dvector(), T.dvector(), T.iscalar()
    rows = scan(lambda a, p: ifelse(a > 0, p * a, p + w[i]), x, T.constant(1, dtype="float64"))[0]
    last = ifelse(x.shape[0] > 0, rows[-1], w[0])
    f = run([x, w, i], [last, *symcl.grad(last, [x, w])])
    assert f([2, 3], [5], 9) == [6, [3, 2], [0]] and f([2, -1, 3], [5], 0) == [21, [3, 0, 7], [3]]
    assert f([], [5], 9) == [5, [], [1]]


def test_long_chains_have_a_limit():
    k = T.iscalar()

    def chain(length):
        result = k * 0
        for case in range(length):
            result = ifelse(T.eq(k, case), k + case, result)
        return symcl.function([k], result, device="numpy")

    assert chain(MAX_NESTING)(3) == 6
    with pytest.raises(ValueError, match=f"at most {MAX_NESTING}"):
        chain(MAX_NESTING + 1)


def test_many_choices_in_a_row_do_not_nest():
    x = y = T.dscalar()
    for _ in range(3 * MAX_NESTING):
        y = ifelse(y > 0, -y, 1 - y)
    assert symcl.function([x], [y, symcl.grad(y, x)], device="numpy")(1) == [76, 1]
