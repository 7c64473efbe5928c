"""3x3 convolutions by Winograd's F(4x4, 3x3): 36 multiplications for a 4x4 tile, in place of 144.

Images and filters are transformed, multiplied as 36 independent matmuls, and transformed back.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import TypeAlias

import numpy as np

from symcl.graph.shapes.integers import Integer, Shape, ceiling_divide, product
from symcl.opt.ir.tensors import Tensor, axes_of
from symcl.opt.ir.values import Value, call, choose, within
from symcl.opt.ir.winograd import OutputTransform, Transform
from symcl.opt.lowering.context import Lowering, read
from symcl.opt.lowering.matmul import Problem, contract, relayout

Matrix: TypeAlias = list[list[float]]
_TILE, _SPAN = 4, 6
# With infinity. These give about half the error of the usual 0, 1, -1, 2, -2, and are exact in binary.
_POINTS = (Fraction(0), Fraction(3, 4), Fraction(-3, 4), Fraction(3, 2), Fraction(-3, 2))
_CHANNELS_LAST = (0, 2, 3, 1)


@cache
def _matrices() -> tuple[Matrix, Matrix, Matrix]:
    """Toom-Cook's transforms for an image tile (6 x 6), a filter (6 x 3) and an output tile (6 x 4)."""

    def vanishing_at(points: Sequence[Fraction]) -> list[float]:
        return [*np.poly([float(point) for point in points])[::-1], *[0.0] * (_SPAN - 1 - len(points))]

    def powers(count: int, scales: Sequence[Fraction]) -> Matrix:
        rows = [[float(point**n / scale) for n in range(count)] for point, scale in zip(_POINTS, scales, strict=True)]
        return [*rows, [0.0] * (count - 1) + [1.0]]

    others = [[other for other in _POINTS if other != point] for point in _POINTS]
    scales = [
        math.prod((point - p for p in rest), start=Fraction(1)) for point, rest in zip(_POINTS, others, strict=True)
    ]
    return [*map(vanishing_at, others), vanishing_at(_POINTS)], powers(3, scales), powers(_TILE, [Fraction(1)] * 5)


def _combination(weights: Sequence[float], values: Sequence[Value]) -> Value:
    (weight, first), *rest = sorted(
        ((w, v) for w, v in zip(weights, values, strict=True) if w), key=lambda t: t[0] != 1
    )
    total = first if weight == 1 else call("mul", weight, first)
    for weight, value in rest:
        total = call("fma", weight, value, total)
    return total


def _transformed(matrix: Matrix, space: Shape, element: Callable[..., Value]) -> dict[tuple[int, int], Value]:
    """`matrix @ E @ matrix.T` at each position of the space, where `element(a, b, *position)` gives `E[a, b]`."""
    position, count = axes_of(space), len(matrix[0])
    columns = [[element(a, b, *position) for a in range(count)] for b in range(count)]
    half = [[_combination(weights, column) for column in columns] for weights in matrix]
    return {(a, b): _combination(weights, row) for a, row in enumerate(half) for b, weights in enumerate(matrix)}


def _transform(matrix: Matrix, space: Shape, element: Callable[..., Value], places: Sequence[int]) -> Transform:
    """A tensor of transformed squares, whose two axes take the given places among those of the space."""

    def among(items: Sequence[Integer], first: Integer, second: Integer) -> Shape:
        result = list(items)
        result.insert(places[0], first)
        result.insert(places[1], second)
        return tuple(result)

    parts = [(among(axes_of(space), *place), value) for place, value in _transformed(matrix, space, element).items()]
    shape = among(space, len(matrix), len(matrix))
    return Transform(shape, "float32", space, parts, order=tuple(range(len(shape))))


