"""Each primitive and each row of the scalar table, against NumPy or SciPy and their finite differences.

The cost is a weighted sum of squares, so that linear operations have second derivatives too.
"""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

import symcl
import symcl.tensor as T
from symcl.errors import NullTypeGradError
from symcl.gradient import grad, grad_clip, verify_grad
from symcl.graph.constants import as_size
from symcl.graph.core import Primitive
from symcl.graph.ops.assertions import asserted
from symcl.graph.ops.contractions import Contraction, Convolution
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.prefix_scans import Cumulative, Recurrence
from symcl.graph.ops.reductions import FirstMaximum, Moments
from symcl.graph.ops.softmax import Softmax
from symcl.graph.ops.sorting import SearchSorted
from symcl.graph.ops.views import ShapeCheck
from symcl.graph.ops.windows import Windows
from symcl.graph.scalar.table import FUNCTIONS
from symcl.graph.traversal import toposort
from symcl.opt.simplify import simplify


class Case:
    """A symbolic function, an independent NumPy twin, and arrays (or shapes to fill at random) to try them on."""

    def __init__(self, ours, reference, *points):
        rng = np.random.default_rng(7)
        self.ours, self.reference = ours, reference
        self.points = [rng.uniform(-1.5, 1.5, p) if isinstance(p, tuple) else np.array(p, "float64") for p in points]
        self.directions = [rng.uniform(-1, 1, point.shape) for point in self.points]
        self.value = np.asarray(reference(*self.points), "float64")
        self.weights = rng.uniform(0.5, 1.5, self.value.shape)

    def outputs(self):
        """The value, the gradients of the cost, and the product of its Hessian and the directions."""
        xs = [symcl.shared(point) for point in self.points]
        y = self.ours(*xs)
        first = grad((y.astype("float64") ** 2 * self.weights).sum(), xs, disconnected_inputs="ignore")
        slope = sum((g * v).sum() for g, v in zip(first, self.directions))
        return [y, *first, *grad(slope, xs, disconnected_inputs="ignore")]

    def differences(self, points, step):
        gradients = [np.zeros(point.shape) for point in points]
        for which, point in enumerate(points):
            for index, sign in itertools.product(np.ndindex(point.shape), (1, -1)):
                moved = [np.array(p) for p in points]
                moved[which][index] += sign * step
                squares = np.asarray(self.reference(*moved), "float64") ** 2
                gradients[which][index] += sign * (squares * self.weights).sum() / (2 * step)
        return gradients

    def check(self, results):
        step, count = 1e-4, len(self.points)
        np.testing.assert_allclose(results[0], self.value, rtol=1e-9, atol=1e-12, err_msg="value")
        ahead, behind = (
            self.differences([p + sign * step * v for p, v in zip(self.points, self.directions)], step)
            for sign in (1, -1)
        )
        for got, wanted in zip(results[1 : 1 + count], self.differences(self.points, 1e-6), strict=True):
            assert got.shape == wanted.shape
            np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-6, err_msg="first order")
        for got, a, b in zip(results[1 + count :], ahead, behind, strict=True):
            np.testing.assert_allclose(got, (a - b) / (2 * step), rtol=1e-4, atol=1e-4, err_msg="second order")


# The scalar table

