"""Every draw of the random streams, in every dtype, against SciPy. The seeds are fixed."""

import math
from fractions import Fraction

import numpy as np
import pytest
from distributions import (
    FLOATS,
    INTEGERS,
    assert_continuous,
    assert_discrete,
    assert_equally_likely,
    assert_fits,
    assert_last_digits_are_even,
    float16_unless_full,
    sizes,
)
from scipy import special, stats
from support.targets import device_for
from support.torch_reference import evaluate

import symcl
import symcl.tensor as T
from symcl.graph.ops.assertions import Assert
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.scalar.discrete_draws import stair_width
from symcl.graph.traversal import toposort
from symcl.tensor.shared_randomstreams import MRG_RandomStreams as MRG
from symcl.tensor.shared_randomstreams import RandomStreams as RS
from symcl.tensor.shared_randomstreams import _sampling

CHANCES = np.array([0.125, 0, 0.5, 0.375, 0])


def without_float64():
    return "numpy" if symcl.get_device().name == "numpy" else device_for("small")


@sizes
@pytest.mark.parametrize("dtype", FLOATS)
def test_continuous_distributions(dtype, size):
    r, m, shape = RS(1), MRG(2), (size,)
    cases = [
        (r.uniform(shape, dtype=dtype), stats.uniform()),
        (m.uniform(shape, -2, 3, dtype=dtype), stats.uniform(-2, 5)),
        (r.normal(shape, 1, 3, dtype=dtype), stats.norm(1, 3)),
        (m.normal(shape, -1, 0.25, dtype=dtype), stats.norm(-1, 0.25)),
        (m.normal(shape, 1, 3, dtype=dtype, truncate=True), stats.truncnorm(-2, 2, 1, 3)),
        (m.truncated_normal(shape, dtype=dtype), stats.truncnorm(-2, 2, scale=1 / stats.truncnorm(-2, 2).std())),
    ]
    function = symcl.function([], [draw for draw, _ in cases])
    first, second = function(), function()
    for number, (sample, (_, law)) in enumerate(zip(first, cases)):
        assert sample.dtype == dtype
        assert_continuous(sample, law, number, rounded_down=number < 2 and dtype == "float16")
    assert first[0].min() > 0 and first[0].max() < 1
    # Draws, calls and neighbouring elements are all uncorrelated.
    correlations = np.corrcoef([*first, *second, np.roll(first[0], 1), np.roll(second[2], 1)])
    assert np.abs(correlations - np.eye(14)).max() < 4.5 / size**0.5


@pytest.mark.parametrize("dtype", FLOATS)
def test_uniform_keeps_to_its_range(dtype):
    low, high = T.scalar(dtype=dtype), T.scalar(dtype=dtype)
    function, most = symcl.function([low, high], RS(1).uniform((60_000,), low, high, dtype=dtype)), np.finfo(dtype).max
    kind, base = np.dtype(dtype).type, 2.0 ** np.finfo(dtype).nmant
    for start in (base, -base - 4):  # only four floats lie in these ranges
        assert_equally_likely(function(kind(start), kind(start + 4)), int(start), int(start) + 3)
    assert function(kind(1000), kind(1001)).max() < 1001
    assert_continuous(function(-most, most) / np.float64(most), stats.uniform(-1, 2))
    assert set(function(kind(3), kind(3))) == {3}


def test_uniform_keeps_above_a_bound_that_its_dtype_lacks():
    sample = RS(1).uniform((1000,), 0.1, 0.101, dtype="float16").eval().astype("float64")
    assert sample.min() >= 0.1 and sample.max() < 0.101


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_extreme_bits_reach_far_into_the_tails(dtype, monkeypatch):
    bits = symcl.shared(np.array([0, 2**63, 2**64 - 1], "uint64"))
    monkeypatch.setattr(_sampling, "random_bits", lambda *_: bits)
    draws = [_sampling.standard_normal, _sampling.standard_exponential, _sampling.standard_cauchy]
    chances = [
        T.constant(1e-18, dtype="float64"),
        symcl.shared(np.array(1e-18, dtype)),
        symcl.shared(np.ones((), dtype)),
    ]
    normal, exponential, cauchy, *trials = evaluate(
        *(draw(None, None, dtype) for draw in draws), *(_sampling.bernoulli(None, None, p) for p in chances)
    )
    assert np.isfinite([normal, exponential, cauchy]).all()
    assert stats.norm.sf(normal[0]) < 1e-18 and stats.expon.sf(exponential[0]) < 1e-18 and 0 < exponential[1] < 1e-18
    assert stats.cauchy.cdf(cauchy[0]) < 1e-18 and stats.cauchy.sf(cauchy[1]) < 1e-18
    assert np.array(trials).tolist() == [[True, False, False], [True, False, False], [True, True, True]]


