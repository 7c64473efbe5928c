"""Every random operator on `ocl`, in every dtype, against SciPy, and its errors against the CPU's."""

import numpy as np
import pytest
import torch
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
from scipy import stats
from torch.nn import functional as F

import symcl.torch  # noqa: F401

CHANCES = np.array([0.125, 0, 0.5, 0.375, 0])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def empty(size, dtype, device="ocl"):
    return torch.empty(size, dtype=getattr(torch, dtype), device=device)


def full(size, value, dtype):
    return empty(size, dtype).fill_(value)


def read(x):
    return x.cpu().numpy()


@sizes
@float16_unless_full
def test_continuous_distributions(dtype, size):
    cases = {
        "uniform_": (empty(size, dtype).uniform_(-2, 3), stats.uniform(-2, 5)),
        "rand_like": (torch.rand_like(empty(size, dtype)), stats.uniform()),
        "normal_": (empty(size, dtype).normal_(1, 3), stats.norm(1, 3)),
        "normal": (torch.normal(full(size, 2, dtype), full(1, 0.5, dtype)), stats.norm(2, 0.5)),
        "normal of means": (torch.normal(full(size, 2, dtype), 3), stats.norm(2, 3)),
        "normal of deviations": (torch.normal(2, full(size, 3, dtype)), stats.norm(2, 3)),
        "exponential_": (empty(size, dtype).exponential_(3), stats.expon(scale=1 / 3)),
        "cauchy_": (empty(size, dtype).cauchy_(1, 2), stats.cauchy(1, 2)),
        "log_normal_": (empty(size, dtype).log_normal_(1, 0.5), stats.lognorm(0.5, scale=np.e)),
    }
    for name, (sample, law) in cases.items():
        assert read(sample).dtype == dtype
        assert_continuous(read(sample), law, name, rounded_down=dtype == "float16" and law.dist.name == "uniform")
    assert read(cases["exponential_"][0]).min() > 0 and read(cases["rand_like"][0]).max() < 1


@pytest.mark.parametrize("dtype", FLOATS)
def test_uniform_never_reaches_its_upper_bound(dtype):
    base, half = 2 ** np.finfo(dtype).nmant, float(np.finfo(dtype).max) / 2
    near, few, wide = (
        empty(200_000, dtype).uniform_(*ends) for ends in [(1000, 1001), (base, base + 4), (-half, half)]
    )
    assert read(near).min() >= 1000 and read(near).max() < 1001
    assert_equally_likely(read(few), base, base + 3)
    assert_continuous(read(wide), stats.uniform(-half, 2 * half), rounded_down=dtype == "float16")


@sizes
def test_integers(size):
    cases = [(empty(size, name).random_(), 0, min(np.iinfo(name).max, 2**63 - 1)) for name in INTEGERS[:5]]
    cases += [(empty(size, name).random_(), 0, 2 ** (np.finfo(name).nmant + 1)) for name in FLOATS]
    cases += [(empty(size, name).random_(3, 100), 3, 99) for name in (*INTEGERS, *FLOATS)]
    cases += [
        (empty(size, "bool").random_(), 0, 1),
        (empty(size, "int8").random_(-128, None), -128, 127),
        (empty(size, "int64").random_(-(2**63), None), -(2**63), 2**63 - 1),
        (torch.randint(-(2**63), 2**63 - 1, (size,), device="ocl"), -(2**63), 2**63 - 2),
        (torch.randint(3 * 2**61, (size,), device="ocl"), 0, 3 * 2**61 - 1),
    ]
    for number, (sample, low, high) in enumerate(cases):
        assert_equally_likely(read(sample), low, high, number)


@pytest.mark.filterwarnings("ignore:.*out of bounds")
def test_integers_that_a_float_lacks_do_not_round_out_of_the_range():
    assert set(read(empty(1000, "float32").random_(2**24 + 1, 2**24 + 8))) == {2**24 + 2, 2**24 + 4, 2**24 + 6}


@sizes
@float16_unless_full
def test_counts(dtype, size):
    chance = full(size, 2.0**-11 * 1.25, dtype)
    cases = {
        "bernoulli_": (empty(size, dtype).bernoulli_(0.3), stats.bernoulli(0.3)),
        "bernoulli with a number": (torch.bernoulli(chance, 0.999), stats.bernoulli(0.999)),
        "bernoulli": (torch.bernoulli(chance), stats.bernoulli(2.0**-11 * 1.25)),
        "geometric_": (empty(size, dtype).geometric_(0.02), stats.geom(0.02)),
        "poisson": (torch.poisson(full(size, 3.5, dtype)), stats.poisson(3.5)),
        "dropout": (F.dropout(chance, 0.1) != 0, stats.bernoulli(0.9)),
        "rare dropout": (F.dropout(chance, 0.0007) != 0, stats.bernoulli(0.9993)),
        "channel dropout": (F.dropout1d(chance[:, None], 0.25) != 0, stats.bernoulli(0.75)),
        "alpha dropout": (F.alpha_dropout(chance, 0.25, True) > 0, stats.bernoulli(0.75)),
    }
    for name, (sample, law) in cases.items():
        assert_discrete(read(sample), law, name)


