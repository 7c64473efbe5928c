"""All of PyTorch's `OpInfo` operators that `ocl` can run, against the CPU: values, dtypes, strides and errors.

Each operator's samples come in variations: float16, integers with their extremes, NaN and infinity, empty axes, and
other orders in memory. SYMCL_TEST_SWEEP=n runs n samples of every operator in every variation, and "all" runs all. With
SYMCL_TEST_SEED they are other samples, with values planted elsewhere. Both apply to the long test on NumPy.
"""

import os
import random

import pytest

PARTS = 8


def check(outcomes, least):
    outcomes = list(outcomes)
    faults = [fault for outcome in outcomes for fault in outcome]
    assert not faults, "\n".join(faults)
    assert len(outcomes) >= least  # so that nothing passes by being taken for a missing operator
    return len(outcomes)


def check_samples(share, part=0, parts=1, most=1, seed=0):
    """A share of the pairs of an operator and a variation."""
    from torch_backend.sweep import INFOS, VARIATIONS, sample_faults  # slow to import

    pairs = [(name, variation) for name in list(INFOS)[part::parts] for variation in VARIATIONS]
    pairs = [pair for pair in pairs if random.Random(repr((pair, seed))).random() < share]
    return check((outcome for pair in pairs for outcome in sample_faults(*pair, most, seed)), len(pairs) // 4)


def check_errors(step):
    from torch_backend.sweep import INFOS, error_faults

    names = [name for name, info in INFOS.items() if info.error_inputs_func][::step]
    return check((outcome for name in names for outcome in error_faults(name)), len(names) // 2)


@pytest.mark.usefixtures("on_numpy")
def test_a_few_samples_on_numpy():
    check_samples(0.015)


@pytest.mark.usefixtures("on_numpy")
def test_a_few_error_inputs_on_numpy():
    check_errors(8)


@pytest.mark.full
@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize("part", range(PARTS))
def test_samples_on_numpy(part, record_property):
    wanted, seed = os.environ.get("SYMCL_TEST_SWEEP"), int(os.environ.get("SYMCL_TEST_SEED", 1))
    most = None if wanted == "all" else int(wanted or 1)
    record_property("samples", check_samples(1 if wanted else 0.2, part, PARTS, most, seed))


@pytest.mark.full
def test_error_inputs_on_the_device(record_property):
    record_property("samples", check_errors(1))


@pytest.mark.full
def test_samples_on_the_device(record_property):
    """SYMCL_TEST_SHARE=1 runs a sample of every operator in every variation."""
    record_property("samples", check_samples(float(os.environ.get("SYMCL_TEST_SHARE", 0.006)), seed=2))
