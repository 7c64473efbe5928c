"""Stable forms hold however an expression is written, in values and in gradients."""

import numpy as np
import pytest
from numpy import inf, nan
from tables import G, V, table_test

import symcl
import symcl.tensor as T
from symcl import grad
from symcl.errors import ShapeError
from symcl.gradient import grad_scale
from symcl.tensor.nnet import binary_crossentropy, categorical_crossentropy, sigmoid, softmax

LOGITS = [[0, 800]]
LOG_2 = np.log(2)


def label():
    return V([0], "int32")


def by_rows(x):
    y = label()
    return -T.log(softmax(x))[T.arange(y.shape[0]), y]


test_values = table_test(
    {
        "log sigmoid": (lambda: T.log(sigmoid(V([-800]))), [-800]),
        "log complement": (lambda: T.log(1 - sigmoid(V([800]))), [-800]),
        "softplus": (lambda: T.log(1 + T.exp(V([800]))), [800]),
        "log1p": (lambda: T.log(1 + V([1e-20])), [1e-20]),
        "expm1": (lambda: T.exp(V([1e-20])) - 1, [1e-20]),
        "log softmax": (lambda: T.log(softmax(V(LOGITS))), [[-800, 0]]),
        "log sum exp": (lambda: T.log(T.exp(V([800, 800])).sum()), 800 + LOG_2),
        "categorical": (lambda: categorical_crossentropy(softmax(V(LOGITS)), label()), [800]),
        "binary": (lambda: binary_crossentropy(sigmoid(V([800])), V([0])), [800]),
        "constant": (lambda: T.log(softmax(T.constant([[0, 200]], dtype="float32"))), [[-200, 0]]),
        "x / x": (lambda: (lambda x: x / x)(V([0, inf, nan])), [nan, nan, nan]),
        "x - x": (lambda: (lambda x: x - x)(V([0, inf, nan])), [0, nan, nan]),
        "x * 0": (lambda: V([0, inf, nan]) * 0, [0, nan, nan]),
        "root of square": (lambda: T.sqrt(V([-3]) ** 2), [3]),
        "square of root": (lambda: T.sqrt(V([-3])) ** 2, [nan]),
    }
)

test_gradients = table_test(
    {
        "log sigmoid": (lambda: G(lambda x: T.log(sigmoid(x)), [-800]), [1]),
        "written-out sigmoid": (lambda: G(lambda x: T.log(1 / (1 + T.exp(-x))), [-800]), [1]),
        "sigmoid alone": (lambda: G(lambda x: 1 / (1 + T.exp(-x)), [-800, 0]), [0, 0.25]),
        "softplus": (lambda: G(lambda x: T.log(1 + T.exp(x)), [800]), [1]),
        "labels": (lambda: G(lambda x: categorical_crossentropy(softmax(x), label()), LOGITS), [[-1, 1]]),
        "one-hot": (lambda: G(lambda x: categorical_crossentropy(softmax(x), V([[1, 0]])), LOGITS), [[-1, 1]]),
        "fixed rows": (lambda: G(lambda x: -T.log(softmax(x))[T.arange(1), label()], LOGITS), [[-1, 1]]),
        "counted rows": (lambda: G(by_rows, LOGITS), [[-1, 1]]),
        "gather first": (lambda: G(lambda x: -T.log(softmax(x)[T.arange(1), label()]), LOGITS), [[-1, 1]]),
        "binary": (lambda: G(lambda x: binary_crossentropy(sigmoid(x), V([0])), [800]), [1]),
        "log sum exp": (lambda: G(lambda x: T.log(T.exp(x).sum()), [800, 800, -inf]), [0.5, 0.5, 0]),
        "log add exp at a tie": (lambda: G(lambda x: T.log(T.exp(x) + T.exp(V([800]))), [800]), [0.5]),
        "element left out": (lambda: G(lambda x: T.log(1 - T.exp(x))[:1], [-LOG_2, 0]), [-1, 0]),
        "second order": (lambda: G(lambda x: grad(T.log(sigmoid(x)).sum(), x), [-800, 0]), [0, -0.25]),
        "modifier in between": (lambda: G(lambda x: T.log(grad_scale(sigmoid(x), 4)), [0]), [2]),
    }
)


def written_out_softmax(x):
    return T.exp(x) / T.exp(x).sum(1, keepdims=True)


def normalised_along_the_wrong_axis(x):
    return T.exp(x) / T.exp(x).sum(1)


SQUARE = np.array([[0.0, 1], [2, 4]])

