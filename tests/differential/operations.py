"""The steps that a random graph grows by. Each takes the graph and one of its variables, and gives a new variable."""

import numpy as np

import symcl
import symcl.tensor as T
from symcl.graph.ops.assertions import asserted
from symcl.graph.ops.elementwise import elementwise
from symcl.ifelse import ifelse
from symcl.tensor.signal.pool import pool_2d
from symcl.tensor.xlogx import xlogx, xlogy0

OPERATIONS = {}  # each with its weight, and whether it keeps short numbers exact


class Unsuitable(Exception):
    """The step cannot be applied to this variable."""


def step(weight, exact=True):
    def register(function):
        OPERATIONS[function] = (weight, exact)
        return function

    return register


def require(condition):
    if not condition:
        raise Unsuitable


def is_float(x):
    return x.dtype.startswith("float")


def axis_of(g, x):
    require(x.ndim)
    return g.random.randrange(x.ndim)


def axes_of(g, x):
    return None if g.chance(0.15) or not x.ndim else sorted(g.random.sample(range(x.ndim), g.random.randint(1, x.ndim)))


def partner(g, x, dtype=None):
    """Something that broadcasts against x."""
    skipped = g.random.randint(0, x.ndim) if g.chance(0.25) else 0
    ones = [g.chance(0.2) for _ in range(x.ndim)]
    shapes = [tuple(1 if one else n for one, n in zip(ones, shape))[skipped:] for shape in g.shapes(x)]
    return g.operand(shapes, dtype or (x.dtype if g.chance(0.8) else None))


def resized(g, x, axis, extents):
    return [(*shape[:axis], n, *shape[axis + 1 :]) for shape, n in zip(g.shapes(x), extents)]


def positions(g, x, axis, shapes):
    """A new input of valid indices into an axis."""
    extents, dtype = [shape[axis] for shape in g.shapes(x)], g.random.choice(["int32", "int64", "int8", "uint16"])
    require(min(extents) > 0)
    ranges = [(max(-n, np.iinfo(dtype).min), min(n, np.iinfo(dtype).max)) for n in extents]
    return g.given([g.numbers.integers(*limits, shape, dtype) for limits, shape in zip(ranges, shapes)])


_SMOOTH = ["exp", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "inv", "erf", "erfc", "tanh", "tanh"]
_SMOOTH += [arc + name + h for arc in ("", "arc") for name in ("sin", "cos", "tan") for h in ("", "h")]
_ACTIVATIONS = ["sigmoid", "softplus", "elu", "gelu", "silu", "softsign", "hard_sigmoid"]


@step(8, exact=False)
def smooth(g, x):
    name = g.random.choice(_SMOOTH + _ACTIVATIONS)
    if name.startswith(("log", "sqrt", "inv", "arccosh")) and g.chance(0.8):
        x = abs(x) + 2
    return getattr(T.nnet if name in _ACTIVATIONS else T, name)(x)


@step(1, exact=False)
def special(g, x):
    require(x.dtype in ("float32", "float64") and not g.has_specials and not g.kind.large)
    choices = [T.gamma, T.gammaln, T.psi, T.tri_gamma, T.erfcx, T.i0, T.j1]
    choices += [lambda x: elementwise("log_erfc", x), lambda x: elementwise("inv_erfcx", x)]
    choices += [lambda x: elementwise("gamma_density", 3, x), lambda x: T.gammal(3, x), lambda x: T.gammau(3, x)]
    choices += [lambda x: T.erfinv(x / 8), lambda x: T.erfcinv(x / 8)]
    choices += [lambda x: T.gammainc(3, x), lambda x: T.gammaincc(3, x), xlogx, lambda y: xlogy0(x, y)]
    return g.random.choice(choices)(T.tanh(x) + 4)


@step(1)
def sample(g, x):
    if is_float(x):
        require(x in g.exact and not g.has_specials and not g.kind.large)
        return elementwise("count_quantile", (x % 1 + 0.0625) * 0.875, 2.5, 0)
    if g.chance(0.5):  # from few keys, since rounding may decide a close call between accepting and rejecting
        name, *fixed = g.random.choice([("poisson_count", 9, 2**62), ("binomial_count", 50, 2**62, 0)])
        return elementwise(name, x & 15, *fixed)
    return elementwise(g.random.choice(["philox_low", "philox_high", "scale_bits"]), x, partner(g, x, x.dtype), 12345)


@step(4)
def unary(g, x):
    choices = [T.neg, T.abs_, T.sqr, T.invert, lambda x: T.clip(x, -1, 1)]
    return g.random.choice([*choices, lambda x: T.nnet.relu(x, grad_at_zero=g.random.choice([0, 0.5, 1]))])(x)


