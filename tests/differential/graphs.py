"""Grows a random graph from a seed, following each variable's value at each of several calls."""

import random
from dataclasses import dataclass

import numpy as np

import symcl
import symcl.tensor as T
from differential.operations import OPERATIONS, Unsuitable
from symcl.gradient import NullTypeGradError
from symcl.graph.interpreter.evaluation import evaluate
from symcl.graph.traversal import leaves

INTEGERS = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
_SMALL_EXTENTS = [0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 11, 12, 13, 16, 17, 24, 31, 32, 33, 37, 64, 67]
# Long enough for reductions in two stages, split-K matmuls, and sorts with many merges.
_LARGE_SHAPES = [
    (70001,),
    (131072,),
    (300, 301),
    (9, 9001),
    (9001, 9),
    (4, 16384),
    (20000, 4),
    (33, 47, 48),
    (1024, 68),
]
_LARGEST_VALUE = 1e6


@dataclass(frozen=True)
class Kind:
    """What graphs to make. With several `calls`, some extents and all numbers change from one call to the next."""

    calls: int = 1
    large: bool = False
    float64: bool = True


# Each kind with the number of graphs in one function. Few share one whose shapes change, so that plans get reused.
KINDS = {"small": ({}, 20), "changing": ({"calls": 4}, 5), "large": ({"large": True}, 4)}


def graphs_from(first, kind, device, count=None):
    """The graphs of consecutive seeds, by default enough for one function."""
    options, usual = KINDS[kind]
    seeds = range(first, first + (count or usual))
    return [Graph(seed, Kind(float64=device.target.float64, **options)) for seed in seeds]


