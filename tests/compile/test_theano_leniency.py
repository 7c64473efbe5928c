"""Programs that Theano 1.0.5 accepts although symcl can tell, while it builds the graph, that part of them is moot."""

import operator
import pickle

import numpy as np
import pytest

import symcl
import symcl.tensor as T
from symcl import Lop, Rop, function, grad
from symcl.errors import UnusedInputError
from symcl.gradient import hessian

x, y, s, one, m, n = T.dvector("x"), T.dvector("y"), T.dscalar("s"), T.drow("one"), T.dmatrix("m"), T.iscalar("n")
X, Y, M = np.array([1.0, 2]), np.array([3.0, 5]), np.array([[1.0, 2], [3, 4]])
VALUES = {x: X, y: Y, s: 7.0, one: np.ones((1, 2)), m: M, n: 4}

MENTIONED = {
    "gradient of dot": ([x, y], lambda: grad(T.dot(x, y), x), Y),
    "gradient of a matmul": ([m, x], lambda: grad(T.dot(m, x).sum(), x), M.sum(0)),
    "a term with no part in the gradient": ([x, s], lambda: grad(x.sum() + s, x), [1, 1]),
    "gradient of itself": ([s], lambda: grad(s, s), 1),
    "gradient of a multiple": ([s], lambda: 2 * grad(3 * s, s), 6),
    "disconnected gradient": ([s], lambda: grad(x.sum(), s, disconnected_inputs="ignore"), 0),
    "Lop": ([x, s], lambda: Lop(s + x.sum(), s, 2.0), 2),
    "Rop of a linear cost's gradient": ([x, y], lambda: Rop(grad(T.dot(x, y), x), x, y), [0, 0]),
    "Rop of a shape": ([x, y], lambda: Rop(T.ones_like(x), x, y), [0, 0]),
    "Rop of a linear function": ([x, y], lambda: Rop(T.dot(M, x), x, y), M @ Y),
    "Hessian of a linear cost": ([x, y], lambda: hessian(T.dot(x, y), x), np.zeros((2, 2))),
    "ones_like": ([s], lambda: T.ones_like(s), 1),
    "fill": ([s, n], lambda: T.fill(s, n) * 0, 0),
    "zeros_like in a sum": ([x, s], lambda: x + s.zeros_like(), X),
    "shape of a scalar": ([s], lambda: s.shape, np.zeros(0)),
    "size of a scalar": ([s], lambda: s.size, 1),
    "broadcastable extent": ([one], lambda: one.shape[0], 1),
    "broadcastable extent as a size": ([one], lambda: T.zeros((one.shape[0], 3)), np.zeros((1, 3))),
    "one entry of a stack": ([n, x], lambda: T.stack([n, x.shape[0]])[1], 2),
}


@pytest.mark.parametrize("case", MENTIONED)
def test_an_input_that_a_result_was_written_in_terms_of_is_used_and_no_other(case):
    inputs, build, expected = MENTIONED[case]
    result = build()
    made = function(inputs, result, device="numpy")
    for each in (made, pickle.loads(pickle.dumps(made)).copy(device="numpy")):
        np.testing.assert_array_equal(each(*map(VALUES.get, inputs)), expected)
    with pytest.raises(UnusedInputError, match="other"):
        function([*inputs, T.dscalar("other")], result)


def test_such_inputs_count_through_updates_and_givens_and_run_on_the_device():
    w, data = symcl.shared(np.zeros(2)), symcl.shared(M)
    step = function([n, s], updates={w: w - grad(T.dot(w, y) + T.dot(x, x) + s, w)}, givens={x: data[n], y: data[0]})
    step(1, 0)
    np.testing.assert_array_equal(w.get_value(), -M[0])


def test_taking_a_gradient_makes_no_input_used_elsewhere():
    doubled = y * 2
    grad(T.dot(x, doubled), x), Lop(x + s, x, doubled), Rop(x + s, x, y)
    for inputs, result, givens in [([x, y], doubled, {}), ([s, y], y, {}), ([y, x], doubled + 1, {doubled: x})]:
        with pytest.raises(UnusedInputError):
            function(inputs, result, givens=givens)


OPERATORS = {
    f"__r{name}__": getattr(operator, f"__{name}__")
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
    + ("lshift", "rshift", "and", "or", "xor")
} | {"__rdivmod__": divmod, "__gt__": operator.lt, "__ge__": operator.le, "__lt__": operator.gt, "__le__": operator.ge}


@pytest.mark.parametrize("reflection", OPERATORS)
def test_an_operand_that_is_no_tensor_gets_to_apply_its_own_operator(reflection):
    other = type("Other", (), {reflection: lambda self, left: (reflection, left)})()
    assert OPERATORS[reflection](x, other) == (reflection, x)
    for useless in (object(), None, "text"):
        with pytest.raises(TypeError, match="Expected a symbolic variable"):
            OPERATORS[reflection](x, useless)


def test_an_operand_that_converts_to_an_array_is_a_constant():
    class Series:
        def __array__(self, dtype=None, copy=None):
            return Y

        def __rmul__(self, left):
            raise AssertionError

    np.testing.assert_array_equal(function([x], x * Series(), device="numpy")(X), X * Y)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_relu_of_a_numpy_array_is_an_array(dtype):
    values = np.array([[-np.inf, -1, 0], [2, np.inf, np.nan]], dtype)
    np.testing.assert_array_equal(T.nnet.relu(values), np.maximum(values, 0), strict=True)
    assert T.nnet.relu(values[1, 0]) == 2 and isinstance(T.nnet.relu(values, 0.1), T.TensorVariable)


@pytest.mark.parametrize("device", [None, "numpy"])
@pytest.mark.parametrize(("variable", "axis"), [(x, 1), (m, -3), (s, 0)])
def test_an_extent_that_does_not_exist_fails_only_at_a_call(variable, axis, device):
    extent = variable.shape[axis]
    for result in (extent, T.ones((extent, 2)) / extent):
        made = function([variable], result, device=device)
        with pytest.raises(IndexError, match=rf"(?s){axis}.*variable.shape\[axis\]"):
            made(VALUES[variable])