@step(0.7)
def annotate(g, x):
    choices = [T.tensor_copy, symcl.gradient.zero_grad, lambda x: symcl.gradient.grad_scale(x, 2)]
    choices += [lambda x: symcl.gradient.grad_clip(x, -1, 1), lambda x: T.specify_shape(x, x.shape)]
    choices += [lambda x: asserted(x, ~(x < x), ValueError, "A number is less than itself.")]
    return g.random.choice(choices)(x)


@step(12)
def arithmetic(g, x):
    y = g.random.choice([2, -1, 0.5, 3]) if g.chance(0.15) else partner(g, x)
    return g.random.choice([T.add, T.add, T.sub, T.mul, T.mul, T.maximum, T.minimum])(*g.random.sample([x, y], 2))


@step(2, exact=False)
def quotient(g, x):
    y = partner(g, x)
    return g.random.choice([T.true_div, T.true_div, T.arctan2, lambda x, y: T.pow(y, x)])(x, abs(y) + 1)


@step(4)
def stepped(g, x):
    y = partner(g, x)
    require({x, y} <= g.exact)
    if g.chance(0.3):
        rounding = [T.floor, T.ceil, T.trunc, T.round_half_to_even, T.round_half_away_from_zero]
        return g.random.choice([*rounding, T.sgn, T.isnan, T.isinf])(x)
    require(is_float(x) == is_float(y))
    function = g.random.choice([T.lt, T.le, T.gt, T.ge, T.eq, T.neq, T.int_div, T.mod])
    if function in (T.int_div, T.mod) and not is_float(x) and not all(value.all() for value in g.values[y]):
        return T.switch(y, function(x, y), x)
    return function(x, y)


@step(4)
def bitwise(g, x):
    require(not is_float(x))
    return g.random.choice([T.and_, T.or_, T.xor, T.left_shift, T.right_shift, T.pow])(x, partner(g, x, x.dtype))


@step(3)
def switch(g, x):
    condition = partner(g, x)
    require(condition in g.exact)
    return T.switch(condition > 0, *g.random.sample([x, partner(g, x)], 2))


@step(3)
def cast(g, x):
    dtype = g.dtype()
    if is_float(x) and not dtype.startswith("float"):
        require(x in g.exact)
        # A float that does not fit an integer has no defined value.
        require(dtype == "bool" or all(((v > -100 * (dtype[0] == "i")) & (v < 100)).all() for v in g.values[x]))
    return x.astype(dtype)


@step(7)
def dimshuffle(g, x):
    order = [axis for axis in range(x.ndim) if not (x.broadcastable[axis] and g.chance(0.5))] + ["x"] * g.chance(0.25)
    return x.dimshuffle(g.random.sample(order, len(order)))


@step(6)
def reshape(g, x):
    axis, shape = axis_of(g, x), list(x.shape)
    if g.chance(0.45):
        factor = g.random.choice([2, 2, 3, 4, 8])
        return x.reshape([*shape[:axis], *g.random.sample([factor, -1], 2), *shape[axis + 1 :]])
    if g.chance(0.4):
        return x.reshape(g.random.sample(shape, x.ndim))
    return x.reshape([*shape[:axis], -1, *shape[axis + 2 :]]) if g.chance(0.7) else x.flatten()


