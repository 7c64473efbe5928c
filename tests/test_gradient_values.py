"""Gradients at ties, kinks, zeros and poles, where conventions matter and finite differences cannot judge."""

import numpy as np
from numpy import inf, nan
from tables import G, V, table_test

import symcl.tensor as T
from symcl import grad
from symcl.gradient import consider_constant, grad_clip, grad_scale, zero_grad
from symcl.ifelse import ifelse
from symcl.tensor import nnet

test_conventions = table_test(
    {
        "max ties": (lambda: G(lambda x: x.max(), [3, 3, 1]), [1, 1, 0]),
        "min ties": (lambda: G(lambda x: x.min(), [1, 1, 3]), [1, 1, 0]),
        "maximum first": (lambda: G(lambda x: T.maximum(x, 0), [0]), [1]),
        "maximum second": (lambda: G(lambda x: T.maximum(0, x), [0]), [0]),
        "minimum first": (lambda: G(lambda x: T.minimum(x, 0), [0]), [1]),
        "minimum second": (lambda: G(lambda x: T.minimum(0, x), [0]), [0]),
        "maximum both": (lambda: G(lambda x: T.maximum(x, x), [0]), [1]),
        "abs": (lambda: G(abs, [0]), [0]),
        "relu": (lambda: G(nnet.relu, [0]), [0.5]),
        "leaky relu": (lambda: G(lambda x: nnet.relu(x, 0.2), [0]), [0.6]),
        "elu": (lambda: G(nnet.elu, [0]), [1]),
        "switch at the edge": (lambda: G(lambda x: T.switch(x > 0, x, 0), [0]), [0]),
        "clip": (lambda: G(lambda x: T.clip(x, 0, 1), [-1, 0, 1, 2]), [0, 1, 1, 0]),
        "relu of infinities": (lambda: nnet.relu(V([inf, -inf])), [inf, 0]),
        "maximum keeps NaN": (lambda: T.maximum(V([nan, 1]), V([1, nan])), [nan, nan]),
        "max keeps NaN": (lambda: V([1, nan, 2]).max(), nan),
        "argmax finds NaN": (lambda: V([1, nan, 2]).argmax(), 1),
        "prod with a zero": (lambda: G(T.prod, [0, 2, 3]), [6, 0, 0]),
        "prod with two zeros": (lambda: G(T.prod, [0, 0, 3]), [0, 0, 0]),
        "square": (lambda: G(lambda x: x**2, [0, -1]), [0, -2]),
        "sqrt at zero": (lambda: G(T.sqrt, [0]), [inf]),
        "norm at zero": (lambda: G(lambda x: x.norm(2), [0, 0]), [nan, nan]),
        "std of equals": (lambda: G(T.std, [1, 1]), [nan, nan]),
        "floor": (lambda: G(T.floor, [1.5]), [0]),
        "round": (lambda: G(T.round, [1.5]), [0]),
        "sgn": (lambda: G(T.sgn, [1.5]), [0]),
        "comparison": (lambda: G(lambda x: x > 0, [1.5]), [0]),
        "integer cast": (lambda: G(lambda x: x.astype("int32"), [1.5]), [0]),
        "argmax": (lambda: G(T.argmax, [1, 2]), [0, 0]),
        "step behind a pole": (lambda: G(lambda x: T.floor(T.sqrt(x)), [0]), [0]),
        "integer wrt": (lambda: G(lambda i: i * V([2.5]), [3], "int32"), [2.5]),
        "repeated index": (lambda: G(lambda x: x[[0, 0, 2]], [1, 2, 3]), [2, 0, 1]),
        "zero_grad": (lambda: G(zero_grad, [1]), [0]),
        "consider_constant": (lambda: G(lambda x: x * consider_constant(x), [3]), [3]),
        "grad_clip": (lambda: G(lambda x: grad_clip(x, -1, 1) ** 2, [3, 0.25]), [1, 0.5]),
        "grad_scale": (lambda: G(lambda x: grad_scale(x, -2), [3]), [-2]),
    }
)