@pytest.mark.full
def test_counts_in_integers():
    size = 60_000
    trials = [empty(size, name).bernoulli_(0.3) for name in ("bool", *INTEGERS[:5])]
    waits, long_waits = (
        [empty(size, name).geometric_(0.25) for name in INTEGERS[:5]],
        empty(size, "int64").geometric_(1e-12),
    )
    for sample in trials:
        assert_discrete(read(sample), stats.bernoulli(0.3))
    for sample in waits:
        assert_discrete(read(sample), stats.geom(0.25))
    assert_continuous(read(long_waits) * 1e-12, stats.expon())
    assert_last_digits_are_even(read(long_waits))


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "n"), [("int64", 5000), ("uint8", 256), ("float16", 2049)])
def test_long_permutations(dtype, n):
    order = read(torch.randperm(n, dtype=getattr(torch, dtype), device="ocl")).astype(int)
    assert sorted(order) == list(range(n)) and abs((np.diff(order) > 0).sum() - n / 2) < 4.5 * (n / 12) ** 0.5


def test_every_permutation_is_equally_likely():
    orders = [read(torch.randperm(3, device="ocl")) for _ in range(300)]
    assert_fits(np.unique(orders, axis=0, return_counts=True)[1], np.ones(6))


@float16_unless_full
def test_multinomial(dtype):
    weights = torch.tensor(CHANCES * 2 * float(np.finfo(dtype).max)).to("ocl", getattr(torch, dtype))
    rows, equal = weights.expand(8000, 5), full((200, 32000), 1, dtype)
    samples = weights.multinomial(8000, True), rows.multinomial(1), rows.multinomial(3, True)
    pairs, single = rows.multinomial(2), equal.multinomial(1)
    for sample in samples:
        assert_fits(np.bincount(read(sample).ravel(), minlength=5), CHANCES)
    following = np.outer(CHANCES / (1 - CHANCES), CHANCES) * (1 - np.eye(5))
    assert_fits(np.bincount(read(pairs) @ [5, 1], minlength=25), following)
    assert stats.kstest(read(single).ravel() / 32000, "uniform").pvalue > 1e-4


def test_multinomial_takes_many_draws_from_many_classes():
    assert_equally_likely(read(full(3_000_000, 1, "float16").multinomial(300_000, True)), 0, 2_999_999)


def test_compiled_draws():
    def draws(x):
        return F.dropout(x, 0.0007) != 0, torch.empty_like(x).exponential_(), torch.empty_like(x).cauchy_()

    kept, exponential, cauchy = map(read, torch.compile(draws, backend="symcl")(torch.ones(200_000).half()))
    assert_discrete(kept, stats.bernoulli(0.9993))
    assert_continuous(exponential, stats.expon())
    assert_continuous(cauchy, stats.cauchy())


REFUSED = {
    "reversed range": lambda x: x.uniform_(2, 1),
    "range beyond the dtype": lambda x: x.half().uniform_(0, 1e5),
    "integer uniform": lambda x: x.long().uniform_(),
    "negative deviation": lambda x: x.normal_(0, -1),
    "negative deviations": lambda x: torch.normal(x, -x),
    "log_normal_": lambda x: x.log_normal_(0, 0),
    "exponential_": lambda x: x.exponential_(-1),
    "cauchy_": lambda x: x.cauchy_(0, 0),
    "geometric_": lambda x: x.geometric_(1),
    "chance": lambda x: x.bernoulli_(1.5),
    "chances": lambda x: torch.bernoulli(x * 2),
    "NaN chances": lambda x: x.clone().bernoulli_(x * torch.nan),
    "negative rate": lambda x: torch.poisson(-x),
    "empty range": lambda x: x.random_(3, 3),
    "integers beyond the dtype": lambda x: x.byte().random_(0, 257),
    "integers below the dtype": lambda x: x.byte().random_(-1, 5),
    "permutation beyond the dtype": lambda x: torch.randperm(2050, dtype=torch.half, device=x.device),
    "zero weights": lambda x: (x * 0).multinomial(1),
    "negative weights": lambda x: (-x).multinomial(2, True),
    "NaN weights": lambda x: (x * torch.nan).multinomial(2),
    "infinite weights": lambda x: (x / 0).multinomial(1),
    "integer weights": lambda x: x.long().multinomial(1),
    "too many draws": lambda x: x.multinomial(4),
    "no draws": lambda x: x.multinomial(0),
}


@pytest.mark.parametrize("device", ["cpu", "ocl"])
@pytest.mark.parametrize("name", REFUSED)
def test_bad_parameters_raise_as_on_the_cpu(name, device):
    with pytest.raises(RuntimeError):
        REFUSED[name](torch.ones(3, device=device)).cpu()