def is_short(value):
    """Where numbers have so few digits that sums and products of them are exact."""
    if value.dtype.kind != "f":
        return np.ones(value.shape, bool)
    with np.errstate(all="ignore"):
        scaled = np.ldexp(np.frexp(value.astype("float64"))[0], min(np.finfo(value.dtype).nmant, 23) // 2)
    return (scaled == np.rint(scaled)) | np.isnan(value)


class Graph:
    """`inputs` have the `values` that `outputs` are to be compared at."""

    def __init__(self, seed, kind):
        self.seed, self.kind = seed, kind
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.inputs, self.values, self.steps = [], {}, []
        self.exact = set()  # every device gets these values to the last bit, so they may feed a step function
        self.has_specials = self.random.random() < 0.15
        self.floats = ["float32"] * 7 + ["float64"] * (3 * kind.float64) + ["float16"]
        low, high = self.random.choice([(5, 15), (16, 40)])
        self._changing = [[self.random.randint(low, high) for _ in range(kind.calls)] for _ in range(2)]
        with symcl.change_flags(floatX="float32", compute_test_value="off"), np.errstate(all="ignore"):
            self.pool = [self.new(self._first_shapes())]
            self._grow(self.random.randint(2, 6 if kind.large else 10))
            self.outputs = list(dict.fromkeys([self.pool[-1], *self.random.sample(self.pool[1:], self._extras())]))
            if self.random.random() < 0.45:
                self.outputs += self._gradients()

    def chance(self, probability):
        return self.random.random() < probability

    def extent(self):
        """An extent at each call."""
        if self.kind.calls > 1 and self.chance(0.5):
            return self.random.choice(self._changing)
        return [self.random.choice(_SMALL_EXTENTS)] * self.kind.calls

    def dtype(self):
        return self.random.choice(self.floats if self.chance(0.75) else INTEGERS)

    def shapes(self, x):
        return [value.shape for value in self.values[x]]

    def _first_shapes(self):
        if self.kind.large:
            shape = self.random.choice(_LARGE_SHAPES)
            return [tuple(n + 3 * call * (n == max(shape)) for n in shape) for call in range(self.kind.calls)]
        while True:
            extents = [self.extent() for _ in range(self.random.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5]))]
            shapes = [tuple(extent[call] for extent in extents) for call in range(self.kind.calls)]
            if max(map(np.prod, shapes)) <= 8000:
                return shapes

    def _data(self, shape, dtype):
        if dtype == "bool":
            return self.numbers.random(shape) < 0.5
        if dtype in INTEGERS:
            limits = np.iinfo(dtype)
            data = self.numbers.integers(max(limits.min, -9), 10, shape, dtype)
            specials = np.array([limits.min, limits.max], dtype)
        else:
            data = (self.numbers.integers(-16, 17, shape) / 8).astype(dtype)
            specials = np.array([np.nan, np.inf, -np.inf], dtype)
        rare = self.numbers.random(shape) < self.has_specials * min(0.2, 3 / max(np.prod(shape), 1))
        return np.where(rare, self.numbers.choice(specials, shape), data)

    def given(self, arrays):
        """A new input with these values."""
        arrays = [np.asarray(array) for array in arrays]
        pattern = [set(extents) == {1} and self.chance(0.9) for extents in zip(*(array.shape for array in arrays))]
        x = T.TensorType(arrays[0].dtype, pattern)(f"x{len(self.values)}")
        self.inputs.append(x)
        self.values[x] = arrays
        self.exact.add(x)
        return x

    def new(self, shapes, dtype=None):
        """A new input of random numbers."""
        if max(np.prod(shape) for shape in shapes) > 400_000:
            raise Unsuitable
        dtype = "float32" if dtype == "float64" and not self.kind.float64 else dtype or self.dtype()
        return self.given([self._data(shape, dtype) for shape in shapes])

    def operand(self, shapes, dtype=None):
        """An earlier result or a new input that has these shapes."""
        fitting = [x for x in self.pool if self.shapes(x) == shapes and dtype in (None, x.dtype)]
        if fitting and self.chance(0.6):
            return self.random.choice(fitting)
        if len(set(shapes)) == 1 and np.prod(shapes[0]) < 5000 and self.chance(0.15):
            x = T.constant(np.asarray(self._data(shapes[0], dtype or self.dtype())))
            self.values[x] = [x.data] * self.kind.calls
            self.exact.add(x)
            return x
        return self.new(shapes, dtype)

    def evaluate(self, x):
        known = [{y: values[call] for y, values in self.values.items()} for call in range(self.kind.calls)]
        if evaluate([x.size], known[0])[0] > 10**6:  # a shape costs nothing to work out
            raise Unsuitable
        return [evaluate([x], values)[0] for values in known]

    def _fits(self, value):
        if value.size > (400_000 if self.kind.large else 20_000) or value.ndim > 6:
            return False
        if value.dtype.kind != "f":
            return True
        finite = np.abs(value[np.isfinite(value)])
        largest = 500 if value.dtype == "float16" else _LARGEST_VALUE
        return (self.has_specials or finite.size == value.size) and finite.max(initial=0) <= largest

    def _grow(self, count):
        operations, weights = list(OPERATIONS), [weight for weight, _ in OPERATIONS.values()]
        for _ in range(20 * count):
            (operation,) = self.random.choices(operations, weights)
            x = self.pool[-1] if self.chance(0.65) else self.random.choice(self.pool)
            try:
                y = operation(self, x)
                values = self.evaluate(y)
            except (Unsuitable, TypeError, ValueError, IndexError):
                continue  # the operation does not take this rank, dtype or shape
            if y in self.values or not all(map(self._fits, values)):
                continue
            if values[0].size == 0 and self.values[x][0].size and self.chance(0.8):
                continue
            ends = leaves([y], set(self.values))
            keeps_exact = OPERATIONS[operation][1] and all(e in self.exact or e not in self.values for e in ends)
            if keeps_exact and all(is_short(value).all() for value in values):
                self.exact.add(y)
            self.values[y] = values
            self.pool.append(y)
            self.steps.append(operation.__name__)
            if len(self.pool) > count:
                break

    def _extras(self):
        return min(self.random.choice([0, 0, 1, 2, 3]), len(self.pool) - 1)

    def _gradients(self):
        floats = [y for y in self.outputs if y.dtype.startswith("float")]
        used = set(leaves(floats, ()))
        wrt = [x for x in self.inputs if x in used and x.dtype.startswith("float")][:3]
        if not wrt:
            return []
        weighted = [y * T.patternbroadcast(self.new(self.shapes(y), y.dtype), y.broadcastable) for y in floats]
        try:
            return symcl.grad(sum(y.sum(dtype="float32") for y in weighted), wrt, disconnected_inputs="ignore")
        except NullTypeGradError:
            return []
