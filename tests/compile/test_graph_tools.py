"""Cloning, comparing, test values and users' operations."""

import numpy as np
import pytest
from tables import V

import symcl
import symcl.tensor as T
from symcl.errors import NullTypeGradError, ShapeError, SymclWarning

a, b = T.fvector("a"), T.fvector("b")


class Scale(symcl.Op):
    __props__ = ("factor",)
    itypes = otypes = [T.fvector]

    def __init__(self, factor):
        self.factor = factor

    def perform(self, node, inputs, output_storage):
        inputs[0] *= self.factor  # an operation may overwrite what it is given
        output_storage[0][0] = inputs[0]

    def grad(self, inputs, output_gradients):
        return [self(output_gradients[0])]


class Positives(symcl.Op):
    def make_node(self, x):
        x = T.as_tensor_variable(x)
        return symcl.Apply(self, [x], [x.type(), T.lscalar()])

    def perform(self, node, inputs, output_storage):
        output_storage[0][0] = kept = inputs[0][inputs[0] > 0]
        output_storage[1][0] = len(kept)


def test_clone_replaces_all_at_once_and_leaves_the_original():
    difference = a - b
    assert symcl.clone(difference, {a: b, b: a}).owner.inputs == [b, a]
    copy = symcl.clone(difference)
    assert copy is not difference and copy.owner.inputs == difference.owner.inputs == [a, b]


def test_clone_can_copy_inputs_but_shares_their_values():
    w = V([1], "float32")
    left, right = symcl.clone(a + w, share_inputs=False).owner.inputs
    assert left is not a and left.name == "a" and right is not w
    right.set_value([2])
    assert w.get_value() == [2]


def test_a_cloned_shared_variable_updates_the_original_only_where_it_is_used():
    mean = V(0, "float32")
    first, second = (symcl.clone(mean, share_inputs=False) for _ in range(2))
    first.default_update, second.default_update = first + 1, second + 10
    assert (mean + 0 * first).eval() == 0
    assert mean.eval() == mean.eval() == 1
    (mean + 0 * first + 0 * second).eval()
    assert mean.get_value() == first.get_value() == 12


def test_structural_comparison():
    assert symcl.is_same_graph(T.exp(a) * 2, T.exp(a) * 2)
    assert not any(symcl.is_same_graph(a * 2, other) for other in (b * 2, a * 3, a + 2, 2 * a, a))
    assert symcl.is_same_graph(a * 2, b * 2, givens={a: b})
    assert symcl.equal_computations([a - b], [b - a], [a, b], [b, a])
    assert not symcl.equal_computations([a - b], [a - b], [a, b], [b, a])
    first, second, third = (symcl.scan(lambda row, n=n: row * n, a)[0] for n in (2, 2, 3))
    assert symcl.is_same_graph(first, second) and not symcl.is_same_graph(first, third)


def test_deep_graphs_are_cloned_and_compared():
    y = a
    for _ in range(3000):
        y = -y
    assert symcl.is_same_graph(y, symcl.clone(y))


def test_test_values_find_a_mistake_at_its_line():
    u, v = T.fmatrices("uv")
    u.tag.test_value, v.tag.test_value = np.ones((2, 3)), np.ones((4, 5))
    with symcl.change_flags(compute_test_value="raise"):
        with pytest.raises(ShapeError, match=r"T.dot\(u, v\)"):
            T.dot(u, v)
        with pytest.raises(ValueError, match="a has no test value"):
            a + 1
    with symcl.change_flags(compute_test_value="warn"), pytest.warns(SymclWarning):
        a + 1
    with symcl.change_flags(compute_test_value="ignore"):
        assert not hasattr((a + 1).tag, "test_value")


def test_test_values_pass_through_loops_gradients_and_compiling():
    with symcl.change_flags(compute_test_value="raise"):
        u, w = T.fvector("u"), V(2, "float32")
        u.tag.test_value = [1, 2, 3]
        sums, _ = symcl.scan(lambda item, total: total + item * w, u, T.zeros((), "float32"))
        gradient = symcl.grad(T.log(1 + T.exp(sums[-1] * 50)), w)
        assert sums.tag.test_value.tolist() == [2, 6, 12]
        assert symcl.clone(sums, {w: w + 1}).tag.test_value.tolist() == [3, 9, 18]
        assert gradient.tag.test_value == symcl.function([u], gradient)([1, 2, 3]) == 300


def test_a_user_op_runs_between_kernels_and_has_its_gradient():
    w = V([1, 2], "float32")
    y = Scale(3)(w) ** 2
    value, gradient = symcl.function([], [y, symcl.grad(y.sum(), w)])()
    assert (value.tolist(), gradient.tolist(), w.get_value().tolist()) == ([9, 36], [18, 36], [1, 2])
    assert Scale(3) == Scale(3) != Scale(2)


def test_a_user_op_may_choose_its_output_shapes():
    kept, count = Positives()(a - 1)
    mean = symcl.function([a], kept.sum() / count.astype("float32"))
    assert [mean([3, 0, 5]), mean([2, 0, 0])] == [3, 1]


def test_declared_types_are_checked():
    with pytest.raises(TypeError, match="Input 0 of Scale"):
        Scale(2)(T.dvector())
    with pytest.raises(ValueError, match="takes 1 inputs"):
        Scale(2)(a, b)
    with pytest.raises(ValueError, match="new variables"):
        symcl.Apply(Scale(2), [a], [a])
    assert a.owner is None


def test_as_op():
    @symcl.as_op([T.fvector, T.lscalar], T.fvector)
    def rolled(values, shift):
        return np.roll(values, shift)

    assert rolled(a, 1).eval({a: [1, 2, 3]}).tolist() == [3, 1, 2]
    with pytest.raises(NullTypeGradError):
        symcl.grad(rolled(a, 1).sum(), a)
    with pytest.raises(TypeError, match="must store"):
        symcl.as_op(T.fvector, T.fscalar)(np.sort)(a).eval({a: [1]})
