"""Whether a sample follows a distribution, judged by chi-squared tests that allow for the sample's dtype."""

import os

import numpy as np
import pytest
from scipy import stats

SIGNIFICANT = 1e-5
FLOATS = ("float16", "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
# SYMCL_TEST_DRAWS sets the size of the large samples.
sizes = pytest.mark.parametrize(
    "size", [60_000, pytest.param(int(os.environ.get("SYMCL_TEST_DRAWS", 1_000_000)), marks=pytest.mark.full)]
)
float16_unless_full = pytest.mark.parametrize(
    "dtype", [pytest.param(name, marks=[] if name == "float16" else pytest.mark.full) for name in FLOATS]
)


def assert_fits(observed, probabilities, what=""):
    observed, probabilities = np.ravel(observed), np.ravel(probabilities)
    possible = probabilities > 0
    assert not observed[~possible].any(), what
    expected = probabilities[possible] / probabilities.sum() * observed.sum()
    assert possible.sum() == 1 or stats.chisquare(observed[possible], expected).pvalue > SIGNIFICANT, what


def _levels(sample):
    tails = np.geomspace(20 / sample.size, 0.01, 5)
    return np.r_[tails, np.linspace(0.02, 0.98, 49), 1 - tails]


def _assert_fits_between(sample, edges, shares_below, what):
    observed = np.bincount(np.searchsorted(edges, sample.ravel()), minlength=len(edges) + 1)
    assert_fits(observed, np.diff(np.r_[0, shares_below, 1]), what)


def assert_continuous(sample, law, what="", rounded_down=False):
    """The sample holds the law's values, rounded to the nearest of its dtype, or down."""
    with np.errstate(over="ignore"):
        edges = np.unique(law.ppf(_levels(sample)).astype(sample.dtype))
    edges = edges[np.abs(edges) < np.finfo(sample.dtype).max]
    gaps = np.nextafter(edges, np.inf).astype("float64") - edges
    assert not np.isnan(sample).any(), what
    _assert_fits_between(sample, edges, law.cdf(edges + gaps * (1 if rounded_down else 0.5)), what)


def assert_discrete(sample, law, what=""):
    edges = np.unique(law.ppf(_levels(sample)))
    edges = np.union1d(edges, law.support()[0] - 1)  # so that a value below the support is noticed
    _assert_fits_between(sample.astype("float64"), edges, law.cdf(edges), what)


def assert_last_digits_are_even(sample, what=""):
    """Of a wide distribution of integers. Those that have passed through a float fail."""
    assert_fits(np.bincount((sample.ravel() % 64).astype(int), minlength=64), np.ones(64), what)


def assert_equally_likely(sample, low, high, what=""):
    """Integers from `low` to `high`, both included."""
    assert low <= int(sample.min()) and int(sample.max()) <= high, what
    span, offsets = high - low + 1, sample.ravel().astype("uint64" if low >= 0 else "int64").view("uint64")
    offsets, width = offsets - np.uint64(low % 2**64), -(-span // 300)
    shares = [min(width, span - start) / span for start in range(0, span, width)]
    assert_fits(np.bincount((offsets // np.uint64(width)).astype(int), minlength=len(shares)), shares, what)
    if span > 2**20 and sample.dtype.kind != "f":
        assert_last_digits_are_even(offsets, what)
