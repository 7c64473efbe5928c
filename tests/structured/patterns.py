"""Arrays whose structure random numbers lack, and the judge of what is computed from them."""

import numpy as np

BOUND = 1e-4  # of the sum of a result's terms' sizes


def _normal(random, shape):
    return random.standard_normal(shape)


def _holes(random, shape):
    """Ones with a block of zeros, as in a masked image. Only the last two axes are cut, if there are two."""
    values = np.ones(shape)
    values[(..., *(slice(n // 6, n // 6 + n // 2) for n in shape[-2:]))] = 0
    return values


def _planted(*numbers):
    def pattern(random, shape):
        values = _normal(random, shape)
        values.flat[random.integers(values.size, size=len(numbers))] = numbers
        return values

    return pattern


def _decades(random, shape):
    return _normal(random, shape) * 10 ** random.uniform(-6, 6, shape)


def _slopes(random, shape):
    """Twelve decades again, but along each axis in order, so that neighbours are alike and whole rows are small."""
    exponents = sum(np.ix_(*(np.linspace(-6, 6, n) / len(shape) for n in shape)))
    return _normal(random, shape) * 10**exponents


def _absorbing(random, shape):
    """Each line starts with a number beside which all the others round to nothing, though their sum does not."""
    values = np.full(shape, 0.9 * 2**-24)
    for axis in range(len(shape)):
        values[(slice(None),) * axis + (0,)] = 1
    return values


PATTERNS = {
    "normal": _normal,
    "holes": _holes,
    "outliers": _planted(1e6, -1e6),
    "nan": _planted(np.nan),
    "infinities": _planted(np.inf, -np.inf),
    "decades": _decades,
    "slopes": _slopes,
    "constant": lambda random, shape: np.full(shape, 0.1),
    "ones": lambda random, shape: np.ones(shape),
    "absorbing": _absorbing,
    "sparse": lambda random, shape: _normal(random, shape) * (random.random(shape) < 0.1),
}
# For the two operands of a matmul. Every pattern comes on each side.
PAIRS = [
    ("holes", "ones"),
    ("outliers", "sparse"),
    ("nan", "normal"),
    ("infinities", "holes"),
    ("decades", "decades"),
    ("slopes", "outliers"),
    ("sparse", "slopes"),
    ("constant", "constant"),
    ("absorbing", "ones"),
    ("ones", "absorbing"),
    ("normal", "nan"),
    ("normal", "infinities"),
]


def array(name, shape, dtype="float32"):
    """The same numbers whenever it is asked for."""
    return PATTERNS[name](np.random.default_rng([len(name), *shape]), shape).astype(dtype)


def extremes(dtype, shape, seed=0):
    """Integers at and near the ends of their range, and a few small ones."""
    limits = np.iinfo(dtype)
    choices = [limits.min, limits.min + 1, limits.max, limits.max - 1, limits.max // 2 + 1, 0, 1, 3, -1, -2]
    return np.random.default_rng(seed).choice(np.array([n for n in choices if n >= limits.min], dtype), shape)


def assert_within(got, exact, allowed, name):
    """Each finite element is within its own allowance, and the others are the same infinity or NaN."""
    assert got.shape == exact.shape, name
    with np.errstate(invalid="ignore"):
        right = np.where(
            np.isfinite(exact), np.abs(got - exact) <= allowed, (got == exact) | (np.isnan(got) & np.isnan(exact))
        )
    if not right.all():
        place = tuple(np.argwhere(~right)[0].tolist())
        allowance = np.broadcast_to(allowed, exact.shape)[place]
        raise AssertionError(
            f"{name}: {np.sum(~right)} wrong. At {place}, {got[place]} for {exact[place]} +- {allowance}"
        )


def assert_sums(function, reference, arrays, name, bound=BOUND):
    """The results are sums of terms, and within the bound of those terms' sizes. So a sum of zeros must be zero."""
    wide = [x.astype("float64") for x in arrays]
    with np.errstate(invalid="ignore"):
        wanted, sizes = reference(*wide), reference(*map(np.abs, wide))
    for number, (got, exact, size) in enumerate(zip(function(*arrays), wanted, sizes, strict=True)):
        assert_within(got, np.asarray(exact), bound * np.asarray(size), f"{name}, output {number}")