def _transposed(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


def _tiles(lowering: Lowering, matrix: Matrix, x: Tensor, output: Shape, before: Sequence[Integer]) -> Transform:
    """The transformed tiles of images. Axes: the two of the transform, sample, tile row, tile column, channel."""
    x = relayout(lowering, x, _CHANNELS_LAST)

    def element(a: int, b: int, sample: Integer, down: Integer, across: Integer, channel: Integer) -> Value:
        row, column = down * _TILE + a - before[0], across * _TILE + b - before[1]
        return choose([*within(row, x.shape[2]), *within(column, x.shape[3])], read(x, (sample, channel, row, column)))

    space = (x.shape[0], *(ceiling_divide(extent, _TILE) for extent in output[2:]), x.shape[1])
    return _transform(matrix, space, element, (0, 1))


def convolved(lowering: Lowering, x: Tensor, w: Tensor, output: Shape, before: Sequence[Integer], back: bool) -> Tensor:
    """The convolution of images, or with `back` that of gradients with the filters turned round."""
    image_matrix, filter_matrix, output_matrix = _matrices()
    tiles = _tiles(lowering, image_matrix, x, output, before)

    def tap(a: int, b: int, feature: Integer, channel: Integer) -> Value:
        return read(w, (feature, channel, 2 - a, 2 - b) if back else (feature, channel, a, b))

    filters = _transform(filter_matrix, w.shape[:2], tap, (0, 1))
    problem = Problem(
        (*tiles.shape[:-1], output[1]),
        (x.shape[1],),
        lambda i, k: read(tiles, (*i[:-1], *k)),
        lambda i, k: read(filters, (*i[:2], k[0], i[-1]) if back else (*i[:2], i[-1], k[0])),
        batch_axes=(0, 1),
        m_axes=(2, 3, 4),
        n_axes=(5,),
        order=tuple(range(6)),
    )
    products, space = contract(lowering, problem, "float32"), (*output[:2], *tiles.shape[3:5])
    values = _transformed(_transposed(output_matrix), space, lambda a, b, n, f, *at: read(products, (a, b, n, *at, f)))
    sample, feature, down, across = axes_of(space)
    positions: list[Shape] = [(sample, feature, down * _TILE + a, across * _TILE + b) for a, b in values]
    return OutputTransform(
        output, "float32", space, list(zip(positions, values.values(), strict=True)), order=_CHANNELS_LAST
    )


def filter_gradient(lowering: Lowering, x: Tensor, gradient: Tensor, before: Sequence[Integer]) -> Tensor:
    """The weight gradient: the same three transforms, with the output's and the filter's transposed."""
    image_matrix, filter_matrix, output_matrix = _matrices()
    # The forward pass's tiles are made again: keeping them would take twice the memory of the images.
    tiles = _tiles(lowering, image_matrix, x, gradient.shape, before)
    gradient_tiles = _tiles(lowering, output_matrix, gradient, gradient.shape, (0, 0))
    tiles.waits_for = gradient_tiles
    problem = Problem(
        (_SPAN, _SPAN, gradient.shape[1], x.shape[1]),
        tiles.shape[2:-1],
        lambda i, k: read(gradient_tiles, (*i[:2], *k, i[2])),
        lambda i, k: read(tiles, (*i[:2], *k, i[3])),
        batch_axes=(0, 1),
        m_axes=(2,),
        n_axes=(3,),
        order=tuple(range(4)),
    )
    products = contract(lowering, problem, "float32")
    return _transform(_transposed(filter_matrix), products.shape[2:], lambda *i: read(products, i), (2, 3))


def pays(lowering: Lowering, filters: Shape, output: Shape) -> bool:
    """Whether the multiplications saved outweigh the passes over memory that the transforms add."""
    target, estimate = lowering.target, lowering.estimate
    if filters[2:] != (3, 3) or "winograd" in lowering.setting.excluding or target.matmul_precision != "float32":
        return False
    tiles = estimate(output[0] * product(ceiling_divide(extent, _TILE) for extent in output[2:]))
    is_filled = 2 * estimate(output[0] * product(output[2:])) >= tiles * _TILE**2
    is_wide = min(map(estimate, filters[:2])) >= lowering.heuristics.winograd_least_channels
    return is_filled and is_wide and tiles >= lowering.heuristics.winograd_least_tiles
