"""Pooling."""

from functools import partial

import numpy as np
import pytest
from support.torch_reference import check_against_torch, check_by_differences, evaluate, random_arrays
from torch.nn import functional as F

import symcl
import symcl.tensor as T
from symcl.graph.ops.reductions import ArgReduce
from symcl.graph.traversal import toposort
from symcl.tensor.signal import downsample
from symcl.tensor.signal.pool import max_pool_2d_same_size, pool_2d, pool_3d

IMAGES, VOLUMES = random_arrays((2, 2, 7, 6)), random_arrays((1, 2, 5, 4, 5))
OVERLAPPING = {"ws": (3, 3), "ignore_border": True, "stride": (2, 2), "pad": (1, 1)}
IN_TORCH = {"kernel_size": 3, "stride": 2, "padding": 1}

CASES = {
    "max": (partial(pool_2d, **OVERLAPPING), partial(F.max_pool2d, **IN_TORCH), IMAGES),
    "with padding": (
        partial(pool_2d, **OVERLAPPING, mode="average_inc_pad"),
        partial(F.avg_pool2d, **IN_TORCH),
        IMAGES,
    ),
    "without padding": (
        partial(pool_2d, **OVERLAPPING, mode="average_exc_pad"),
        partial(F.avg_pool2d, **IN_TORCH, count_include_pad=False),
        IMAGES,
    ),
    "sum": (partial(pool_2d, **OVERLAPPING, mode="sum"), partial(F.avg_pool2d, **IN_TORCH, divisor_override=1), IMAGES),
    "border": (partial(downsample.max_pool_2d, ds=(2, 4)), lambda x: F.max_pool2d(x, (2, 4), ceil_mode=True), IMAGES),
    "gaps": (
        partial(pool_2d, ds=(2, 2), st=(3, 4), mode="average_inc_pad"),
        lambda x: F.avg_pool2d(x, 2, (3, 4), ceil_mode=True),
        IMAGES,
    ),
    "3-d": (lambda x: pool_3d(x, (2, 2, 3), True, ties="first"), lambda x: F.max_pool3d(x, (2, 2, 3)), VOLUMES),
    "3-d average": (
        lambda x: pool_3d(x, (3, 3, 3), True, (2, 2, 2), (1, 1, 1), "average_exc_pad"),
        partial(F.avg_pool3d, **IN_TORCH, count_include_pad=False),
        VOLUMES,
    ),
    "symbolic window": (
        lambda x: pool_2d(x, x.shape[2:] // 2, True, ties="first"),
        lambda x: F.max_pool2d(x, 3),
        IMAGES,
    ),
}
TIES = {
    "first": (partial(pool_2d, **OVERLAPPING, ties="first"), partial(F.max_pool2d, **IN_TORCH), [IMAGES[0].round()]),
    "over 127 places": (
        lambda x: pool_2d(x, (12, 12), True, ties="first"),
        lambda x: F.max_pool2d(x, 12),
        [np.minimum(np.arange(144.0), 140).reshape(1, 1, 12, 12)],
    ),
}


def image(height, width):
    return symcl.shared(np.arange(height * width, dtype="float64").reshape(1, 1, height, width))


def test_values_and_gradients():
    check_against_torch(CASES | TIES)


@pytest.mark.full
def test_finite_differences():
    check_by_differences(CASES)


def test_theanos_values():
    tied, integers = symcl.shared(np.array([[1.0, 1], [1, 0]])), symcl.shared(np.array([[-5, -128]], "int8"))
    padded = partial(pool_2d, -1 - image(2, 2), (2, 2), True, pad=(1, 1))
    rows = [
        (pool_2d(image(3, 3), (2, 2)), [[[[4, 5], [7, 8]]]]),
        (pool_2d(image(3, 3), (2, 2), ignore_border=True), [[[[4]]]]),
        (pool_2d(image(3, 3), (2, 2), False, mode="sum"), [[[[8, 7], [13, 8]]]]),
        (pool_2d(image(3, 3), (2, 2), False, mode="average_inc_pad"), [[[[2, 3.5], [6.5, 8]]]]),
        (pool_2d(image(3, 3), (2, 2), False, mode="average_exc_pad"), [[[[2, 3.5], [6.5, 8]]]]),
        (padded(mode="max"), [[[[-1, -2], [-3, -4]]]]),
        (padded(mode="average_inc_pad"), [[[[-0.25, -0.5], [-0.75, -1]]]]),
        (padded(mode="average_exc_pad"), [[[[-1, -2], [-3, -4]]]]),
        (pool_2d(image(6, 6), (3, 3), True, (2, 2)).shape, [1, 1, 2, 2]),
        (pool_2d(image(6, 6), (3, 3), False, (2, 2)).shape, [1, 1, 3, 3]),
        (pool_2d(image(6, 6), (3, 3), False, (1, 1)).shape, [1, 1, 4, 4]),
        (pool_2d(image(6, 6), (3, 3), False, (4, 4)).shape, [1, 1, 2, 2]),
        (pool_2d(image(2, 5), (4, 4), True, (1, 1)).shape, [1, 1, 0, 2]),
        (symcl.grad(pool_2d(tied, (2, 2), True).sum(), tied), [[1, 1], [1, 0]]),
        (pool_2d(integers, (2, 1)), [[-5, -128]]),
        (max_pool_2d_same_size(image(2, 3), (2, 2)), [[[[0, 0, 0], [0, 4, 0]]]]),
        (T.isnan(pool_2d(symcl.shared(np.array([[1, np.nan, 2, 3]])), (1, 2), ties="first")), [[True, False]]),
    ]
    assert [value.tolist() for value in evaluate(*(row[0] for row in rows))] == [row[1] for row in rows]


def test_the_first_maximum_is_kept_in_a_byte():
    x = T.ftensor4()
    nodes = toposort([symcl.grad(pool_2d(x, **OVERLAPPING, ties="first").sum(), x)])
    assert [node.outputs[0].dtype for node in nodes if isinstance(node.op, ArgReduce)] == ["int8"]


@pytest.mark.parametrize(
    ("settings", "error", "complaint"),
    [
        ({"ws": (2, 2), "pad": (1, 1)}, NotImplementedError, "ignore_border=True"),
        ({"ws": (2, 2), "pad": (2, 0), "ignore_border": True}, ValueError, "smaller than"),
        ({}, ValueError, "window size"),
        ({"ws": (2, 2), "ds": (2, 2)}, ValueError, "only one"),
        ({"ws": (2, 0)}, ValueError, "at least 1"),
        ({"ws": (2, 2, 2)}, ValueError, "2 entries"),
        ({"ws": (2, 2), "mode": "average"}, ValueError, "average_exc_pad"),
        ({"ws": (2, 2), "ties": "last"}, ValueError, "ties"),
    ],
)
def test_bad_settings(settings, error, complaint):
    with pytest.raises(error, match=complaint):
        pool_2d(T.tensor4(), **settings)