ANY, OTHER, UNIT, ABOVE_ONE = [-1.3, 0.4, 2.2], [0.6, 1.7, -0.7], [0.2, 0.45, 0.8], [1.3, 2.4, 3.7]
UNARY = {
    "identity": np.positive, "neg": np.negative, "abs": np.abs, "sgn": np.sign, "sqr": np.square, "inv": np.reciprocal,
    "isnan": np.isnan, "isinf": np.isinf, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc,
    "round_half_to_even": np.round, "round_half_away_from_zero": np.round, "exp": np.exp, "exp2": np.exp2,
    "expm1": np.expm1, "sin": np.sin, "cos": np.cos, "tan": np.tan, "arctan": np.arctan, "sinh": np.sinh,
    "cosh": np.cosh, "tanh": np.tanh, "arcsinh": np.arcsinh, "erf": special.erf, "erfc": special.erfc,
    "erfcx": special.erfcx, "sigmoid": special.expit, "softplus": lambda x: np.log(1 + np.exp(x)),
    "gamma": special.gamma, "gammaln": special.gammaln, "psi": special.psi, "cast_float64": np.positive,
    "cast_bool": lambda x: x != 0, "log_erfc": lambda x: np.log(special.erfc(x)),
    "inv_erfcx": lambda x: 1 / special.erfcx(x),
    **dict.fromkeys(["relu", "relu_none_at_zero", "relu_all_at_zero"], lambda x: (x + abs(x)) / 2),
    **{f"cast_int{bits}": np.trunc for bits in (8, 16, 32, 64)},
}  # fmt: skip
ON_UNIT = {
    "sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5, "log": np.log, "log2": np.log2, "log10": np.log10, "log1p": np.log1p,
    "arcsin": np.arcsin, "arccos": np.arccos, "arctanh": np.arctanh, "erfinv": special.erfinv,
    "erfcinv": special.erfcinv, "xlogx": lambda x: x * np.log(x),
}  # fmt: skip
BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "true_div": np.divide, "int_div": np.floor_divide,
    "mod": np.mod, "maximum": np.maximum, "minimum": np.minimum, "arctan2": np.arctan2, "lt": np.less,
    "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "neq": np.not_equal,
}  # fmt: skip
OF_ORDER_TWO = {
    "polygamma": special.polygamma, "gammainc": special.gammainc, "gammaincc": special.gammaincc, "iv": special.iv,
    "gammal": lambda a, x: special.gammainc(a, x) * special.gamma(a),
    "gammau": lambda a, x: special.gammaincc(a, x) * special.gamma(a),
    "jv": special.jv, "gamma_density": lambda a, x: x ** (a - 1) * np.exp(-x) / special.gamma(a),
}  # fmt: skip
BITWISE = {
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "left_shift": np.left_shift,
    "right_shift": np.right_shift, "invert": np.invert,
}  # fmt: skip


def row(name, reference, *points, fixed=(), dtype="float64"):
    return Case(
        lambda *xs: elementwise(name, *fixed, *(x.astype(dtype) for x in xs)),
        lambda *xs: reference(*fixed, *(x.astype(dtype) for x in xs)),
        *points,
    )


ROWS = {
    **{name: row(name, twin, ANY) for name, twin in UNARY.items()},
    **{name: row(name, twin, UNIT) for name, twin in ON_UNIT.items()},
    **{name: row(name, twin, ANY, OTHER) for name, twin in BINARY.items()},
    **{name: row(name, twin, ABOVE_ONE, fixed=[2]) for name, twin in OF_ORDER_TWO.items()},
    **{
        name: row(name, twin, *[ABOVE_ONE, ABOVE_ONE[::-1]][: twin.nin], dtype="int32")
        for name, twin in BITWISE.items()
    },
    **{f"cast_uint{bits}": row(f"cast_uint{bits}", np.trunc, ABOVE_ONE) for bits in (8, 16, 32, 64)},
    "arccosh": row("arccosh", np.arccosh, ABOVE_ONE),
    "pow": row("pow", np.power, ABOVE_ONE, ANY),
    "xlogy0": row("xlogy0", special.xlogy, ANY, UNIT),
    "fma": row("fma", lambda x, y, z: x * y + z, ANY, OTHER, UNIT),
    "switch": row("switch", np.where, ANY, OTHER, fixed=[np.array([True, False, True])]),
}
# Rounding hides the narrow casts from finite differences. Random bits are checked against published vectors.
CHECKED_ELSEWHERE = {"cast_float16", "cast_float32", "philox_low", "philox_high", "count_quantile"}
CHECKED_ELSEWHERE |= {"scale_bits", "poisson_count", "binomial_count"}


# The primitives


def both(function, *points):
    """A case whose expression also runs in NumPy."""
    return Case(lambda *xs: function(T, *xs), lambda *xs: function(np, *xs), *points)