@sizes
def test_integers_over_the_whole_of_each_dtype(size):
    r, ranges = RS(2), [(dtype, np.iinfo(dtype).min, np.iinfo(dtype).max) for dtype in INTEGERS]
    ranges += [("bool", 0, 1), ("float16", -2048, 2048), ("float32", 5, 2**24), ("float64", -2, 2)]
    ranges += [("int64", -(2**63), 2**62), ("uint64", 2**61, 2**61 + 3 * 2**62), ("int64", 7, 7)]
    samples = evaluate(*(r.random_integers((size,), low, high, dtype=dtype) for dtype, low, high in ranges))
    for sample, (dtype, low, high) in zip(samples, ranges):
        assert sample.dtype == dtype
        assert_equally_likely(sample, low, high, dtype)


def test_bits_are_scaled_exactly():
    words = np.random.default_rng(0).integers(0, 2**64, (3, 300), "uint64")
    words[:, :27] = np.array(np.meshgrid(*[np.array([0, 1, 2**64 - 1], "uint64")] * 3)).reshape(3, -1)
    right = [(high << 64 | low) * (span or 2**64) >> 128 for high, low, span in zip(*words.tolist())]
    assert elementwise("scale_bits", *map(symcl.shared, words)).eval().tolist() == right


@sizes
def test_counts_follow_their_laws_without_float64(size):
    n, p = T.lscalar(), T.fscalar()
    with symcl.change_flags(floatX="float32"):
        binomial = symcl.function([n, p], MRG(3).binomial((size,), n, p), device=without_float64())
        poisson = symcl.function([p], RS(3).poisson((size,), p), device=without_float64())
    small = [(1, 0.3), (2, 0.5), (5, 0.5), (20, 0.9), (1000, 0.01), (10**9, 1e-8), (2**62, 1e-18), (70, 1 - 2**-7)]
    for trials, chance in [*small, (20_000, 0.4), (10**5, 0.7), (10**11, 0.3)]:
        law = stats.binom(trials, float(np.float32(chance))) if trials < 2**53 else stats.poisson(trials * chance)
        assert_discrete(binomial(trials, np.float32(chance)), law, (trials, chance))
    for trials, chance, only in [(0, 0.5, 0), (7, 0, 0), (7, 1, 7), (2**63 - 1, 1, 2**63 - 1)]:
        assert set(binomial(trials, np.float32(chance))) == {only}
    for mean in [0.001, 0.07, 1, 2.5, 3.99, 30, 4100, 2**24, 2**30]:
        assert_discrete(poisson(np.float32(mean)), stats.poisson(mean), mean)
    assert not poisson(np.float32(0)).any()


@sizes
def test_huge_counts_have_every_digit(size):
    """These are normal to within 1e-7. Rounding their parameters to float32 would move them by many deviations."""
    with symcl.change_flags(floatX="float32"):
        r, n = RS(4), 2**63 - 25
        cases = [(r.poisson((size,), mean), mean, mean) for mean in (10**15 + 1, 2**62 - 12345, 1.1e16)]
        cases += [(r.binomial((size,), n, p), n * Fraction(p), n * p * (1 - p)) for p in (0.3, 1 - 1e-4)]
        samples = symcl.function([], [draw for draw, *_ in cases], device=without_float64())()
    for sample, (_, mean, variance) in zip(samples, cases):
        assert_continuous((sample - int(mean)) / math.sqrt(variance), stats.norm(), mean)
        assert_last_digits_are_even(sample, mean)


def test_the_envelope_of_counts_lies_above_their_probabilities():
    def assert_halves(log_weight, mode, variance):
        width = stair_width(variance.astype("float32")).astype("int64")
        for k in (mode + width, mode - 1 - width):
            assert (log_weight(k) <= log_weight(mode) - math.log(2) + 1e-9).all()

    mean = np.r_[np.geomspace(1e-9, 1e9, 5000), np.arange(1, 3000) - 1e-9]
    assert_halves(stats.poisson(mean).logpmf, np.floor(mean), mean)
    n, p = np.meshgrid(np.r_[1:150, 1000, 10**6], np.linspace(1e-4, 0.5, 4000))
    assert_halves(stats.binom(n, p).logpmf, np.floor((n + 1) * p), n * p * (1 - p))


