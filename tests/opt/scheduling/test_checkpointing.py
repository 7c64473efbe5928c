"""Activations that are computed again for the weights' gradients."""

import pytest
from support.targets import checked_in_float64, device_for, launches, numbers

import symcl
import symcl.tensor as T
from symcl.opt.scheduling import checkpointing


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(checkpointing, "_LEAST_TOTAL", 0)
    monkeypatch.setattr(checkpointing, "_LEAST_BYTES", 0)


def gelu_blocks(x, *weights):
    for up, down in zip(weights[::2], weights[1::2]):
        wide = x @ up
        x = x + (wide * T.nnet.sigmoid(1.75 * wide)) @ down
    return symcl.grad(T.sqr(x).mean(), list(weights))


def normalised_convolutions(x, *filters):
    for w in filters:
        y = T.nnet.conv2d(x, w, border_mode="half")
        x = T.nnet.relu((y - y.mean((0, 2, 3), keepdims=True)) / T.sqrt(y.var((0, 2, 3), keepdims=True) + 1))
    return symcl.grad(T.sqr(x).mean(), list(filters))


MODELS = {
    gelu_blocks: [numbers(96, 8), *(numbers(*shape, seed=n) / 8 for n in range(8) for shape in ((8, 64), (64, 8)))],
    normalised_convolutions: [numbers(2, 8, 9, 7), *(numbers(8, 8, 3, 3, seed=n) / 8 for n in range(6))],
}


def scratch(function):
    return max(stage.plan.scratch_bytes for stage in function._runner.stages())


@pytest.mark.parametrize("target", ["gpu", pytest.param("cpu", marks=pytest.mark.full)])
@pytest.mark.parametrize("model", MODELS)
def test_it_saves_memory_for_no_further_launch(at_any_size, model, target):
    modes = (symcl.Mode().excluding("launch_packing", *names) for names in ((), ["checkpointing"]))
    on, off = (checked_in_float64(model, MODELS[model], device_for(target), tolerance=1e-4, mode=m) for m in modes)
    if target == "cpu":
        # Its weights' gradients may read a packed copy, which the pass leaves alone.
        assert scratch(on) <= scratch(off)
    else:
        assert scratch(on) < 0.9 * scratch(off) and len(launches(on)) == len(launches(off))


def test_a_small_stage_keeps_its_activations():
    on, off = (
        checked_in_float64(gelu_blocks, MODELS[gelu_blocks], mode=symcl.Mode().excluding(*names))
        for names in ((), ["checkpointing"])
    )
    assert scratch(on) == scratch(off)
