"""Recurrent models written once, for symcl's scan and for a plain Python loop over PyTorch tensors."""

from types import SimpleNamespace

import numpy as np
import torch

import symcl.tensor as T
from symcl.tensor.loops import scan, until


def symbolic_loop(step, sequences, initial, stop=None, **keywords):
    def traced(*arguments):
        results = step(*arguments)
        return (results, until(stop(*results))) if stop else results

    return scan(traced, sequences, initial, return_list=True, **keywords)[0]


def python_loop(step, sequences, initial, stop=None, n_steps=None, go_backwards=False):
    sequences = [x.flip(0) if go_backwards else x for x in sequences]
    states, rows = [x for x in initial if x is not None], []
    for i in range(min(map(len, sequences)) if n_steps is None else n_steps):
        rows.append(step(*(x[i] for x in sequences), *states))
        states = [x for x, first in zip(rows[-1], initial, strict=True) if first is not None]
        if stop and stop(*rows[-1]):
            break
    return [torch.stack(column) for column in zip(*rows, strict=True)]


SYMCL = SimpleNamespace(
    loop=symbolic_loop,
    tanh=T.tanh,
    sigmoid=T.nnet.sigmoid,
    join=T.concatenate,
    log_softmax=lambda x: T.log(T.nnet.softmax(x)),
    convolve=lambda x, w: T.nnet.conv2d(x, w, border_mode="half", filter_flip=False),
    tokens=lambda x: (x > 0).astype("int64"),
)
TORCH = SimpleNamespace(
    loop=python_loop,
    tanh=torch.tanh,
    sigmoid=torch.sigmoid,
    join=torch.cat,
    log_softmax=lambda x: x.log_softmax(-1),
    convolve=lambda x, w: torch.nn.functional.conv2d(x, w, padding=1),
    tokens=lambda x: (x > 0).long(),
)


def lstm_cell(m, x, h, c, w, u, b):
    z, n = x @ w + h @ u + b, h.shape[1]
    i, f, o, g = (z[:, k * n : (k + 1) * n] for k in range(4))
    c = m.sigmoid(f) * c + m.sigmoid(i) * m.tanh(g)
    return [m.sigmoid(o) * m.tanh(c), c]


def stacked_lstm(m, x, h0, w1, u1, b1, w2, u2, b2):
    first = m.loop(lambda a, h, c: lstm_cell(m, a, h, c, w1, u1, b1), [x], [h0, h0])[0]
    return m.loop(lambda a, h, c: lstm_cell(m, a, h, c, w2, u2, b2), [first], [h0, h0])[:1]


def joint_lstm(m, x, h0, w1, u1, b1, w2, u2, b2):
    def step(a, h1, c1, h2, c2):
        first = lstm_cell(m, a, h1, c1, w1, u1, b1)
        return first + lstm_cell(m, first[0], h2, c2, w2, u2, b2)

    return m.loop(step, [x], [h0] * 4)[2:3]


def separate_gates(m, x, h0, ui, uf, ug):
    return m.loop(lambda a, h: [m.sigmoid(h @ uf + a) * h + m.sigmoid(h @ ui) * m.tanh(h @ ug - a)], [x], [h0])


def sliced_gru(m, x, h0, w, u):
    def step(a, h):
        gates = m.sigmoid(a @ w[:, :6] + h @ u[:, :6])
        return [gates[:, :3] * h + (1 - gates[:, :3]) * m.tanh(a @ w[:, 6:] + (gates[:, 3:] * h) @ u[:, 6:])]

    return m.loop(step, [x], [h0], go_backwards=True)


def language_model(m, x, h0, embedding, w, v):
    def step(token, h):
        h = m.tanh(m.join([embedding[token], h], 1) @ w)
        return [h, m.log_softmax(h @ v)]

    return m.loop(step, [m.tokens(x)], [h0, None])[1:]


def masked_weights(m, x, h0, u, mask, scale):
    h = m.loop(lambda a, h: [m.tanh(h @ (u * m.sigmoid(mask)) + a * scale + u[0])], [x], [h0], n_steps=3)[0]
    return [h[-1]]


def early_stop(m, x, h0, u):
    def step(a, h, count):
        return [m.tanh(h @ u + a), count + 1, (h * a).sum()]

    return m.loop(step, [x], [h0, u.sum() * 0, None], stop=lambda h, count, _: count > 2.5)


def nested(m, x, h0, u):
    def step(a, h):
        return [m.loop(lambda row, s: [m.tanh(s @ u + row)], [a], [h])[0][-1]]

    return m.loop(step, [x], [h0])


def convolutional(m, x, h0, w, u):
    return m.loop(lambda a, h: [m.tanh(m.convolve(a, w) + m.convolve(h, u))], [x], [h0])


def totals(m, x, y, first):
    last = m.loop(lambda a, b, s, t: [s + a.T @ b, t - (a * a).sum()], [x, y], [first, first.sum()])
    return [rows[-1] for rows in last]


def mapped(m, x, w):
    return m.loop(lambda a: [m.log_softmax(a.reshape((-1, 2)) @ w)[1:], a.T @ a, a[1], w], [x], [None] * 4)


_LSTM = [(5, 2, 4), (2, 3), (4, 12), (3, 12), (12,), (3, 12), (3, 12), (12,)]
MODELS = {
    stacked_lstm: _LSTM,
    joint_lstm: _LSTM,
    separate_gates: [(5, 2, 3), (2, 3), (3, 3), (3, 3), (3, 3)],
    sliced_gru: [(5, 2, 4), (2, 3), (4, 9), (3, 9)],
    language_model: [(5, 2), (2, 3), (2, 4), (7, 3), (3, 6)],
    masked_weights: [(5, 2, 3), (2, 3), (3, 3), (3, 3), ()],
    early_stop: [(5, 2, 3), (2, 3), (3, 3)],
    nested: [(4, 2, 3), (3,), (3, 3)],
    convolutional: [(3, 2, 1, 4, 4), (2, 2, 4, 4), (2, 1, 3, 3), (2, 2, 3, 3)],
    totals: [(5, 2, 3), (4, 2, 4), (3, 4)],
    mapped: [(5, 2, 3), (2, 4)],
}


def cost_of(m, model, arguments):
    return sum(m.tanh(y).sum() for y in model(m, *arguments))


def symbolic_cost(model):
    inputs = [T.TensorType("float64", [False] * len(shape))() for shape in MODELS[model]]
    return inputs, cost_of(SYMCL, model, inputs)


def sample_values(model):
    random = np.random.default_rng(0)
    return [np.asarray(random.normal(size=shape) / 2) for shape in MODELS[model]]


def torch_derivatives(model, values):
    """The cost, its gradients, and the gradients of their squared norm."""
    inputs = [torch.tensor(value, requires_grad=True) for value in values]
    cost = cost_of(TORCH, model, inputs)
    first = torch.autograd.grad(cost, inputs, create_graph=True, materialize_grads=True)
    second = torch.autograd.grad(sum((g * g).sum() for g in first), inputs, materialize_grads=True)
    return [y.detach().numpy() for y in (cost, *first, *second)]
