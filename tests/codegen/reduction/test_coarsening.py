"""Kernels on a GPU whose steps cover neighbouring positions: squares in reductions, and patches in transposes."""

import numpy as np
import pytest
from support.targets import checked_in_float64, device_for, launches, numbers

import symcl
import symcl.tensor as T
from symcl.codegen.reduction import coarsening, kernels
from symcl.opt.scheduling.groups import Group
from symcl.tensor.nnet.bn import batch_normalization_train
from symcl.tensor.signal.pool import pool_2d

full = pytest.mark.full


@pytest.fixture
def squares(monkeypatch):
    """The number of positions in each square that is chosen, at any size."""
    found = []

    def watched(*arguments):
        chosen = coarsening.coarsened(*arguments)
        found.extend([len(chosen[1])] if chosen else [])
        return chosen

    monkeypatch.setattr(kernels, "coarsened", watched)
    monkeypatch.setattr(coarsening, "_LEAST_ELEMENTS", 0)
    monkeypatch.setattr(coarsening, "CACHED", 100)
    monkeypatch.setattr(Group, "takes_whole_rows", lambda *_: False)
    return found


def channels_first(x):
    return x.dimshuffle(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("height", "width", "stride", "positions"),
    [(8, 12, 2, 4), *(pytest.param(*case, marks=full) for case in ((6, 10, 1, 4), (7, 4, 1, 2), (2, 2, 1, 4)))],
)
def test_depthwise_layers_and_their_gradients(squares, height, width, stride, positions):
    def layers(x, first, second, gamma):
        for filters, step in ((first, 1), (second, stride)):
            x = T.nnet.conv2d(
                channels_first(x) if filters is first else x, filters, border_mode="half", subsample=step, num_groups=8
            )
            x = T.tanh(batch_normalization_train(x, gamma, gamma, "spatial")[0])
        return [x, *symcl.grad((x**3).sum(), [first, second, gamma])]

    arrays = [numbers(5, height, width, 8), numbers(8, 1, 3, 3), numbers(8, 1, 3, 3, seed=1), numbers(8)]
    checked_in_float64(layers, arrays, tolerance=1e-4)
    assert max(squares) == positions


@pytest.mark.parametrize("mode", ["max", pytest.param("average_exc_pad", marks=full)])
def test_the_gradient_of_overlapping_pooling(squares, mode):
    def pooled(x, scale):
        y = pool_2d(channels_first(x * scale + 1), (3, 3), True, (2, 2), (1, 1), mode=mode, ties="first")
        return [y, symcl.grad((y * y).sum(), scale)]

    checked_in_float64(pooled, [numbers(3, 10, 6, 8), numbers(8)])
    assert 4 in squares


def test_the_first_of_equal_maxima_is_still_the_one_found(squares):
    def largest(x):
        return [(x[:, 1:, 1:] + x[:, :-1, 1:] + x[:, 1:, :-1] + x[:, :-1, :-1]).argmax((0, 1, 2))]

    checked_in_float64(largest, [np.sign(numbers(3, 7, 9, 8))], tolerance=0)
    assert squares == [4]


def test_positions_with_no_loads_in_common_stay_apart(squares):
    checked_in_float64(lambda x: [x.sum((0, 1, 2))], [numbers(3, 6, 8, 8)])
    assert not squares


@pytest.mark.parametrize(
    ("shape", "order"), [((8, 7, 7, 20), (3, 0, 1, 2)), ((16, 8, 3, 3), (0, 2, 3, 1)), ((3, 3, 16, 24), (3, 2, 0, 1))]
)
def test_patches_that_span_several_axes(shape, order):
    x = numbers(*shape)
    result = symcl.function([], symcl.shared(x)[:, ::-1].dimshuffle(order) * 2, device=device_for("gpu"))()
    np.testing.assert_array_equal(result, x[:, ::-1].transpose(order) * 2)


def test_copies_to_two_other_layouts_are_made_apart():
    x = numbers(48, 40, 36)
    shared = symcl.shared(x)
    function = symcl.function([], [shared.dimshuffle(2, 0, 1), shared.dimshuffle(1, 2, 0)], device=device_for("gpu"))
    for result, order in zip(function(), ((2, 0, 1), (1, 2, 0))):
        np.testing.assert_array_equal(result, x.transpose(order))
    assert launches(function) == ["map"] and len(function._runner.kernels()[0].groups) == 2
