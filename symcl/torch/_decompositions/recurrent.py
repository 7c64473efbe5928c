"""Decompositions of PyTorch's fused LSTM and GRU operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from symcl.torch._decompositions.registry import decomposition, with_bias

aten = torch.ops.aten

# The fused recurrent cells that PyTorch uses on every device but the CPU. The workspace is ours to define.


@decomposition("_thnn_fused_lstm_cell")
def _lstm_cell(
    inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    gates = with_bias(inputs, input_bias) + with_bias(hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


@decomposition("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    grad_hidden: Tensor | None, grad_cell: Tensor | None, old: Tensor, new: Tensor, gates: Tensor, biased: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    grad_hidden, grad_cell = (torch.zeros_like(new) if x is None else x for x in (grad_hidden, grad_cell))
    admit, forget, candidate, emit = (x.tanh() if n == 2 else x.sigmoid() for n, x in enumerate(gates.chunk(4, 1)))
    grad_cell = grad_cell + aten.tanh_backward(grad_hidden * emit, new.tanh())
    parts = [
        aten.sigmoid_backward(grad_cell * candidate, admit),
        aten.sigmoid_backward(grad_cell * old, forget),
        aten.tanh_backward(grad_cell * admit, candidate),
        aten.sigmoid_backward(grad_hidden * new.tanh(), emit),
    ]
    grad_gates = torch.cat(parts, 1)
    return grad_gates, grad_cell * forget, grad_gates.sum(0) if biased else None


def _lstm_steps(
    x: Tensor, weights: Sequence[Tensor], hidden: Tensor, cell: Tensor, reverse: bool, biased: bool
) -> list[tuple[Tensor, ...]]:
    """For each step in the order taken: the two states before it, the two after it, and its gates."""
    rows = functional.linear(x, weights[0], weights[2] + weights[3] if biased else None).unbind()
    hidden, cell, steps = hidden.reshape(x.shape[1], -1), cell.reshape(x.shape[1], -1), []
    for row in reversed(rows) if reverse else rows:
        steps.append((hidden, cell, *_lstm_cell(row, hidden @ weights[1].T, cell)))
        hidden, cell = steps[-1][2:4]
    return steps


@decomposition("mkldnn_rnn_layer")
def _lstm_layer(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The CPU's LSTM, which compiled CPU models contain."""
    weights, (hidden, cell, reverse), biased = rest[:4], rest[4:7], rest[11]
    steps = _lstm_steps(x, weights, hidden, cell, reverse, biased)
    output = torch.stack([step[2] for step in steps[:: -1 if reverse else 1]])
    return (
        output,
        steps[-1][2].reshape(hidden.shape),
        steps[-1][3].reshape(cell.shape),
        x.new_empty(0, dtype=torch.uint8),
    )


@decomposition("mkldnn_rnn_layer_backward")
def _lstm_layer_backward(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    weights, (hidden, cell), (grad_output, *grad_last), reverse, biased = (
        rest[:4],
        rest[4:6],
        rest[9:12],
        rest[12],
        rest[16],
    )
    steps, found = _lstm_steps(x, weights, hidden, cell, reverse, biased), []
    grad_hidden, grad_cell = (
        torch.zeros_like(steps[0][0]) if g is None else g.reshape(x.shape[1], -1) for g in grad_last
    )
    for number, (_, old, _, new, gates) in reversed(list(enumerate(steps))):
        grad_hidden = grad_hidden if grad_output is None else grad_hidden + grad_output[~number if reverse else number]
        grad_gates, grad_cell, _ = _lstm_cell_backward(grad_hidden, grad_cell, old, new, gates, False)
        grad_hidden = grad_gates @ weights[1]
        found.append(grad_gates)
    grad_gates = torch.cat(found if reverse else found[::-1])
    states = torch.cat([step[0] for step in steps[:: -1 if reverse else 1]])
    grad_biases = [grad_gates.sum(0) if biased else torch.zeros_like(bias) for bias in weights[2:]]
    grad_weights = grad_gates.T @ x.flatten(0, 1), grad_gates.T @ states, *grad_biases
    grad_x = (grad_gates @ weights[0]).reshape(x.shape)
    return grad_x, *grad_weights, grad_hidden.reshape(hidden.shape), grad_cell.reshape(cell.shape)


@decomposition("_thnn_fused_gru_cell")
def _gru_cell(
    inputs: Tensor, hidden: Tensor, state: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    given, kept = with_bias(inputs, input_bias).chunk(3, 1), with_bias(hidden, hidden_bias).chunk(3, 1)
    reset, update = (given[0] + kept[0]).sigmoid(), (given[1] + kept[1]).sigmoid()
    candidate = (given[2] + reset * kept[2]).tanh()
    return candidate + update * (state - candidate), torch.cat([reset, update, candidate, state, kept[2]], 1)


@decomposition("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(grad_output: Tensor, workspace: Tensor, biased: bool) -> tuple[Tensor | None, ...]:
    reset, update, candidate, state, kept = workspace.chunk(5, 1)
    grad_candidate = aten.tanh_backward(grad_output * (1 - update), candidate)
    shared = [
        aten.sigmoid_backward(grad_candidate * kept, reset),
        aten.sigmoid_backward(grad_output * (state - candidate), update),
    ]
    inputs, hidden = torch.cat([*shared, grad_candidate], 1), torch.cat([*shared, grad_candidate * reset], 1)
    return inputs, hidden, grad_output * update, *((inputs.sum(0), hidden.sum(0)) if biased else (None, None))
