"""Cross-entropies and other measures of a classifier."""

from symcl.graph.core import Variable
from symcl.graph.dtypes import INTEGER_DTYPES, is_narrow_float
from symcl.graph.ops.contractions import Contraction
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.indexing import gather
from symcl.graph.ops.reductions import plain_sum
from symcl.graph.ops.views import Iota, extents, pad_right, reshape
from symcl.tensor.conversion import as_tensor_variable, widened
from symcl.tensor.nnet._arguments import as_floats, check_rank
from symcl.tensor.nnet.activations import softmax, softplus
from symcl.tensor.shapes import concatenate
from symcl.tensor.typing import IntLike, TensorLike


def binary_crossentropy(output: TensorLike, target: TensorLike) -> Variable:
    """The elementwise cross-entropy of probabilities against targets in [0, 1]. Stable if `output` is a sigmoid."""
    (output,), target = as_floats(output), as_tensor_variable(target)
    return -(target * elementwise("log", output) + (1 - target) * elementwise("log", 1 - output))


def sigmoid_binary_crossentropy(output: TensorLike, target: TensorLike) -> Variable:
    """`binary_crossentropy(sigmoid(output), target)`."""
    (output,), target = as_floats(output), as_tensor_variable(target)
    return target * softplus(-output) + (1 - target) * softplus(output)


def _at_labels(x: Variable, labels: Variable) -> Variable:
    """One element of each row. A masked sum, unlike indexing, has a gradient that fuses with the softmax's."""
    if labels.dtype not in INTEGER_DTYPES:
        raise TypeError(
            f"Class labels must be integers, but got {labels.dtype}. Cast them, or pass one distribution for each row."
        )
    classes = Iota()(extents(x)[-1])
    checked = gather(classes, [0], [labels])  # a label that is no class raises IndexError
    chosen = elementwise("eq", pad_right(checked, x.ndim), classes)
    return plain_sum(elementwise("switch", chosen, x, 0), [x.ndim - 1])


def categorical_crossentropy(coding_dist: TensorLike, true_dist: TensorLike) -> Variable:
    """The cross-entropy of each distribution along the last axis. Stable if `coding_dist` is a softmax.

    `true_dist` holds distributions of the same shape, or integer class labels with one axis fewer.
    """
    (predicted,), truth = as_floats(coding_dist), as_tensor_variable(true_dist)
    if predicted.ndim == 0 or truth.ndim not in (predicted.ndim, predicted.ndim - 1):
        raise TypeError(
            f"The targets must have the {predicted.ndim} axes of the predictions, or one fewer if they are class "
            f"labels, but have {truth.ndim}."
        )
    logarithm = elementwise("log", predicted)
    if truth.ndim < predicted.ndim:
        return -_at_labels(logarithm, truth)
    return -plain_sum(truth * logarithm, [predicted.ndim - 1])


def crossentropy_categorical_1hot(coding_dist: TensorLike, true_one_of_n: TensorLike) -> Variable:
    """`categorical_crossentropy` with class labels."""
    return categorical_crossentropy(coding_dist, true_one_of_n)


def crossentropy_softmax_1hot(x: TensorLike, y_idx: TensorLike) -> list[Variable]:
    """The cross-entropy of each row of `softmax(x)` against its label, and that softmax."""
    probabilities = softmax(x)
    return [categorical_crossentropy(probabilities, y_idx), probabilities]


def crossentropy_softmax_1hot_with_bias(x: TensorLike, b: TensorLike, y_idx: TensorLike) -> list[Variable]:
    """`crossentropy_softmax_1hot(x + b, y_idx)`."""
    return crossentropy_softmax_1hot(as_tensor_variable(x) + b, y_idx)


def h_softmax(
    x: TensorLike,
    batch_size: IntLike,
    n_outputs: IntLike,
    n_classes: IntLike,
    n_outputs_per_class: IntLike,
    W1: TensorLike,
    b1: TensorLike,
    W2: TensorLike,
    b2: TensorLike,
    target: TensorLike | None = None,
) -> Variable:
    """A two-level softmax: `W1` and `b1` choose a class, then its slices of `W2` and `b2` an output within it.

    The result is the probability of every output, or with `target`, of that one output for each row.
    """
    x, W1, b1, W2, b2 = as_floats(x, W1, b1, W2, b2)
    if is_narrow_float(x.dtype):  # only the last step rounds
        sizes = batch_size, n_outputs, n_classes, n_outputs_per_class
        return cast(h_softmax(widened(x), *sizes, W1, b1, W2, b2, target), x.dtype)
    of_class = softmax(Contraction((0, 1), (1, 2), (0, 2))(x, W1) + b1)
    if target is None:
        within = softmax(Contraction((0, 1), (2, 1, 3), (0, 2, 3))(x, W2) + b2)
        return (pad_right(of_class, 3) * within).reshape((batch_size, n_classes * n_outputs_per_class))[:, :n_outputs]
    target = reshape(as_tensor_variable(target), [-1])
    classes, offsets = target // n_outputs_per_class, target % n_outputs_per_class
    within = softmax(Contraction((0, 1), (0, 1, 2), (0, 2))(x, W2[classes]) + b2[classes])
    return _at_labels(of_class, classes) * _at_labels(within, offsets)


def confusion_matrix(actual: TensorLike, pred: TensorLike) -> list[Variable]:
    """How often each actual label (row) met each predicted one (column), and the sorted labels that occur."""
    actual, pred = check_rank(as_tensor_variable(actual), 1, "actual"), check_rank(as_tensor_variable(pred), 1, "pred")
    seen = concatenate([actual, pred]).sort()
    order = concatenate([seen[:1], seen[1:][elementwise("neq", seen[1:], seen[:-1])]])
    rows, columns = (cast(elementwise("eq", pad_right(labels, 2), order), "int64") for labels in (actual, pred))
    return [Contraction((0, 1), (0, 2), (1, 2))(rows, columns), order]
