"""Convolutions, norms and the classification loss."""

import math
from collections.abc import Sequence
from typing import Any

import symcl.tensor as T
from symcl.tensor import nnet
from symcl.tensor.nnet import abstract_conv
from symcl.torch._layouts import Symbolic, reshaped, shape_of, shaped
from symcl.torch._table.rules import Call, along, per_axis, positions, rule, typed, wide, widened


class _Convolution:
    """The three passes of one convolution. One of a single axis runs as an image of one row."""

    def __init__(self, rank: int, stride: Any, padding: Any, dilation: Any, groups: int) -> None:
        self._added = added = (1,) * (rank == 1)
        self._name = "conv3d" if rank == 3 else "conv2d"
        self._settings: dict[str, Any] = {
            "subsample": added + per_axis(stride, rank),
            "border_mode": (0,) * len(added) + per_axis(padding, rank),
            "filter_dilation": added + per_axis(dilation, rank),
            "num_groups": groups,
            "filter_flip": False,
        }

    def _run(self, suffix: str, a: Symbolic, b: Symbolic, shape: Sequence[int]) -> Symbolic:
        def lifted(extents: Sequence[int]) -> tuple[int, ...]:
            return (*extents[:2], *self._added, *extents[2:])

        operands = [T.unbroadcast(reshaped(x, lifted(shape_of(x))), *range(len(lifted(shape)))) for x in (a, b)]
        function = getattr(abstract_conv, self._name + suffix)
        result = function(*operands, *([lifted(shape)] if suffix else []), **self._settings)
        return reshaped(shaped(result, lifted(shape)), shape)

    def output(self, image: Symbolic, filters: Symbolic, shape: Sequence[int]) -> Symbolic:
        """The forward pass, cut to `shape`: a transposed convolution's output padding can add a position."""
        full = self._full(shape_of(image), shape_of(filters))
        result = self._run("", image, filters, full)
        return result if full == tuple(shape) else result[tuple(map(slice, shape))]

    def image(self, output: Symbolic, filters: Symbolic, shape: Sequence[int]) -> Symbolic:
        """The gradient for the image."""
        return self._run("_grad_wrt_inputs", self._filled(output, shape, shape_of(filters)), filters, shape)

    def filters(self, image: Symbolic, output: Symbolic, shape: Sequence[int]) -> Symbolic:
        """The gradient for the filters."""
        return self._run("_grad_wrt_weights", image, self._filled(output, shape_of(image), shape), shape)

    def _full(self, image: Sequence[int], filters: Sequence[int]) -> tuple[int, ...]:
        steps = zip(*(self._settings[name] for name in ("subsample", "border_mode", "filter_dilation")))
        axes = zip(image[2:], filters[2:], list(steps)[len(self._added) :])
        return (image[0], filters[0], *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, (s, p, d) in axes))

    def _filled(self, output: Symbolic, image: Sequence[int], filters: Sequence[int]) -> Symbolic:
        full = self._full(image, filters)
        if full == shape_of(output):
            return output
        return shaped(T.pad(output, [(0, n - m) for n, m in zip(full, shape_of(output))]), full)


@rule("convolution")
def _convolution(call: Call, x: Symbolic, weight: Symbolic, bias: Symbolic | None, *settings: Any) -> Symbolic:
    stride, padding, dilation, transposed, _, groups = settings
    passes = _Convolution(x.ndim - 2, stride, padding, dilation, groups)
    if bias is None:
        return (passes.image if transposed else passes.output)(x, weight, call.shape)
    return (passes.image if transposed else passes.output)(wide(x), wide(weight), call.shape) + along(bias, 1, x.ndim)


def _total(x: Symbolic, axes: Sequence[int], keepdims: bool = False) -> Symbolic:
    """A sum with no extra precision, as in symcl's own gradients."""
    return T.sum(x, axis=list(axes), keepdims=keepdims, acc_dtype=widened(x.dtype)) if axes else x


def _all_but_channels(x: Symbolic) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


@rule("convolution_backward")
def _convolution_backward(call: Call, gradient: Symbolic, x: Symbolic, weight: Symbolic, *settings: Any) -> Any:
    _, stride, padding, dilation, transposed, _, groups, wanted = settings
    if not math.prod(shape_of(gradient)):
        return None, None, None
    passes = _Convolution(x.ndim - 2, stride, padding, dilation, groups)
    image, output = (gradient, x) if transposed else (x, gradient)
    return (
        (passes.output if transposed else passes.image)(gradient, weight, shape_of(x)) if wanted[0] else None,
        passes.filters(image, output, shape_of(weight)) if wanted[1] else None,
        _total(gradient, _all_but_channels(x)) if wanted[2] else None,
    )


