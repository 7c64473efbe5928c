"""The rules and errors of `symcl.gradient`."""

import numpy as np
import pytest
from tables import V, table_test

import symcl
import symcl.tensor as T
from symcl import gradient
from symcl.errors import DisconnectedInputError, GradientError, NullTypeGradError, ShapeError, SymclWarning
from symcl.gradient import DisconnectedType, Lop, NullType, Rop, grad, hessian, jacobian, verify_grad
from symcl.graph.core import Apply, Op

d, f, i, m = T.dvector("d"), T.fvector("f"), T.ivector("i"), T.dmatrix("m")
A = np.array([[1.0, 2, 3], [4, 5, 7]])
X = np.array([0.5, -1, 2])


def with_double(build):
    x = V([3])
    return build(x, x * 2)


def in_two_stretches(x, y):
    (direct,), (onward,) = gradient.subgraph_grad([x], [y], cost=(x * y).sum())
    (rest,), _ = gradient.subgraph_grad([x], [], start={y: onward})
    return T.stack([direct, rest])


def at_x(build):
    return lambda: build(V(X))


test_steering = table_test(
    {
        "consider_constant": (lambda: with_double(lambda x, y: grad((x * y).sum(), x, [y])), [6]),
        "intermediate": (lambda: with_double(lambda x, y: grad((x * y).sum(), y)), [3]),
        "intermediate too": (lambda: with_double(lambda x, y: T.stack(grad((x * y).sum(), [x, y]))), [[12], [3]]),
        "known_grads": (lambda: with_double(lambda x, y: grad(None, x, known_grads={y: V([5])})), [10]),
        "known replaces": (lambda: with_double(lambda x, y: grad((x * y).sum(), x, known_grads={y: [5]})), [16]),
        "constant wrt": (lambda: with_double(lambda x, y: grad((x * x).sum(), x, [x])), [6]),
        "cost is wrt": (lambda: (lambda x: grad(x, x))(V(3)), 1),
        "ignored": (lambda: grad(V([1]).sum(), V([1, 1], "float32"), disconnected_inputs="ignore"), [0, 0]),
        "subgraph_grad": (lambda: with_double(in_two_stretches), [[6], [6]]),
        "Lop": (at_x(lambda x: Lop(T.dot(A, x**2), x, V([1, -1]))), np.array([1, -1]) @ A * 2 * X),
        "Lop adds": (lambda: with_double(lambda x, y: Lop([y, y * y], x, [V([1]), V([1])])), [26]),
        "Rop": (at_x(lambda x: Rop(T.dot(A, x**2), x, V([1, 2, 3]))), A @ (2 * X * [1, 2, 3])),
        "Rop of grad": (at_x(lambda x: Rop(grad((x**3).sum(), x), x, V([1, 2, 3]))), 6 * X * [1, 2, 3]),
        "Rop of a step": (at_x(lambda x: Rop(T.floor(x), x, x)), [0, 0, 0]),
        "Rop of a switch": (at_x(lambda x: Rop(T.switch(x > 0, T.sqrt(x), 0), x, x)), np.sqrt([0.5, 0, 2]) / 2),
    }
)

test_matrices_of_derivatives = table_test(
    {
        "jacobian": (at_x(lambda x: jacobian(T.dot(A, x**2), x)), A * 2 * X),
        "jacobian of a scalar": (at_x(lambda x: jacobian((x**2).sum(), x)), 2 * X),
        "jacobian of a matrix": (at_x(lambda x: jacobian(A * x, x)), A[:, :, None] * np.eye(3)),
        "jacobian at a pole": (lambda: (lambda x: jacobian(T.sqrt(x), x))(V([0, 4])), [[np.inf, 0], [0, 0.25]]),
        "jacobian of nothing": (at_x(lambda x: jacobian(x[:0], x)), np.zeros((0, 3))),
        "hessian": (at_x(lambda x: hessian((T.dot(A, x) ** 2).sum(), x)), 2 * A.T @ A),
        "hessian of a line": (at_x(lambda x: hessian(x.sum(), [x])[0]), np.zeros((3, 3))),
    }
)