def written(key, add, *points):
    def reference(x, values):
        result = x.copy()
        np.add.at(result, key, values) if add else result.__setitem__(key, values)
        return result

    return Case(lambda x, values: (T.inc_subtensor if add else T.set_subtensor)(x[key], values), reference, *points)


def recurrence(a, b):
    return np.array(list(itertools.accumulate(zip(a[1:], b[1:]), lambda y, ab: ab[0] * y + ab[1], initial=b[0])))


def correlation(image, filters):
    """Two groups, stride (2, 1), dilation (1, 2), and padding (1, 0) and (1, 2)."""
    windows = sliding_window_view(np.pad(image, [(0, 0), (0, 0), (1, 0), (1, 2)]), (2, 3), (2, 3))[:, :, ::2, :, :, ::2]
    grouped = np.einsum("ngyxij,gfij->ngfyx", windows, filters.reshape(2, 2, 2, 2))
    return grouped.reshape(len(image), 4, *grouped.shape[3:])


def sizes(*numbers):
    return map(as_size, numbers)


ROW_INDEX, COLUMN_INDEX = np.array([2, 0, 2, -1]), np.array([1, 1, 1, 0])
PRIMITIVES = {
    "broadcasting": Case(lambda x, y, s: x[:, None] * y + s, lambda x, y, s: np.outer(x, y) + s, (2,), (3,), ()),
    "extent": both(lambda _, x: x * x.shape[1], (2, 3)),
    "make vector": both(lambda lib, a, b: lib.stack([a, b, a]), (), ()),
    "dimshuffle": Case(lambda x: x.dimshuffle(2, "x", 0, 1), lambda x: x.transpose(2, 0, 1)[:, None], (2, 3, 2)),
    "rebroadcast": Case(lambda x, y: T.addbroadcast(x, 0) * y, np.multiply, (1, 3), (2, 3)),
    "reshape": both(lambda _, x: x.T.reshape((-1, 1, 3)), (3, 2)),
    "broadcast": Case(lambda x: T.alloc(x[:, None], 2, 3, 2), lambda x: np.broadcast_to(x[:, None], (2, 3, 2)), (3,)),
    "iota": both(lambda lib, x: x * lib.arange(x.shape[0]), (4,)),
    "concatenate": both(lambda lib, x, y: lib.concatenate([x, y, x[:, :0], x], 1), (2, 1), (2, 3)),
    "assert": Case(lambda x: asserted(x, x < 9, ValueError, "Too large."), np.positive, (3,)),
    "check": Case(lambda x: ShapeCheck("Too short.")(x, x.shape[0]), np.positive, (3,)),
    "modifier": Case(lambda x: grad_clip(x, -100, 100), np.positive, (3,)),
    "slice": both(lambda _, x: x[1:, ::-2], (3, 5)),
    "set slice": written(np.s_[1:, ::-2], False, (3, 3), (2, 2)),
    "add to slice": written(np.s_[:2, 1:], True, (3, 3), (1, 2)),
    "gather": both(lambda _, x: x[ROW_INDEX, :, COLUMN_INDEX], (3, 2, 2)),
    "set at indices": written((ROW_INDEX, COLUMN_INDEX), False, (3, 2), (4,)),
    "add at indices": written(ROW_INDEX, True, (3, 2), (1, 2)),
    "mask": both(lambda _, x: x[x > 0], (2, 3)),
    "sum": both(lambda _, x: x.sum((0, 2)), (2, 3, 2)),
    "prod": both(lambda _, x: x.prod((0, 2)), (2, 2, 3)),
    "prod with zeros": both(lambda _, x: x.prod(1) + 1, [[0, 2, 3], [0, 0, 3]]),
    "max": both(lambda _, x: x.max(0), (3, 2)),
    "min": both(lambda _, x: x.min(), (3, 2)),
    "first maximum": Case(FirstMaximum((1,), "max", "float64", "float64", "int8"), lambda x: x.max(1), (2, 3)),
    "argmax": both(lambda _, x: x * x.argmax(0), (3, 2)),
    "moments": Case(lambda x: T.stack(Moments((0, 2))(x)), lambda x: [x.mean((0, 2)), x.var((0, 2))], (2, 2, 3)),
    "softmax": Case(Softmax(0), lambda x: special.softmax(x, 0), (3, 2)),
    "log softmax": Case(Softmax(1, logarithm=True), lambda x: special.log_softmax(x, 1), (2, 3)),
    "log sum exp": both(lambda lib, x: lib.log(lib.exp(x).sum(1)), (2, 3)),
    "cumsum": Case(Cumulative(1, "sum"), lambda x: x.cumsum(1), (2, 3)),
    "cumprod": Case(Cumulative(0, "prod"), lambda x: x.cumprod(0), [[2, 0], [0, 3], [1.5, 0], [-1, 2]]),
    "recurrence": Case(Recurrence(0), recurrence, (4, 2), (4, 2)),
    "sort": both(lambda lib, x: lib.sort(x, 0), (4, 2)),
    "search": Case(lambda x: x * SearchSorted()(T.constant(UNIT), x), lambda x: x * np.searchsorted(UNIT, x), (5,)),
    "contraction": Case(
        Contraction((0, 1, 2), (3, 0, 2), (1, 0, 3)), lambda a, b: np.einsum("bik,jbk->ibj", a, b), (2, 3, 2), (1, 2, 2)
    ),
    "sum of a product": both(lambda _, a, b: (a[:, :, None] * b).sum(1), (2, 3), (3, 4)),
    "convolution": Case(
        lambda x, w: Convolution("output", (2, 1), (1, 2), 2)(x, w, *sizes(1, 0, 1, 2)),
        correlation,
        (2, 2, 4, 2),
        (4, 1, 2, 2),
    ),
    "windows": Case(
        lambda x: Windows(1, 0.5)(x, *sizes(3, 2, 1, 3)),
        lambda x: sliding_window_view(np.pad(x, [(0, 0), (1, 1)], constant_values=0.5), 3, 1)[:, ::2],
        (2, 5),
    ),
}