@rule("_native_batch_norm_legit_functional")
def _batch_norm(call: Call, x: Symbolic, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Any:
    training, momentum, epsilon = settings
    axes = _all_but_channels(x)
    weight = T.ones_like(mean) if weight is None else weight
    bias = T.zeros_like(mean) if bias is None else bias
    if training:
        return nnet.bn.batch_normalization_train(x, weight, bias, axes, epsilon, momentum, mean, variance)
    output = nnet.bn.batch_normalization_test(x, weight, bias, mean, variance, axes, epsilon)
    return output, mean, _inverse_deviation(variance, epsilon), mean, variance


def _inverse_deviation(variance: Symbolic, epsilon: float) -> Symbolic:
    return T.inv(T.sqrt(wide(variance) + typed(epsilon, widened(variance.dtype))))


@rule("native_batch_norm_backward")
def _batch_norm_backward(call: Call, gradient: Symbolic, x: Symbolic, weight: Any, *rest: Any) -> Any:
    running_mean, running_variance, mean, inverse, training, epsilon, _ = rest
    if not training:
        mean, inverse = running_mean, _inverse_deviation(running_variance, epsilon)
    axes, count = _all_but_channels(x), math.prod(shape_of(x)) // shape_of(x)[1]

    def spread(vector: Symbolic) -> Symbolic:
        return along(vector, 1, x.ndim)

    gradient, centred = wide(gradient), wide(x) - spread(mean)
    for_bias, for_weight = _total(gradient, axes), _total(gradient * centred, axes) * inverse
    if training:
        share = typed(1 / max(count, 1), gradient.dtype)
        gradient = gradient - spread(for_bias * share) - centred * spread(for_weight * inverse * share)
    return gradient * spread(inverse if weight is None else inverse * weight), for_weight, for_bias


@rule("native_layer_norm")
def _layer_norm(call: Call, x: Symbolic, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> Any:
    axes = list(range(x.ndim - len(shape), x.ndim))
    mean = T.mean(wide(x), axes, keepdims=True, acc_dtype=widened(x.dtype))
    inverse = _inverse_deviation(T.var(wide(x), axes, keepdims=True), epsilon)
    return nnet.layer_norm(x, weight, bias, axes, typed(epsilon, widened(x.dtype))), mean, inverse


def _chosen(call: Call, x: Symbolic, target: Symbolic, weight: Any, ignored: int) -> tuple[Symbolic, Symbolic]:
    """Where each sample's class is, and the weights. An index would make each step wait for the bounds check."""
    axis = min(1, x.ndim - 1)
    classes = shape_of(x)[axis]
    labels = reshaped(typed(target, "int64"), [1 if a == axis else n for a, n in enumerate(shape_of(x))])
    counted = T.neq(labels, ignored)
    call.require(~counted | ((labels >= 0) & (labels < classes)), f"A class label is not between 0 and {classes - 1}.")
    weights = call.operand(1) if weight is None else along(call.operand(weight), axis, x.ndim)
    return T.eq(labels, positions(classes, axis, x.ndim)) & counted, weights


def _total_weight(chosen: Symbolic, weights: Symbolic) -> Symbolic:
    return T.sum(_total(T.switch(chosen, weights, 0), [min(1, chosen.ndim - 1)]))


@rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss(call: Call, x: Symbolic, target: Symbolic, weight: Any, reduction: int, ignored: int) -> Any:
    chosen, weights = _chosen(call, x, target, weight, ignored)
    losses = _total(T.switch(chosen, -wide(x) * weights, 0), [min(1, x.ndim - 1)])
    if reduction == 0 and x.ndim > 1:
        return losses, None
    total = _total_weight(chosen, weights)
    return T.sum(losses) / total if reduction == 1 else T.sum(losses), total


@rule("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(call: Call, gradient: Symbolic, x: Symbolic, target: Symbolic, weight: Any, *rest: Any) -> Any:
    reduction, ignored, total = rest
    chosen, weights = _chosen(call, x, target, weight, ignored)
    if total.dtype == "float16":  # which cannot count the pixels of a batch
        total = _total_weight(chosen, weights)
    if reduction == 0 and x.ndim > 1:
        gradient = T.shape_padaxis(gradient, 1)
    return T.switch(chosen, -weights * (gradient / total if reduction == 1 else gradient), 0)
