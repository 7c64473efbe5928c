"""Convolutions, norms and the classification loss."""

import math
from collections.abc import Sequence
from typing import Any

import symcl.tensor as T
from symcl.graph.constants import as_size
from symcl.graph.ops.contractions import Convolution
from symcl.tensor import nnet
from symcl.torch._layouts import Symbolic, reshaped, shape_of, shaped
from symcl.torch._table.rules import Call, along, per_axis, positions, rule, typed, wide, widened


class _Convolution:
    """The three passes of one convolution. One of a single axis runs as an image of one row."""

    def __init__(self, shapes: Sequence[Sequence[int]], stride: Any, padding: Any, dilation: Any, groups: int) -> None:
        self._image, self._filters, self._output = map(tuple, shapes)
        rank = len(self._image) - 2
        stride, padding, dilation = (per_axis(setting, rank) for setting in (stride, padding, dilation))
        borders, used = [(pad, pad) for pad in padding], list(self._image)
        for axis, (step, pad, spread) in enumerate(zip(stride, padding, dilation), 2):
            span = (self._output[axis] - 1) * step + (self._filters[axis] - 1) * spread + 1
            # A transposed convolution's output padding can make room for windows that are not there.
            if self._image[axis] + 2 * pad - span >= step:
                used[axis] = min(self._image[axis], max(span - pad, 0))
                borders[axis - 2] = min(pad, span), max(span - pad - used[axis], 0)
        self._used, self._added = tuple(used), (1,) * (rank == 1)
        self._settings = self._added + stride, self._added + dilation, groups
        self._padding = [0, 0] * len(self._added) + [side for border in borders for side in border]

    def _run(self, role: str, a: Symbolic, b: Symbolic, shape: Sequence[int]) -> Symbolic:
        """This takes the primitive itself, because `nnet` would convert integers to floats."""

        def lifted(extents: Sequence[int]) -> tuple[int, ...]:
            return (*extents[:2], *self._added, *extents[2:])

        operands = [T.unbroadcast(reshaped(x, lifted(shape_of(x))), *range(len(lifted(shape)))) for x in (a, b)]
        sizes = [*self._padding, *(() if role == "output" else lifted(shape)[2:])]
        result = Convolution(role, *self._settings)(*operands, *map(as_size, sizes))
        return reshaped(shaped(result, lifted(shape)), shape)

    def _cropped(self, image: Symbolic) -> Symbolic:
        return image if self._used == self._image else shaped(image[tuple(map(slice, self._used))], self._used)

    def output(self, image: Symbolic, filters: Symbolic) -> Symbolic:
        """The forward pass."""
        return self._run("output", self._cropped(image), filters, self._output)

    def image(self, output: Symbolic, filters: Symbolic) -> Symbolic:
        """The gradient for the image."""
        result = self._run("image", filters, output, self._used)
        if self._used == self._image:
            return result
        return T.pad(result, [(0, n - m) for n, m in zip(self._image, self._used)])

    def filters(self, image: Symbolic, output: Symbolic) -> Symbolic:
        """The gradient for the filters."""
        return self._run("filters", self._cropped(image), output, self._filters)


@rule("convolution")
def _convolution(call: Call, x: Symbolic, weight: Symbolic, bias: Symbolic | None, *settings: Any) -> Symbolic:
    stride, padding, dilation, transposed, _, groups = settings
    shapes = shape_of(x), shape_of(weight), call.shape
    passes = _Convolution(shapes[:: -1 if transposed else 1], stride, padding, dilation, groups)
    if bias is None:
        return (passes.image if transposed else passes.output)(x, weight)
    return (passes.image if transposed else passes.output)(wide(x), wide(weight)) + along(bias, 1, x.ndim)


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
    image, output = (gradient, x) if transposed else (x, gradient)
    passes = _Convolution([shape_of(y) for y in (image, weight, output)], stride, padding, dilation, groups)
    return (
        (passes.output if transposed else passes.image)(gradient, weight) if wanted[0] else None,
        passes.filters(image, output) if wanted[1] else None,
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