def used_in_two_switches(x):
    root = T.sqrt(x)
    return T.switch(x > 0, root, 0) + T.switch(x > 1, root * root, 0)


def used_in_both_inner_branches(x):
    root = T.sqrt(x)
    return T.switch(x > 0, T.switch(root > 2, root, 3 * root), 0)


def second_derivative(x):
    return grad(T.switch(x > 0, x * T.log(x), 0).sum(), x)


def weight_beside_missing_data(w):
    data = V([nan, 2, 3])
    return T.switch(T.isnan(data), 0, (data * w) ** 2)


def under_ifelse(x):
    return ifelse(V(1, "int8"), T.switch(x > 0, T.log(x), 0), x[V([7, 7], "int32")])


def condition_in_a_lazy_branch(x):
    root = T.sqrt(x)
    return ifelse(V(0, "int8"), T.switch(x[V([7, 7], "int32")] > 0, root, 0), T.switch(x > 0, root, 0))


KEEP = np.array([[False, True], [False, False]])

test_what_is_not_chosen_gives_zero = table_test(
    {
        "log": (lambda: G(lambda x: T.switch(x > 0, T.log(x), 0), [0, -1, 2]), [0, 0, 0.5]),
        "sqrt": (lambda: G(lambda x: T.switch(x > 0, T.sqrt(x), 0), [0, -1, 4]), [0, 0, 0.25]),
        "sinc": (lambda: G(lambda x: T.switch(T.eq(x, 0), 1, T.sin(x) / x), [0, np.pi]), [0, -1 / np.pi]),
        "overflow": (lambda: G(lambda x: T.switch(x < 0, T.exp(x), x), [800]), [1]),
        "float condition": (lambda: G(lambda x: T.switch(x, 1 / x, 0), [0, 2]), [0, -0.25]),
        "nested": (lambda: G(lambda x: T.switch(x > 0, T.switch(x < 1, T.log(x - x * x), x), 0), [0, 1]), [0, 1]),
        "two switches": (lambda: G(used_in_two_switches, [0, 0.25, 4]), [0, 1, 1.25]),
        "both inner branches": (lambda: G(used_in_both_inner_branches, [0, 1, 16]), [0, 1.5, 0.125]),
        "second order": (lambda: G(second_derivative, [0, -1, 2]), [0, 0, 0.5]),
        "missing data": (lambda: G(weight_beside_missing_data, 1), 26),
        "transpose": (lambda: G(lambda x: T.switch(KEEP, T.log(x).T, 0), [[0, 0], [2, 0]]), [[0, 0], [0.5, 0]]),
        "reshape": (lambda: G(lambda x: T.switch(KEEP, T.log(x).reshape((2, 2)), 0), [0, 2, 0, 0]), [0, 0.5, 0, 0]),
        "broadcast": (lambda: G(lambda x: T.switch(KEEP, T.log(x), 0), [0, 2]), [0, 0.5]),
        "row sums": (lambda: G(lambda x: T.switch(KEEP[0], T.log(x).sum(1), 0), [[0], [2]]), [[0], [0.5]]),
        "join": (lambda: G(lambda x: T.switch(KEEP[0], T.concatenate([T.log(x), x]), 0), [0]), [1]),
        "scalar condition": (lambda: G(lambda x: T.switch(V(0), T.log(x).sum(), x.sum()), [0, 1]), [1, 1]),
        "element left out": (lambda: G(lambda a: T.sqrt(a * V([4, 0]))[0], 1), 1),
        "gather": (lambda: G(lambda x: T.log(x)[V([1, 1], "int32")], [0, 2]), [0, 1]),
        "overwritten": (lambda: G(lambda x: T.set_subtensor(T.log(x)[0], 5), [0, 2]), [0, 0.5]),
        "under ifelse": (lambda: G(under_ifelse, [0, 2]), [0, 0.5]),
        "condition in a lazy branch": (lambda: G(condition_in_a_lazy_branch, [0, 4]), [0, 0.25]),
        "the chosen pole stays": (lambda: G(lambda x: T.switch(x < 1, T.sqrt(x), 0), [0, -1]), [inf, nan]),
    }
)