def test_a_gradient_has_its_variables_float_dtype_and_pattern():
    row = T.drow()
    assert grad((f * d).sum(), f).type == grad((f * 0.1).sum(), f).type == f.type
    assert grad((row + m).sum(), row).type == row.type
    assert grad((i * f).sum(), i).dtype == symcl.config.floatX


def test_the_result_is_packed_like_wrt():
    assert [type(grad(d.sum(), wrt)) for wrt in (d, [d], (d,), [])] == [type(d), list, tuple, list]


def test_names():
    cost = d.sum()
    cost.name = "cost"
    assert grad(cost, d).name == "(dcost/dd)"
    assert grad(cost, d, add_names=False).name is None


@pytest.mark.parametrize(
    "cost",
    [
        f.sum(),
        d.shape[0] * 1.0,
        gradient.disconnected_grad(d).sum(),
        T.zeros_like(d).sum(),
        f.reshape(d.shape).sum(),
        T.set_subtensor(f[: d.shape[0]], 1).sum(),
    ],
)
def test_a_disconnected_variable_is_reported(cost):
    with pytest.raises(DisconnectedInputError, match="values of d.*disconnected_inputs='ignore'"):
        grad(cost, d)
    with pytest.warns(SymclWarning, match="values of d"):
        assert grad(cost, d, disconnected_inputs="warn").type == d.type
    assert grad(cost, d, disconnected_inputs="ignore", return_disconnected="None") is None
    assert grad(cost, d, None, "ignore", return_disconnected="Disconnected").type == DisconnectedType()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: grad(d * 2, d), TypeError, "must be a scalar"),
        (lambda: grad(1.0, d), TypeError, "symbolic scalar"),
        (lambda: grad(None, d), ValueError, "cost, known_grads or both"),
        (lambda: grad(d.sum(), np.ones(2)), TypeError, "wrt must be"),
        (lambda: grad(d.sum(), d, [1]), TypeError, "consider_constant must be"),
        (lambda: grad(d.sum(), d, disconnected_inputs="skip"), ValueError, "'raise', 'warn', 'ignore'"),
        (lambda: grad(None, d, known_grads={d: m}), ValueError, "1 axes.*has 2"),
        (lambda: Lop([d, d], d, [d]), ValueError, "Expected 2 eval_points"),
        (lambda: Rop(f * 2, d, d), DisconnectedInputError, "disconnected_outputs"),
        (lambda: gradient.grad_clip(d, 1, -1), ValueError, "lower_bound <= upper_bound"),
        (lambda: gradient.grad_scale(d, d), TypeError, "must be a number"),
        (lambda: verify_grad(T.exp, np.ones(2)), TypeError, "list of arrays"),
        (lambda: verify_grad(T.exp, [[1, 2]]), TypeError, "needs floats"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_undefined_gradient_matters_only_on_the_way_to_wrt():
    cost = (gradient.undefined_grad(d * 2) * f).sum()
    with pytest.raises(NullTypeGradError, match=r"(?s)undefined_grad.*test_gradient_interface\.py"):
        grad(cost, d)
    assert isinstance(grad(cost, d, null_gradients="return").type, NullType)
    assert grad(cost, f).type == f.type


def test_an_axis_that_is_not_marked_does_not_broadcast_in_a_gradient():
    other = T.dmatrix()
    total = m + other
    with pytest.raises(ShapeError, match=r"(?s)axis 0.*addbroadcast.*total = m \+ other"):
        symcl.function([m, other], grad(total.sum(), m))(np.ones((1, 3)), np.ones((4, 3)))


def test_a_gradient_is_credited_to_the_forward_line():
    y = T.tanh(d)
    assert grad(y.sum(), d).origin == y.origin


def test_derivatives_have_test_values():
    with symcl.change_flags(compute_test_value="raise"):
        x = T.dvector()
        x.tag.test_value = X
        slope = grad(T.log(T.exp(x)[::-1].sum()), x)
        np.testing.assert_allclose(slope.tag.test_value, np.exp(X) / np.exp(X).sum())
        np.testing.assert_allclose(jacobian(x**2, x).tag.test_value, np.diag(2 * X))
        verify_grad(T.exp, [X], mode=symcl.Mode(linker="py"))


def test_depth_is_no_limit():
    x = y = T.dscalar()
    for _ in range(5000):
        y = y + 1
    assert symcl.function([x], [y, grad(y, x)])(0) == [5000, 1]


class Scaled(Op):
    """Gives `x * k` and `x * x`, with whatever gradient rule the test wants."""

    def __init__(self, **methods):
        vars(self).update(methods)

    def make_node(self, x, k):
        return Apply(self, [x, k], [x.type(), x.type()])

    def perform(self, node, inputs, output_storage):
        output_storage[0][0], output_storage[1][0] = inputs[0] * inputs[1], inputs[0] ** 2


def test_a_users_grad_is_told_which_outputs_are_disconnected():
    def rule(inputs, given):
        assert isinstance(given[1].type, DisconnectedType)
        return [given[0] * inputs[1], gradient.grad_not_implemented(op, 1, inputs[1], "Ask again later.")]

    op, x, k = Scaled(grad=rule), V([1, 2]), V(3)
    cost = op(x, k)[0].sum()
    assert grad(cost, x).eval().tolist() == [3, 3]
    with pytest.raises(NullTypeGradError, match="not implemented for input 1.*Ask again later"):
        grad(cost, k)


def test_a_users_l_op_and_connection_pattern():
    op = Scaled(
        L_op=lambda inputs, outputs, given: [given[1] * 2 * outputs[1] / inputs[0], DisconnectedType()()],
        connection_pattern=lambda node: [[True, True], [True, False]],
    )
    x, k = V([1, 2]), V(3)
    cost = op(x, k)[1].sum()
    assert grad(cost, x).eval().tolist() == [2, 4]
    with pytest.raises(DisconnectedInputError):
        grad(cost, k)


@pytest.mark.parametrize(
    ("methods", "error", "message"),
    [
        ({}, NullTypeGradError, "has no gradient"),
        ({"grad": lambda inputs, given: given[0]}, ValueError, "list of 2 gradients"),
        ({"grad": lambda inputs, given: [given[0], None]}, TypeError, "DisconnectedType"),
        ({"grad": lambda inputs, given: [m, inputs[1]]}, ValueError, "2 axes for input 0"),
        ({"connection_pattern": lambda node: [[True]]}, ValueError, "2 lists"),
    ],
)
def test_a_users_faulty_rule_is_named(methods, error, message):
    with pytest.raises(error, match=message):
        grad(Scaled(**methods)(d, T.dscalar())[0].sum(), d)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_verify_grad_accepts_right_gradients(dtype):
    points = [(A / 7).astype(dtype), X.astype(dtype), np.array(2, dtype)]
    assert verify_grad(lambda a, x, s: [T.tanh(T.dot(a, x)), s * s], points, rng=np.random.RandomState(1)) is None


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + gradient.grad_scale(x, 1.01), "input 0 disagrees.*3 of 3"),
        (lambda x: x - gradient.zero_grad(x) + gradient.zero_grad(x[::-1]), "2 of 3"),  # right only in its plain sum
        (T.log, "Output 0 is not finite"),
        (lambda x: T.sqrt((x + 1) ** 2), r"worst is at \(1,\): symbolic nan"),
    ],
)
def test_verify_grad_rejects_wrong_gradients(function, message):
    with pytest.raises(GradientError, match=message):
        verify_grad(function, [X])
