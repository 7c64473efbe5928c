"""Lowerings of convolutions, normalisations and the negative log-likelihood loss, with their gradients."""

import math
from collections.abc import Sequence
from typing import TypeAlias, cast

import symcl.tensor as T
from symcl.graph.constants import as_size
from symcl.graph.dtypes import is_narrow_float, widened_dtype
from symcl.graph.ops.contractions import Convolution
from symcl.tensor import TensorVariable, nnet
from symcl.torch._lowerings.registry import LoweringContext, along, lowering, per_axis, positions, typed, wide
from symcl.torch._lowerings.symbols import between, is_symbolic, operand_of, operands_of, same
from symcl.torch._lowerings.views import reshaped, shape_of, shaped

_Results: TypeAlias = Sequence[TensorVariable | None]


class _ConvolutionPasses:
    """The three passes of one convolution. One of a single axis runs as an image of one row."""

    def __init__(
        self,
        shapes: Sequence[Sequence[int]],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
    ) -> None:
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

    def _run(self, role: str, a: TensorVariable, b: TensorVariable, shape: Sequence[int]) -> TensorVariable:
        """This takes the primitive itself, because `nnet` would convert integers to floats."""

        def lifted(extents: Sequence[int]) -> tuple[int, ...]:
            return (*extents[:2], *self._added, *extents[2:])

        operands = [T.unbroadcast(reshaped(x, lifted(shape_of(x))), *range(len(lifted(shape)))) for x in (a, b)]
        sizes = [*self._padding, *(() if role == "output" else lifted(shape)[2:])]
        result = Convolution(role, *self._settings)(*operands, *map(as_size, operands_of(sizes)))
        return reshaped(shaped(result, lifted(shape)), shape)

    def _cropped(self, image: TensorVariable) -> TensorVariable:
        if same(self._used, self._image):
            return image
        return shaped(image[tuple(between(None, n) for n in self._used)], self._used)

    def output(self, image: TensorVariable, filters: TensorVariable) -> TensorVariable:
        """The forward pass."""
        return self._run("output", self._cropped(image), filters, self._output)

    def image(self, output: TensorVariable, filters: TensorVariable) -> TensorVariable:
        """The gradient for the image."""
        result = self._run("image", filters, output, self._used)
        if same(self._used, self._image):
            return result
        return T.pad(result, [(0, operand_of(n - m)) for n, m in zip(self._image, self._used)])

    def filters(self, image: TensorVariable, output: TensorVariable) -> TensorVariable:
        """The gradient for the filters."""
        return self._run("filters", self._cropped(image), output, self._filters)


