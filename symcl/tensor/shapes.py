"""Shape functions: reading shapes, and rearranging, joining and splitting arrays."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, overload

import numpy as np

from symcl.graph.analysis.provenance import derived_from
from symcl.graph.constants import as_size, constant_size
from symcl.graph.core import Constant, Variable
from symcl.graph.dtypes import INTEGER_DTYPES
from symcl.graph.ops import views
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.slicing import take_slices
from symcl.graph.ops.views import Concatenate, MakeVector, element_count, extents, rebroadcast, restore_axes
from symcl.tensor.conversion import (
    as_axes,
    as_axis,
    as_axis_list,
    as_integer,
    as_shape,
    as_static_int,
    as_tensor_variable,
    checked,
    in_common_dtype,
    sizes_equal,
    stack_rows,
)
from symcl.tensor.static_values import integer_entries, vector_elements
from symcl.tensor.typing import Axes, Axis, IntLike, PartialShape, ShapeLike, TensorLike


def shape(x: TensorLike) -> Variable:
    """The extents of `x`, as an int64 vector. Reading them never computes `x`."""
    x = as_tensor_variable(x)
    return derived_from(MakeVector("int64")(*extents(x)), x)


def specify_shape(x: TensorLike, shape: PartialShape) -> Variable:
    """`x`, with a check at each call that it has this shape. An entry of None allows any extent."""
    x = as_tensor_variable(x)
    entries: Sequence[IntLike | None] = shape if isinstance(shape, Sequence) else as_shape(shape, x.ndim)
    if len(entries) != x.ndim:
        raise ValueError(f"Expected a shape with {x.ndim} entries for a {x.type}, but got {len(entries)}.")
    conditions = [sizes_equal(n, as_integer(entry)) for n, entry in zip(extents(x), entries) if entry is not None]
    shown = ", ".join(str(entry.data if isinstance(entry, Constant) else entry) for entry in entries)
    return checked(x, f"specify_shape expected the shape ({shown}).", *conditions)


def reshape(x: TensorLike, newshape: ShapeLike, ndim: int | None = None) -> Variable:
    """`x` with new extents, of which one may be -1. `ndim` is needed for a shape vector of unknown length."""
    return views.reshape(as_tensor_variable(x), as_shape(newshape, ndim))


def flatten(x: TensorLike, ndim: int | None = None, outdim: int | None = None) -> Variable:
    """`x` with its last axes merged, so that `ndim` (formerly `outdim`; by default 1) remain."""
    if ndim is not None and outdim is not None:
        raise ValueError("outdim is the older name of ndim. Give only one of them.")
    x = as_tensor_variable(x)
    rank = next(n for n in (ndim, outdim, 1) if n is not None)
    if not 1 <= rank <= max(x.ndim, 1):
        raise ValueError(f"flatten can leave between 1 and {max(x.ndim, 1)} axes of a {x.type}, not {rank}.")
    if rank == x.ndim:
        return x
    lengths = extents(x)
    return reshape(x, [*lengths[: rank - 1], element_count(lengths[rank - 1 :])])


def is_flat(var: Variable, ndim: int | None = None, outdim: int | None = None) -> bool:
    """Whether the variable has `ndim` axes, by default 1."""
    return var.ndim == next(n for n in (ndim, outdim, 1) if n is not None)


def dimshuffle(x: TensorLike, pattern: Iterable[Axis | str]) -> Variable:
    """`x` with its axes in the order given. An "x" adds a broadcastable axis, and one left out is dropped."""
    order = [axis if isinstance(axis, str) else as_static_int(axis, "An axis") for axis in pattern]
    return views.DimShuffle(tuple(order))(as_tensor_variable(x))  # a new variable, even if nothing moves


def transpose(x: TensorLike, axes: Iterable[Axis | str] | None = None) -> Variable:
    """`x` with its axes in the order given, by default reversed."""
    x = as_tensor_variable(x)
    order = [*reversed(range(x.ndim))] if axes is None else axes
    result = dimshuffle(x, [axis if isinstance(axis, str) else as_axis(axis, x.ndim) for axis in order])
    if axes is None and x.name:
        result.name = f"{x.name}.T"
    return result


def swapaxes(y: TensorLike, axis1: Axis, axis2: Axis) -> Variable:
    """`y` with two axes exchanged."""
    y = as_tensor_variable(y)
    first, second = as_axis(axis1, y.ndim), as_axis(axis2, y.ndim)
    return dimshuffle(y, [{first: second, second: first}.get(axis, axis) for axis in range(y.ndim)])


def moveaxis(a: TensorLike, source: Axes, destination: Axes) -> Variable:
    """`a` with some axes at new positions, and the others in their old order."""
    a = as_tensor_variable(a)
    sources, places = as_axis_list(source, a.ndim), as_axis_list(destination, a.ndim)
    if len(sources) != len(places):
        raise ValueError(f"moveaxis needs one destination for each source, but got {source} and {destination}.")
    moved, others = dict(zip(places, sources)), (axis for axis in range(a.ndim) if axis not in sources)
    return dimshuffle(a, [moved[place] if place in moved else next(others) for place in range(a.ndim)])


def squeeze(x: TensorLike, axis: Axes | None = None) -> Variable:
    """`x` without the given axes, which must have extent 1; by default, without its broadcastable axes."""
    x = as_tensor_variable(x)
    dropped = [a for a, flag in enumerate(x.broadcastable) if flag] if axis is None else as_axes(axis, x.ndim)
    return dimshuffle(addbroadcast(x, *dropped), [a for a in range(x.ndim) if a not in dropped])


def shape_padleft(t: TensorLike, n_ones: int = 1) -> Variable:
    """`t` with broadcastable axes in front."""
    return restore_axes(as_tensor_variable(t), range(n_ones))


def shape_padright(t: TensorLike, n_ones: int = 1) -> Variable:
    """`t` with broadcastable axes behind."""
    t = as_tensor_variable(t)
    return restore_axes(t, range(t.ndim, t.ndim + n_ones))


def shape_padaxis(t: TensorLike, axis: Axis) -> Variable:
    """`t` with a broadcastable axis at this position of the result."""
    t = as_tensor_variable(t)
    return restore_axes(t, [as_axis(axis, t.ndim + 1)])


def patternbroadcast(x: TensorLike, broadcastable: Iterable[int | np.bool_]) -> Variable:
    """`x` with this broadcast pattern. Each marked axis is checked to have extent 1."""
    return rebroadcast(as_tensor_variable(x), [bool(flag) for flag in broadcastable])


def _marked(x: TensorLike, axes: Sequence[Axis], mark: bool) -> Variable:
    x = as_tensor_variable(x)
    named = {as_axis(axis, x.ndim) for axis in axes}
    return rebroadcast(x, [mark if axis in named else flag for axis, flag in enumerate(x.broadcastable)])


def addbroadcast(x: TensorLike, *axes: Axis) -> Variable:
    """`x` with these axes marked broadcastable. Each is checked to have extent 1."""
    return _marked(x, axes, True)


def unbroadcast(x: TensorLike, *axes: Axis) -> Variable:
    """`x` with these axes marked as not broadcastable."""
    return _marked(x, axes, False)


def join(axis: Axis, *tensors_list: TensorLike) -> Variable:
    """The arrays joined along an existing axis."""
    if not tensors_list:
        raise ValueError("There must be at least one array to join.")
    parts = [as_tensor_variable(x) for x in tensors_list]
    if len({x.ndim for x in parts}) > 1 or not parts[0].ndim:
        ranks = [x.ndim for x in parts]
        raise TypeError(f"Joined arrays need one rank above 0, but have ranks {ranks}. For scalars, use stack.")
    axis = as_axis(axis, parts[0].ndim)
    if len(parts) == 1:
        return parts[0]
    promoted = in_common_dtype(parts)
    dtype = promoted[0].dtype
    if dtype in INTEGER_DTYPES and parts[0].ndim == 1 and any(integer_entries(x) is not None for x in parts):
        # Pieces of shapes stay lists of scalars, which the host follows symbolically.
        short = all(integer_entries(x) is not None or (isinstance(x, Constant) and x.data.size < 33) for x in parts)
        if short:
            return MakeVector(dtype)(*(cast(item, dtype) for x in parts for item in vector_elements(x) or []))
    return Concatenate(axis)(*promoted)


def concatenate(tensor_list: Sequence[TensorLike], axis: Axis | None = 0) -> Variable:
    """A list of arrays joined along an existing axis, or flattened and joined if `axis` is None."""
    if not isinstance(tensor_list, list | tuple):
        raise TypeError("concatenate takes a list of arrays, as in concatenate([a, b], axis=0).")
    return join(0, *map(flatten, tensor_list)) if axis is None else join(axis, *tensor_list)


@overload
def stack(tensors: Sequence[TensorLike], axis: Axis = 0) -> Variable: ...
@overload
def stack(*tensors: TensorLike, axis: Axis = 0) -> Variable: ...
def stack(*tensors: Any, **kwargs: Any) -> Variable:
    """`stack(tensors, axis=0)`: arrays of one shape joined along a new axis. `stack(a, b, ...)` also works."""
    if not tensors and "tensors" in kwargs:
        tensors = (kwargs.pop("tensors"),)
    axis = kwargs.pop("axis", 0)
    if kwargs:
        raise TypeError(f"stack takes tensors and axis, but got {', '.join(kwargs)}.")
    if tensors and isinstance(tensors[0], list | tuple):
        if len(tensors) > 2:
            raise TypeError("stack takes one list of arrays and an axis, as in stack([a, b], axis=0).")
        tensors, axis = tuple(tensors[0]), tensors[1] if len(tensors) == 2 else axis
    if not tensors:
        raise ValueError("There must be at least one array to stack.")
    rows = [as_tensor_variable(x) for x in tensors]
    return stack_rows(rows, as_axis(axis, rows[0].ndim + 1))


def stacklists(arg: TensorLike) -> Variable:
    """Nested lists of arrays as one array, with a new axis for each level."""
    return as_tensor_variable(arg)


def _join_matrices(axis: int, matrices: Sequence[TensorLike]) -> Variable:
    parts = [as_tensor_variable(x) for x in matrices]
    if any(x.ndim != 2 for x in parts):
        raise TypeError(f"Expected matrices, but got ranks {[x.ndim for x in parts]}. Use concatenate.")
    return join(axis, *parts)


def horizontal_stack(*args: TensorLike) -> Variable:
    """Matrices side by side."""
    return _join_matrices(1, args)


def vertical_stack(*args: TensorLike) -> Variable:
    """Matrices one above the other."""
    return _join_matrices(0, args)


def slice_axis(
    x: Variable, axis: int, start: IntLike | None = None, stop: IntLike | None = None, step: IntLike | None = None
) -> Variable:
    """`x` sliced along one axis."""
    return take_slices(x, [*[slice(None)] * axis, slice(start, stop, step)])


@overload
def split(x: TensorLike, splits_size: ShapeLike, n_splits: Literal[1], axis: Axis = 0) -> Variable: ...  # type: ignore[overload-overlap]
@overload
def split(x: TensorLike, splits_size: ShapeLike, n_splits: int, axis: Axis = 0) -> list[Variable]: ...
def split(x: TensorLike, splits_size: ShapeLike, n_splits: int, axis: Axis = 0) -> Variable | list[Variable]:
    """`x` cut along an axis into a list of `n_splits` pieces of the given sizes; a single piece comes bare."""
    x = as_tensor_variable(x)
    axis, sizes = as_axis(axis, x.ndim), as_shape(splits_size, n_splits)
    ends = [as_size(0)]
    for size in sizes:
        ends.append(as_integer(ends[-1] + size))
    message = f"The sizes of the pieces must not be negative, and must add up to the extent of axis {axis}."
    x = checked(x, message, sizes_equal(ends[-1], extents(x)[axis]), *(size >= 0 for size in sizes))
    pieces = [slice_axis(x, axis, start, stop) for start, stop in itertools.pairwise(ends)]
    return pieces[0] if n_splits == 1 else pieces


def flip(m: TensorLike, axis: Axes | None = None) -> Variable:
    """`m` reversed along the given axes, by default all."""
    m = as_tensor_variable(m)
    axes = as_axes(axis, m.ndim)
    return take_slices(m, [slice(None, None, -1 if a in axes else None) for a in range(m.ndim)])


def roll(x: TensorLike, shift: ShapeLike, axis: Axes | None = None) -> Variable:
    """`x` rotated by `shift` places along an axis, or as if flattened. Both may be tuples."""
    x = as_tensor_variable(x)
    if axis is None:
        return views.reshape(roll(flatten(x), shift, 0), extents(x))
    shifts, axes = (list(v) if isinstance(v, list | tuple) else [v] for v in (shift, axis))
    for i, j in zip(*np.broadcast_arrays(range(len(shifts)), range(len(axes)))):
        along = as_axis(axes[j], x.ndim)
        period = elementwise("maximum", extents(x)[along], 1)
        cut = -as_integer(shifts[i], "A shift") % period
        x = rebroadcast(join(along, slice_axis(x, along, cut), slice_axis(x, along, None, cut)), x.broadcastable)
    return x


def tile_and_repeat(x: Variable, outer: Sequence[Variable], inner: Sequence[Variable]) -> Variable:
    """`x` with each axis tiled `outer` times and each element along it repeated `inner` times."""
    order: list[int | str] = []
    spread, merged = [], []
    for axis, factors in enumerate(zip(outer, extents(x), inner)):
        sources: list[int | str] = ["x", axis, "x"]
        used = [(a, n) for a, n in zip(sources, factors) if a == axis or constant_size(n) != 1]
        order += [a for a, _ in used]
        spread += [n for _, n in used]
        merged.append(element_count(n for _, n in used if constant_size(n) != 1))
    return x if len(order) == x.ndim else views.reshape(views.broadcast(dimshuffle(x, order), spread), merged)


def tile(x: TensorLike, reps: ShapeLike, ndim: int | None = None) -> Variable:
    """`x` repeated `reps` times along each of its last axes. `ndim` is needed for a vector of unknown length."""
    x = as_tensor_variable(x)
    if isinstance(reps, Variable) and reps.ndim == 1 and ndim is not None and vector_elements(reps) is None:
        padded = join(0, np.ones(ndim, "int64"), reps)[-ndim:]
        reps = as_shape(checked(padded, f"tile got more than ndim={ndim} counts.", extents(reps)[0] <= ndim), ndim)
    counts = as_shape(reps)
    rank = max(x.ndim, len(counts))
    if ndim is not None and ndim < rank:
        raise ValueError(f"ndim must be at least {rank}, the rank of the array or the number of counts: got {ndim}.")
    rank = ndim or rank
    ones = [as_size(1)] * rank
    return tile_and_repeat(views.pad_left(x, rank), ones[len(counts) :] + counts, ones)
