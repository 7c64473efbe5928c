"""Einstein summation, as a chain of contractions."""

import itertools
import re

from symcl.graph.core import Variable
from symcl.graph.ops.elementwise import cast
from symcl.graph.ops.reductions import plain_sum
from symcl.graph.ops.views import dimshuffle, extents
from symcl.tensor.contractions import Labelled, contract, without_broadcast_axes
from symcl.tensor.conversion import checked, in_common_dtype, sizes_equal, widened
from symcl.tensor.diagonals import diagonal
from symcl.tensor.typing import TensorLike

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _labels(term: str, ndim: int | None, widest: int = 0) -> list[int]:
    """Letters as their codes, and the axes of an ellipsis as ..., -2, -1. The result's term has no `ndim`."""
    match = _TERM.fullmatch(term)
    if not match:
        raise ValueError(f"A term of einsum holds letters and at most one '...', but got {term!r}.")
    before, dots, after = match.groups()
    hidden = widest if ndim is None else ndim - len(before + after)
    if hidden < 0 or (hidden and not dots):
        problem = "needs a '...', as the operands have" if ndim is None else f"does not fit an operand with {ndim} axes"
        raise ValueError(f"The einsum term {term!r} {problem}.")
    return [*map(ord, before), *range(-hidden, 0), *map(ord, after)]


def _parse(subscripts: str, ranks: list[int]) -> tuple[list[list[int]], list[int]]:
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    if given.count(",") + 1 != len(ranks):
        raise ValueError(f"{subscripts!r} names {given.count(',') + 1} operands, but einsum got {len(ranks)}.")
    terms = [_labels(term, ndim) for term, ndim in zip(given.split(","), ranks)]
    used = [label for term in terms for label in term]
    if not arrow:
        return terms, sorted({label for label in used if label < 0 or used.count(label) == 1})
    result = _labels(wanted, None, -min([0, *used]))
    if len(set(result)) < len(result) or not set(result) <= set(used):
        raise ValueError(f"Each letter of the result in {subscripts!r} must occur there once, and in some operand.")
    return terms, result


def _without_repeats(x: Variable, labels: list[int]) -> Labelled:
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first, second = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        lengths = extents(x)
        x = checked(
            x, "Axes with the same einsum letter must be equally long.", sizes_equal(lengths[first], lengths[second])
        )
        x = diagonal(x, 0, first, second)
        labels = [label for axis, label in enumerate(labels) if axis not in (first, second)] + repeated[:1]
    return x, labels


def _summed(operand: Labelled, needed: set[int]) -> Labelled:
    x, labels = operand
    unneeded = [axis for axis, label in enumerate(labels) if label not in needed]
    return plain_sum(x, unneeded), [label for label in labels if label in needed]


def _kept_labels(pending: list[Labelled], pair: tuple[int, int], result: list[int]) -> list[int]:
    """The labels that the contraction of two operands must keep."""
    later = set(result).union(*(labels for i, (_, labels) in enumerate(pending) if i not in pair))
    return [label for label in dict.fromkeys(pending[pair[0]][1] + pending[pair[1]][1]) if label in later]


def einsum(subscripts: str, *operands: TensorLike, optimize: object = None) -> Variable:
    """NumPy's `einsum`. Only axes marked broadcastable broadcast.

    Extents are not known yet, so whatever `optimize` says, the next contraction is always the one of lowest rank.
    """
    if not isinstance(subscripts, str) or not operands:
        raise TypeError("einsum takes a string and then the operands, as in einsum('ij,jk->ik', a, b).")
    arrays = in_common_dtype(operands)
    dtype = arrays[0].dtype
    terms, result = _parse(subscripts, [x.ndim for x in arrays])
    is_one_contraction = len(terms) == 2 and set(terms[0]) ^ set(terms[1]) <= set(result)
    if not is_one_contraction:  # only the last step rounds
        arrays = [widened(x) for x in arrays]
    pending = [_without_repeats(x, labels) for x, labels in zip(arrays, terms)]
    pending = without_broadcast_axes(pending, [label for term in terms for label in term])
    for i in range(len(pending)):
        pending[i] = _summed(pending[i], set(result).union(*(own for _, own in pending[:i] + pending[i + 1 :])))
    while len(pending) > 1:
        pairs = itertools.combinations(range(len(pending)), 2)
        i, j = min(pairs, key=lambda pair: len(_kept_labels(pending, pair, result)))
        labels = result if len(pending) == 2 else _kept_labels(pending, (i, j), result)
        pending[i] = contract(*pending[i], *pending[j], labels), labels
        del pending[j]
    x, labels = pending[0]
    return cast(dimshuffle(x, [labels.index(label) for label in result]), dtype)