@pytest.mark.parametrize(
    "dtypes", [("bool", "int8", "float16"), pytest.param(INTEGERS + FLOATS, marks=pytest.mark.full)]
)
def test_discrete_draws_in_each_dtype(dtypes):
    r, m, size, cases = RS(5), MRG(5), 20_000, []
    rows = np.tile(CHANCES, (size, 1))
    for dtype in dtypes:
        cases += [(stream.binomial((size,), p=0.3, dtype=dtype), stats.bernoulli(0.3)) for stream in (r, m)]
        cases.append((m.multinomial(pvals=symcl.shared(rows), dtype=dtype)[:, 2], stats.bernoulli(0.5)))
        if dtype != "bool":
            categories = stats.rv_discrete(values=(range(5), CHANCES))
            cases += [
                (r.binomial((size,), 100, 0.9, dtype=dtype), stats.binom(100, 0.9)),
                (r.poisson((size,), 60, dtype=dtype), stats.poisson(60)),
                (r.choice((size,), 5, p=CHANCES, dtype=dtype), categories),
                (m.choice(1, p=symcl.shared(rows), dtype=dtype), categories),
                (r.permutation((size,), 3, dtype=dtype)[:, 1], stats.randint(0, 3)),
            ]
    for number, (sample, (draw, law)) in enumerate(zip(evaluate(*(draw for draw, _ in cases)), cases)):
        assert sample.dtype == draw.dtype
        assert_discrete(sample, law, number)


def test_small_chances_are_not_rounded_to_the_samples_dtype():
    size, r = 2_000_000, RS(6)
    with symcl.change_flags(floatX="float16"):
        chances = [2e-4, 1 - 1e-4, symcl.shared(np.float16(1e-4))]
        totals = evaluate(*(r.binomial((size,), p=p, dtype="float16").sum(dtype="float32") for p in chances))
    for total, p in zip(totals, [2e-4, 1 - 1e-4, 1e-4]):
        assert stats.binomtest(int(total), size, p).pvalue > 1e-4


@sizes
def test_choice_among_ten_million_equal_classes(size):
    classes, r = 10_000_000, RS(7)
    with symcl.change_flags(floatX="float32"):
        weights = T.ones((classes,)) * symcl.shared(np.float32(1e-7))
        for sample in evaluate(r.choice((size,), classes, p=weights), r.choice((size,), classes)):
            assert_equally_likely(sample, 0, classes - 1)
            # A table too coarse for its classes favours some of them, which then repeat too often.
            pairs = special.comb(np.bincount(sample), 2).sum()
            assert abs(pairs - (expected := size * (size - 1) / 2 / classes)) < 4.5 * expected**0.5


@float16_unless_full
def test_weights_of_any_dtype_and_scale(dtype):
    m, weights, limits = MRG(8), T.matrix(dtype=dtype), np.finfo(dtype)
    draws = [m.choice(1, p=weights), m.choice(50, p=weights), m.choice(2, replace=False, p=weights)]
    function = symcl.function([weights], draws)
    for scale in (limits.max, limits.tiny * 4):
        single, several, pairs = function(np.tile((CHANCES * 2 * float(scale)).astype(dtype), (8000, 1)))
        assert_fits(np.bincount(single.ravel(), minlength=5), CHANCES)
        assert_fits(
            np.bincount(several[:, ::2].ravel() * 5 + several[:, 1::2].ravel(), minlength=25),
            np.outer(CHANCES, CHANCES),
        )
        assert_fits(
            np.bincount(pairs @ [5, 1], minlength=25), np.outer(CHANCES / (1 - CHANCES), CHANCES) * (1 - np.eye(5))
        )
    for sample in function(np.ones((200, 5000), dtype)):
        assert abs(sample.mean() - 2500) < 4.5 * 5000 / (12 * sample.size) ** 0.5


@pytest.mark.full
def test_a_long_weighted_order_does_not_favour_the_first_of_equal_keys():
    size = 1_000_000
    with symcl.change_flags(floatX="float32"):
        order = RS(9).choice((size,), size, False, symcl.shared(np.full(size, 1e30, "float32"))).eval()
    assert abs((np.diff(order) > 0).sum() - size / 2) < 4.5 * (size / 12) ** 0.5


@sizes
def test_multinomial_counts_of_any_number_of_trials(size):
    n, p, size = T.lvector(), T.fvector(), size // 20
    function = symcl.function([n, p], RS(10).multinomial(None, n, p))
    for trials, chances in [(3, CHANCES), (1000, CHANCES), (10**9, np.arange(5) / 10)]:
        sample = function(np.full(size, trials), chances.astype("float32"))
        assert (sample.sum(1) == trials).all()
        for column in ([0], [-2], [1, 2], [0, -1]):
            assert_discrete(sample[:, column].sum(1), stats.binom(trials, chances[column].sum()), (trials, column))