def slices(g, x):
    def bound(axis):
        if g.chance(0.1):
            return g.given([np.int32(g.random.randint(0, 4)) for _ in range(g.kind.calls)])
        return g.random.choice([None, None, None, None, 1, 2, 3, 4, -1, -2, -5, 8, 20, x.shape[axis] // 2])

    def part(axis):
        if g.chance(0.1):
            return g.random.choice([0, 1, -1])
        return slice(bound(axis), bound(axis), g.random.choice([1, 1, 1, -1, 2, 3, -2, 8]))

    require(x.ndim)
    return tuple(part(axis) if g.chance(0.6) else slice(None) for axis in range(x.ndim))


def selection(g, x):
    axis, count = axis_of(g, x), g.extent()
    shapes = [(n, 2) for n in count] if g.chance(0.2) else [(n,) for n in count]
    before = (slice(None),) * axis
    if axis + 1 < x.ndim and g.chance(0.25):
        return (*before, T.arange(x.shape[axis]), positions(g, x, axis + 1, [(s[axis],) for s in g.shapes(x)]))
    if axis + 1 < x.ndim and g.chance(0.3):
        return (*before, positions(g, x, axis, shapes), positions(g, x, axis + 1, shapes))
    if g.chance(0.15):
        return (*before, T.arange(x.shape[axis])[:: g.random.choice([-1, 2])] - g.random.choice([0, 1]))
    return (*before, positions(g, x, axis, [()] * g.kind.calls if g.chance(0.15) else shapes))


def write(g, region):
    g.values[region] = g.evaluate(region)
    values = partner(g, region, region.dtype)
    del g.values[region]
    return g.random.choice([T.set_subtensor, T.inc_subtensor])(region, values)


@step(8)
def take_slices(g, x):
    return x[slices(g, x)]


@step(3)
def write_slices(g, x):
    return write(g, x[slices(g, x)])


@step(3)
def gather(g, x):
    return x[selection(g, x)]


@step(2)
def scatter(g, x):
    return write(g, x[selection(g, x)])


@step(0.5)
def mask(g, x):
    require(x in g.exact and x.ndim)
    return x[x > 0]


@step(4)
def join(g, x):
    axis = axis_of(g, x)
    others = [g.operand(resized(g, x, axis, g.extent()), x.dtype) for _ in range(g.random.choice([1, 1, 1, 2, 9]))]
    pieces = [x, *others] + [x] * g.chance(0.3)
    return T.concatenate(g.random.sample(pieces, len(pieces)), axis)


@step(4)
def rearrange(g, x):
    axis, count = axis_of(g, x), g.random.randint(1, 3)
    choices = [
        lambda: T.roll(x, g.random.randint(-4, 4), axis),
        lambda: T.repeat(x, count, axis),
        lambda: T.tile(x, [count if a == axis else 1 for a in range(x.ndim)]),
        lambda: T.pad(x, [(count, g.random.randint(0, 2)) if a == axis else (0, 0) for a in range(x.ndim)]),
        lambda: T.stack([x, g.operand(g.shapes(x), x.dtype)], axis),
        lambda: T.stack([x.flatten()[-1], x.max(), x.shape[axis].astype(x.dtype)]),
        lambda: T.alloc(x, count, *x.shape),
        lambda: T.diagonal(x, count - 2),
        lambda: T.tril(x, count - 2),
        lambda: x + T.arange(x.shape[-1]).astype(x.dtype),
        lambda: x * (x.shape[axis] % 5).astype(x.dtype),
    ]
    return g.random.choice(choices)()


@step(9)
def reduce(g, x):
    function = g.random.choice([T.sum, T.sum, T.sum, T.max, T.min, T.any, T.all, T.argmax, T.argmin])
    require(function in (T.sum, T.max, T.min) or x in g.exact)
    return function(x, axes_of(g, x), keepdims=g.chance(0.4))


@step(3, exact=False)
def average(g, x):
    function = g.random.choice([T.mean, T.mean, T.var, T.var, T.prod])
    require(function is not T.prod or g.values[x][0].size < 100)
    return function(x, axes_of(g, x), keepdims=g.chance(0.4))


@step(4, exact=False)
def normalise(g, x):
    require(is_float(x))
    axis, axes = axis_of(g, x), axes_of(g, x)
    choices = [
        lambda: T.nnet.softmax(x, axis=axis),
        lambda: T.nnet.logsoftmax(x, axis=axis),
        lambda: (x - x.mean(axes, keepdims=True)) / T.sqrt(x.var(axes, keepdims=True) + 1),
        lambda: x - x.max(axes, keepdims=True),
        lambda: T.log(T.exp(x).sum(axes)),
        lambda: T.nnet.bn.layer_norm(x, epsilon=0.5),
    ]
    return g.random.choice(choices)()


@step(1.5)
def running(g, x):
    axis = axis_of(g, x)
    return T.cumprod(x, axis) if g.chance(0.3) and g.shapes(x)[0][axis] < 10 else T.cumsum(x, axis)


@step(1.5)
def sort(g, x):
    require(x in g.exact)
    axis = axis_of(g, x)
    if x.ndim == 1 and g.chance(0.3):
        return T.extra_ops.searchsorted(T.sort(x), partner(g, x, x.dtype), g.random.choice(["left", "right"]))
    return g.random.choice([T.sort, T.sort, T.argsort, lambda x, axis: T.topk(x, 2, axis)])(x, axis)


@step(7)
def matmul(g, x):
    axis, extents = axis_of(g, x), g.extent()
    if x.ndim >= 3 and g.chance(0.4):
        return x @ g.operand([(*s[:-2], s[-1], n) for s, n in zip(g.shapes(x), extents)], x.dtype)
    if x.ndim >= 2 and g.chance(0.25):
        axes = g.random.sample(range(x.ndim), g.random.randint(1, x.ndim - 1))
        return T.tensordot(x, g.operand(g.shapes(x), x.dtype), [axes, axes])
    other = g.operand([(s[axis], n) for s, n in zip(g.shapes(x), extents)], x.dtype)
    return T.tensordot(x, other, [[axis], [0]]) if g.chance(0.6) else T.tensordot(other, x, [[0], [axis]])


def as_images(g, x):
    require(is_float(x) and 2 <= x.ndim <= 4)
    return T.shape_padleft(x, 4 - x.ndim), g.shapes(x)[0][-3] if x.ndim > 2 else 1


@step(5)
def convolution(g, x):
    (images, channels), pick = as_images(g, x), g.random.choice
    groups = pick([1, 1, 1, 2, channels])
    require(channels and channels % groups == 0 and not g.has_specials)  # BLAS may take 0 times infinity for 0
    shape = (groups * pick([1, 2, 3, 8]), channels // groups, pick([1, 2, 3, 3]), pick([1, 2, 3, 5]))
    return T.nnet.conv2d(
        images,
        g.operand([shape] * g.kind.calls, x.dtype),
        border_mode=pick(["valid", "half", "full", (2, 1)]),
        subsample=(pick([1, 1, 2, 3]), pick([1, 1, 2])),
        filter_dilation=(pick([1, 1, 1, 2]), pick([1, 1, 1, 3])),
        filter_flip=g.chance(0.5),
        num_groups=groups,
    )


@step(3, exact=False)
def pool(g, x):
    (images, _), pick = as_images(g, x), g.random.choice
    size, stride = (pick([1, 2, 3, 7]), pick([2, 3, 6])), pick([None, (1, 1), (2, 2), (3, 2)])
    mode = pick(["max", "max", "sum", "average_inc_pad", "average_exc_pad"])
    ties = {"ties": "first"} if mode == "max" and x in g.exact and g.chance(0.5) else {}
    pad = pick([(0, 0), (0, 0), (0, 1), (1, 1)])
    return pool_2d(images, size, pad != (0, 0) or g.chance(0.5), stride, pad, mode, **ties)


@step(1.5, exact=False)
def loop(g, x):
    require(x.dtype in ("float32", "float64") and x.ndim and g.shapes(x)[0][0] < 70 and not g.has_specials)
    rows = [shape[1:] for shape in g.shapes(x)]
    start, scale = g.operand(rows, x.dtype), g.operand(rows, x.dtype)
    mixes = x.ndim > 1 and g.chance(0.5)
    weights = g.new([(row[-1], row[-1]) for row in rows], x.dtype) / 64 if mixes else None

    def body(row, state):
        new = T.tanh(row + (state @ weights if mixes else state / 2))
        return T.patternbroadcast(new, state.broadcastable), (new * scale).sum()

    (states, sums), _ = symcl.scan(body, x, [start, None], go_backwards=g.chance(0.3))
    return g.random.choice([states, states, states[-1], sums])


def random_formula(g, values):
    """A bounded function of some of the values, which all have one shape."""
    pool = list(values)
    for _ in range(g.random.randint(0, 3)):
        a, b = g.random.choice(pool), g.random.choice(pool)
        choices = [a + b, a * b / 4, T.sin(a), a - b.mean(), T.nnet.sigmoid(a) * b]
        choices += [a[::-1] + b, T.dot(a, T.outer(b[0], b[0]) / 512) if a.ndim == 2 else -a] if a.ndim else []
        pool.append(g.random.choice(choices))
    return T.patternbroadcast(T.sin(pool[-1] / 2 + g.random.choice(pool) / 4), values[0].broadcastable)


@step(1, exact=False)
def tangled_loop(g, x):
    """Several sequences and states, with taps, an early stop or an inner loop, for the loop passes to take apart."""
    require(x.dtype in ("float32", "float64") and x.ndim and not g.has_specials and not g.kind.large)
    require(all(2 < shape[0] < 40 and 0 not in shape for shape in g.shapes(x)))
    x, rows, pick = T.unbroadcast(x, *range(x.ndim)), [shape[1:] for shape in g.shapes(x)], g.random.choice

    def operand(shapes):
        y = g.operand(shapes, x.dtype)
        return T.unbroadcast(y, *range(y.ndim))

    deep = {"initial": operand([(2, *row) for row in rows]), "taps": pick([[-2, -1], [-2]])}
    states = [pick([operand(rows), operand(rows), deep, None]) for _ in range(g.random.randint(1, 3))]
    sequences = [pick([x, x, {"input": x, "taps": [-1, 0]}])] + [x[::-1]] * g.chance(0.3)
    stops, nests = g.chance(0.15), g.chance(0.15)

    def body(*values):
        if nests:
            inner, _ = symcl.scan(lambda *both: random_formula(g, both), None, values[-1], values[0], n_steps=2)
            values = (*values, inner[-1])
        results = [random_formula(g, values) for _ in states]
        return (results, symcl.until(values[0].flatten()[0] > 1.01)) if stops else results

    options = {"go_backwards": g.chance(0.2), "return_list": True}
    histories, _ = symcl.scan(body, sequences, states, [operand(rows)], **options)
    return sum(pick([history, history[-1], history.sum(0), history[-2:].sum(0)]) for history in histories)


@step(0.7)
def branch(g, x):
    condition = g.new([()] * g.kind.calls, "bool")
    return ifelse(condition, x * x, g.operand(g.shapes(x), x.dtype))