CASES = {**PRIMITIVES, **{f"row {name}": case for name, case in ROWS.items()}}
SAMPLE = ["broadcasting", "add at indices", "contraction", "softmax", "row tanh", "row pow"]


def on_device(names):
    return [pytest.param(name, marks=[] if name in SAMPLE else pytest.mark.full) for name in names]


@pytest.mark.parametrize("name", CASES)
def test_in_numpy(name):
    """Both as written and as the optimiser leaves it."""
    outputs = CASES[name].outputs()
    for form in (outputs, simplify(outputs, frozenset())):
        CASES[name].check(symcl.function([], form, device="numpy")())


@pytest.mark.parametrize("name", on_device(CASES))
def test_on_the_device(name):
    CASES[name].check(symcl.function([], CASES[name].outputs())())


@pytest.mark.parametrize("name", CASES)
def test_with_verify_grad(name):
    # verify_grad marks axes of extent 1 as broadcastable, so this also tries those patterns.
    assert verify_grad(CASES[name].ours, CASES[name].points, mode=symcl.Mode(linker="py")) is None


def test_narrow_casts_pass_the_gradient_on():
    x = symcl.shared(np.array([1.5, -2]))
    gradients = [grad((x.astype(dtype) ** 2).sum(), x) for dtype in ("float16", "float32")]
    assert [g.tolist() for g in symcl.function([], gradients)()] == [[3, -4], [3, -4]]


def test_an_order_has_no_gradient():
    order = T.dvector()
    with pytest.raises(NullTypeGradError, match="not implemented"):
        grad(elementwise("jv", order, T.dmatrix()).sum(), order)


def test_every_row_has_a_case():
    assert set(FUNCTIONS) - set(ROWS) <= CHECKED_ELSEWHERE


def test_every_primitive_has_a_case():
    met = {type(node.op) for case in PRIMITIVES.values() for node in toposort(case.outputs())}
    pending, missing = [Primitive], set()
    while pending:
        for kind in pending.pop().__subclasses__():
            pending.append(kind)
            if kind.__module__.startswith("symcl.graph.") and not kind.__name__.startswith("_") and kind not in met:
                missing.add(kind.__name__)
    assert missing == {"AlongAxis"}  # which is only a base class
