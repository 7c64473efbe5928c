"""First and second derivatives of loops, against PyTorch and finite differences."""

import loop_models as models
import numpy as np
import pytest
from tables import V

import symcl
import symcl.tensor as T
from symcl.errors import DisconnectedInputError, NullTypeGradError
from symcl.gradient import hessian, undefined_grad, verify_grad
from symcl.tensor.loops import scan
from symcl.tensor.shared_randomstreams import RandomStreams


def check_against_torch(model, order, **keywords):
    inputs, cost = models.symbolic_cost(model)
    outputs = [cost, *symcl.grad(cost, inputs)]
    if order == 2:
        outputs += symcl.grad(sum((g * g).sum() for g in outputs[1:]), inputs, disconnected_inputs="ignore")
    values = models.sample_values(model)
    results = symcl.function(inputs, outputs, **keywords)(*values)
    for got, expected in zip(results, models.torch_derivatives(model, values), strict=False):
        np.testing.assert_allclose(got, expected, rtol=1e-8, atol=1e-10, strict=True)


@pytest.mark.parametrize("model", models.MODELS)
def test_reference_derivatives(model):
    check_against_torch(model, 2, device="numpy")


@pytest.mark.parametrize("model", [models.joint_lstm, models.early_stop])
def test_gradients_on_the_device(model):
    check_against_torch(model, 1)


@pytest.mark.full
@pytest.mark.parametrize("model", models.MODELS)
def test_second_derivatives_on_the_device(model):
    check_against_torch(model, 2)


def test_taps_against_finite_differences():
    def tapped(x, first, w):
        def step(before, after, oldest, newest):
            return T.tanh(before * oldest + after * newest * w)

        return scan(step, {"input": x, "taps": [-1, 1]}, {"initial": first, "taps": [-3, -1]}, go_backwards=True)[0]

    random = np.random.default_rng(0)
    verify_grad(tapped, [random.normal(size=shape) for shape in [(7, 2), (3, 2), (2,)]], rng=np.random.RandomState(0))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_forward_mode_and_hessian_keep_the_dtype(dtype):
    x, direction = V([1, 2, 3], dtype), V([1, 0, 2], dtype)
    products = scan(lambda a, p: a * p, x, V(1, dtype))[0]
    along, curvature = symcl.function([], [symcl.Rop(products, x, direction), hessian(products[-1], x)])()
    assert along.tolist() == [1, 2, 10] and curvature.tolist() == [[0, 3, 2], [3, 0, 1], [2, 1, 0]]
    assert along.dtype == curvature.dtype == dtype


def test_gradient_sees_the_draws_of_the_forward_loop():
    streams, x = RandomStreams(3), T.dmatrix()
    rows, updates = scan(lambda a: a * streams.uniform(a.shape, dtype="float64"), x)
    f = symcl.function([x], [rows, symcl.grad(rows.sum(), x)], updates=updates)
    draws, gradient = f(np.ones((3, 2)))
    assert len(set(draws.flat)) == 6 and (draws == gradient).all()


def test_gradient_through_a_shared_update():
    total, x = V(2), V([3, 4])
    final = scan(lambda a: {total: total * a}, x)[1][total]
    assert [g.tolist() for g in symcl.function([], symcl.grad(final, [total, x]))()] == [12, [8, 6]]


def test_connections_and_undefined_gradients():
    x, y = T.dvector(), T.dvector()
    (of_x, of_y, sign), _ = scan(lambda a, b, p, q: [p * a, q * undefined_grad(b), a > 0], [x, y], [V(1), V(1), None])
    with pytest.raises(DisconnectedInputError):
        symcl.grad(of_x.sum(), y)
    with pytest.raises(NullTypeGradError):
        symcl.grad(of_y.sum(), y)
    gradients = [symcl.grad((of_x + of_y).sum(), x), symcl.grad(sign.sum() * 1.0, x)]
    got = symcl.function([x, y], gradients, device="numpy", on_unused_input="ignore")([2, 3], [1, 1])
    assert [g.tolist() for g in got] == [[4, 2], [0, 0]]