@pytest.mark.parametrize("trials", [20, 100])
@pytest.mark.parametrize("device", ["numpy", pytest.param(None, marks=pytest.mark.full)])
def test_multinomial_broadcasts_its_rows(trials, device):
    draws = [RS(11).multinomial((3000, 2), trials, [[0.25, 0.75], [1, 0]]), RS(11).multinomial(n=trials, pvals=[1])]
    rows, only = symcl.function([], draws, device=device)()
    assert_discrete(rows[:, 0, 0], stats.binom(trials, 0.25))
    assert (rows[:, 1] == [trials, 0]).all() and only.tolist() == [trials]


BAD_WEIGHTS = [[0.5, np.nan], [0.0, 0.0], [1.5, -0.5], [np.inf, 1.0]]
BAD_PARAMETERS = [
    *((lambda p: RS(1).choice(3, 2, p=p), weights, "finite, not negative") for weights in BAD_WEIGHTS),
    (lambda p: RS(1).choice(1, 2, False, p), [0.5, np.nan], "finite, not negative"),
    (lambda p: RS(1).choice(2, 3, False, p), [0.0, 1, 0], "above 0"),
    (lambda p: MRG(1).choice(2, replace=False, p=p), [[0.5, 0.5], [0, 1]], "above 0"),
    (lambda p: MRG(1).choice(2, p=p), [[0.5, 0.5], [0, 0]], "not all 0"),
    (lambda p: MRG(1).multinomial(pvals=p), [[0.5, np.nan]], "finite"),
    (lambda p: RS(1).multinomial(n=1000, pvals=p), [0.5, -1], "not negative"),
    (lambda n: RS(1).multinomial(n=n), -1, "n must lie"),
    *((lambda p: RS(1).binomial((2,), p=p), chance, "p must lie") for chance in (-0.5, 1.5, np.nan)),
    (lambda p: MRG(1).binomial((2,), 9, p), np.nan, "p must lie"),
    (lambda n: RS(1).binomial((2,), n), -1, "n must lie"),
    *((lambda lam: RS(1).poisson((2,), lam), mean, "lam must lie") for mean in (-1.0, np.nan, np.inf)),
    (lambda std: RS(1).normal((2,), 0, std), -1.0, "std"),
    (lambda low: RS(1).random_integers((2,), low, 2), 3, "exceed"),
    (lambda high: RS(1).random_integers((2,), 0, high, dtype="int8"), 128, "int8"),
    (lambda low: RS(1).random_integers((2,), low, 2**64 - 1, dtype="uint64"), -1, "uint64"),
    (lambda n: RS(1).permutation(n=n, dtype="float16"), 3000, "float16"),
    (lambda a: RS(1).choice(2, a, dtype="uint8"), 257, "uint8"),
    (lambda a: RS(1).choice(2, a, dtype="uint8"), [3, 256], "uint8"),
]


@pytest.mark.parametrize("device", ["numpy", pytest.param(None, marks=pytest.mark.full)])
@pytest.mark.parametrize(("draw", "value", "complaint"), BAD_PARAMETERS)
def test_bad_parameters_raise_whether_known_or_computed(draw, value, complaint, device):
    for given in (value, symcl.shared(np.array(value))):
        with pytest.raises(ValueError, match=complaint):
            symcl.function([], draw(given), device=device)()


def test_a_refused_draw_changes_nothing():
    p = T.dvector()
    draw = RS(1).choice(3, np.array([4, 5]), p=p)
    function = symcl.function([p], draw)
    for weights in BAD_WEIGHTS:
        with pytest.raises(ValueError, match="finite"):
            function(weights)
    assert draw.rng.get_value()[1] == 0 and function([0, 2]).tolist() == [5, 5, 5]
    with pytest.raises(ValueError, match="too large for int8"):
        RS(1).binomial((2,), 1000, dtype="int8").eval()
    with pytest.raises(ValueError, match="finite in float16"):
        RS(1).uniform((2,), 0, 1e5, dtype="float16")


def test_known_parameters_and_dropout_need_no_check_at_the_call():
    r, m, x = RS(1), MRG(1), T.fmatrix()
    draws = [r.binomial(x.shape, p=T.constant(1) - 0.25, dtype="float32"), m.binomial(x.shape, p=T.fscalar())]
    draws += [r.normal(x.shape, std=2), r.poisson((2,), 3, dtype="int32"), r.choice(2, 2, False, [0.5, 0.5])]
    draws += [r.random_integers((2,), 1, 6, dtype="int8"), r.multinomial(n=3), m.normal(x.shape, std=x)]
    assert not [node for node in toposort(draws) if isinstance(node.op, Assert)]