@lowering("convolution")
def _convolution(
    ctx: LoweringContext,
    x: TensorVariable,
    weight: TensorVariable,
    bias: TensorVariable | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> TensorVariable:
    shapes = shape_of(x), shape_of(weight), ctx.shape
    passes = _ConvolutionPasses(shapes[:: -1 if transposed else 1], stride, padding, dilation, groups)
    if bias is None:
        return (passes.image if transposed else passes.output)(x, weight)
    return (passes.image if transposed else passes.output)(wide(x), wide(weight)) + along(bias, 1, x.ndim)


def _sum(x: TensorVariable, axes: Sequence[int], keepdims: bool = False) -> TensorVariable:
    """A sum with no extra precision, as in symcl's own gradients."""
    return T.sum(x, axis=list(axes), keepdims=keepdims, acc_dtype=widened_dtype(x.dtype)) if axes else x


def _all_but_channels(x: TensorVariable) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


@lowering("convolution_backward", sizes="bias_sizes")
def _convolution_backward(
    ctx: LoweringContext,
    grad_output: TensorVariable,
    x: TensorVariable,
    weight: TensorVariable,
    bias_shape: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> _Results:
    if not math.prod(shape_of(grad_output)):
        return None, None, None
    image, output = (grad_output, x) if transposed else (x, grad_output)
    passes = _ConvolutionPasses([shape_of(y) for y in (image, weight, output)], stride, padding, dilation, groups)
    return (
        (passes.output if transposed else passes.image)(grad_output, weight) if wanted[0] else None,
        passes.filters(image, output) if wanted[1] else None,
        _sum(grad_output, _all_but_channels(x)) if wanted[2] else None,
    )


@lowering("_native_batch_norm_legit_functional")
def _batch_norm(
    ctx: LoweringContext,
    x: TensorVariable,
    weight: TensorVariable | None,
    bias: TensorVariable | None,
    mean: TensorVariable,
    variance: TensorVariable,
    training: bool,
    momentum: float,
    epsilon: float,
) -> _Results:
    axes = _all_but_channels(x)
    momentum, epsilon = (_setting(number, x) for number in (momentum, epsilon))
    weight = T.ones_like(mean) if weight is None else weight
    bias = T.zeros_like(mean) if bias is None else bias
    if training:
        return nnet.bn.batch_normalization_train(x, weight, bias, axes, epsilon, momentum, mean, variance)
    output = nnet.bn.batch_normalization_test(x, weight, bias, mean, variance, axes, epsilon)
    return output, mean, _inverse_deviation(variance, epsilon), mean, variance


def _setting(number: float, x: TensorVariable) -> float:
    """A number for symcl's own layers. Averaging over all batches so far gives a new momentum at each step."""
    return cast(float, typed(number, widened_dtype(x.dtype))) if is_symbolic(number) else number


def _inverse_deviation(variance: TensorVariable, epsilon: float) -> TensorVariable:
    return T.inv(T.sqrt(wide(variance) + typed(epsilon, widened_dtype(variance.dtype))))


@lowering("native_batch_norm_backward")
def _batch_norm_backward(
    ctx: LoweringContext,
    grad_output: TensorVariable,
    x: TensorVariable,
    weight: TensorVariable | None,
    running_mean: TensorVariable,
    running_variance: TensorVariable,
    mean: TensorVariable,
    inverse: TensorVariable,
    training: bool,
    epsilon: float,
    wanted: Sequence[bool],
) -> _Results:
    if not training:
        mean, inverse = running_mean, _inverse_deviation(running_variance, epsilon)
    axes, count = _all_but_channels(x), math.prod(shape_of(x)) // shape_of(x)[1]

    def spread(vector: TensorVariable) -> TensorVariable:
        return along(vector, 1, x.ndim)

    grad_output, centred = wide(grad_output), wide(x) - spread(mean)
    grad_bias, grad_weight = _sum(grad_output, axes), _sum(grad_output * centred, axes) * inverse
    if training:
        share = typed(1 / max(count, 1), grad_output.dtype)
        grad_output = grad_output - spread(grad_bias * share) - centred * spread(grad_weight * inverse * share)
    return grad_output * spread(inverse if weight is None else inverse * weight), grad_weight, grad_bias


@lowering("native_layer_norm", sizes="normalized_shape")
def _layer_norm(
    ctx: LoweringContext,
    x: TensorVariable,
    shape: Sequence[int],
    weight: TensorVariable | None,
    bias: TensorVariable | None,
    epsilon: float,
) -> _Results:
    axes = list(range(x.ndim - len(shape), x.ndim))
    mean = T.mean(wide(x), axes, keepdims=True, acc_dtype=widened_dtype(x.dtype))
    inverse = _inverse_deviation(T.var(wide(x), axes, keepdims=True), epsilon)
    return nnet.layer_norm(x, weight, bias, axes, typed(epsilon, widened_dtype(x.dtype))), mean, inverse


def _chosen(
    ctx: LoweringContext, x: TensorVariable, target: TensorVariable, weight: TensorVariable | None, ignored: int
) -> tuple[TensorVariable, TensorVariable]:
    """Where each sample's class is, and the weights. An index would make each step wait for the bounds check."""
    axis = min(1, x.ndim - 1)
    classes = shape_of(x)[axis]
    labels = reshaped(typed(target, "int64"), [1 if a == axis else n for a, n in enumerate(shape_of(x))])
    counted = T.neq(labels, ignored)
    is_class = (labels >= 0) & (labels < operand_of(classes))
    ctx.require(~counted | is_class, f"A class label is not between 0 and {classes - 1}.")
    weights = ctx.operand(1) if weight is None else along(ctx.operand(weight), axis, x.ndim)
    return T.eq(labels, positions(classes, axis, x.ndim)) & counted, weights


def _total_weight(chosen: TensorVariable, weights: TensorVariable) -> TensorVariable:
    return T.sum(_sum(T.switch(chosen, weights, 0), [min(1, chosen.ndim - 1)]))


@lowering("nll_loss_forward nll_loss2d_forward")
def _nll_loss(
    ctx: LoweringContext,
    x: TensorVariable,
    target: TensorVariable,
    weight: TensorVariable | None,
    reduction: int,
    ignored: int,
) -> _Results:
    chosen, weights = _chosen(ctx, x, target, weight, ignored)
    losses = _sum(T.switch(chosen, -wide(x) * weights, 0), [min(1, x.ndim - 1)])
    if reduction == 0 and x.ndim > 1:
        return losses, None
    total = _total_weight(chosen, weights)
    return T.sum(losses) / total if reduction == 1 else T.sum(losses), total


@lowering("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    ctx: LoweringContext,
    grad_output: TensorVariable,
    x: TensorVariable,
    target: TensorVariable,
    weight: TensorVariable | None,
    reduction: int,
    ignored: int,
    total: TensorVariable,
) -> TensorVariable:
    chosen, weights = _chosen(ctx, x, target, weight, ignored)
    if is_narrow_float(total.dtype):  # which cannot count the pixels of a batch
        total = _total_weight(chosen, weights)
    if reduction == 0 and x.ndim > 1:
        grad_output = T.shape_padaxis(grad_output, 1)
    return T.switch(chosen, -weights * (grad_output / total if reduction == 1 else grad_output), 0)
