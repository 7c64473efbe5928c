"""The merge sort's kernels, at lengths around their runs and work-groups."""

import numpy as np
import pytest
from support.targets import device_for

import symcl
import symcl.tensor as T


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_the_order_is_stable_with_nan_last(target):
    random, shapes = np.random.default_rng(0), [(1, 33), (3, 257), (1, 2049), (5, 1500), (700, 65), (1, 20001)]
    arrays = [random.choice([np.nan, np.inf, -0.0, *range(-20, 20)], shape).astype("float32") for shape in shapes]
    function = symcl.function([], [T.argsort(symcl.shared(x)) for x in arrays], device=device_for(target))
    for got, x in zip(function(), arrays):
        np.testing.assert_array_equal(got, np.argsort(x, kind="stable"))