test_equivalent_expressions = table_test(
    {
        "exp + 1": (lambda: T.log(T.exp(V([800])) + 1.0), [800]),
        "log1p exp": (lambda: T.log1p(T.exp(V([800]))), [800]),
        "log1p complement": (lambda: T.log1p(-sigmoid(V([800]))), [-800]),
        "negated + 1": (lambda: T.log(-1 * sigmoid(V([800])) + 1), [-800]),
        "ones_like": (lambda: (lambda p: T.log(T.ones_like(p) - p))(sigmoid(V([800]))), [-800]),
        "ones that broadcast": (lambda: T.log(T.ones((2, 1)) + V([1e-20])), [[1e-20], [1e-20]]),
        "log(1 - x)": (lambda: T.log(1 - V([1e-20])), [-1e-20]),
        "-1 + exp": (lambda: -1 + T.exp(V([1e-20])), [1e-20]),
        "1 - exp": (lambda: 1 - T.exp(V([1e-20])), [-1e-20]),
        "exp over": (lambda: (lambda x: T.exp(x) / (1 + T.exp(x)))(V([800])), [1]),
        "inv": (lambda: T.log(T.inv(1 + T.exp(V([800])))), [-800]),
        "power": (lambda: T.log((1 + T.exp(V([800]))) ** -1), [-800]),
        "scaled sigmoid": (lambda: 3 / (1 + T.exp(V([0]))), [1.5]),
        "log2": (lambda: T.log2(sigmoid(V([-800]))), [-800 / LOG_2]),
        "views": (lambda: T.log(softmax(V(LOGITS)).T.flatten()[::-1]), [0, -800]),
        "view in the complement": (lambda: T.log(1 - sigmoid(V(LOGITS))[:, 1]), [-800]),
        "cast": (lambda: T.log(softmax(V(LOGITS, "float32")).astype("float64")), [[-800, 0]]),
        "integer cast is a wall": (lambda: T.log(sigmoid(V([0])).astype("int32").astype("float64")), [-inf]),
        "integer operand": (lambda: T.log(sigmoid(V([-128], "int8"))), [-128]),
        "integer sum wraps": (lambda: T.log(1 + V([127], "int8")), [nan]),
        "modifier": (lambda: T.log(grad_scale(sigmoid(V([-800])), 2)), [-800]),
        "written-out softmax": (lambda: T.log(written_out_softmax(V(LOGITS))), [[-800, 0]]),
        "not a softmax": (lambda: normalised_along_the_wrong_axis(V(SQUARE)), np.exp(SQUARE) / np.exp(SQUARE).sum(1)),
        "keepdims": (lambda: T.log(T.exp(V([[800, 800]])).sum(1, keepdims=True)), [[800 + LOG_2]]),
        "mean exp": (lambda: T.log(T.exp(V([800, 800])).mean()), 800),
        "added exps": (lambda: T.log(T.exp(V([800])) + T.exp(V([800])) + T.exp(V([-inf]))), [800 + LOG_2]),
        "extremes": (lambda: T.log(T.exp(V([[-inf, -inf], [inf, 0], [nan, 0]])).sum(1)), [-inf, inf, nan]),
        "guard": (lambda: T.log(1 - V([1]) + 1e-20), [np.log(1e-20)]),
        "computed guard": (lambda: T.log(1 - V([1]) + V([1e-20])), [np.log(1e-20)]),
        "two extremes": (
            lambda: T.log(T.exp(V([-inf, inf, nan, 0])) + T.exp(V([-inf, inf, 0, nan]))),
            [-inf, inf, nan, nan],
        ),
        "negative factors": (lambda: T.log((1 - T.exp(V([LOG_2]))) * (1 - T.exp(V([LOG_2])))), [0]),
        "negative constant": (lambda: T.log(-2 * sigmoid(V([0]))), [nan]),
        "ends of log erfc": (lambda: T.log(T.erfc(V([-inf, inf, nan]))), [LOG_2, -inf, nan]),
        "ends of log(1 - exp)": (lambda: T.log(1 - T.exp(V([-inf, 0, 1, nan]))), [0, -inf, nan, nan]),
        "another exponent": (lambda: T.exp(V([1])) * sigmoid(-V([0])), [np.e / 2]),
        "no terms": (lambda: T.log(T.exp(V(np.zeros((2, 0)))).sum(1)), [-inf, -inf]),
    }
)


@pytest.mark.parametrize("barrier", ["wrt", "known_grads", "consider_constant"])
def test_no_rule_reaches_across_a_variable_that_grad_is_told_about(barrier):
    x = V([0.0])
    p = sigmoid(x)
    cost = (T.log(p) + x).sum()
    if barrier == "wrt":
        assert [g.eval()[0] for g in grad(cost, [p, x])] == [2, 1.5]
    elif barrier == "known_grads":
        assert grad(cost, x, known_grads={p: V([8])}).eval() == [3]
    else:
        assert grad(cost, x, consider_constant=[p]).eval() == [1]


def test_a_gradient_reads_the_users_own_intermediates():
    x, w = T.dvector(), T.dvector()
    log_p = T.log(sigmoid(x))
    assert grad((log_p * w).sum(), w).eval({log_p: [5.0], w: [1.0]}) == [5]


def test_an_input_in_the_middle_of_a_pattern_is_respected():
    p = sigmoid(T.dvector())
    np.testing.assert_allclose(symcl.function([p], T.log(p))([0.5]), [-LOG_2])


@pytest.mark.parametrize("expression", [lambda x, one: T.log(one + x), lambda x, one: T.exp(x) - one])
def test_ones_of_the_wrong_shape_are_still_an_error(expression):
    with pytest.raises(ShapeError):
        expression(V([1, 2]), T.ones_like(V([1, 2, 3]))).eval()
