"""Temporaries share buffers, in turn and side by side."""

from itertools import combinations

import pytest
from support.targets import assert_close, checked_function, device_for, numbers

import symcl
import symcl.tensor as T
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.planning import memory


@pytest.fixture(autouse=True)
def _at_small_sizes(monkeypatch):
    monkeypatch.setattr(memory, "_LEAST_REST", 4096)


def wide_then_deep():
    """The one wide layer is dead by the time that the many narrow ones are kept for their gradients."""
    x, weights = T.fmatrix(), [symcl.shared(numbers(16, 16, seed=seed) / 4) for seed in range(6)]
    y = T.tanh(x @ symcl.shared(numbers(8, 320) / 3)) @ symcl.shared(numbers(320, 16) / 16)
    for weight in weights:
        y = T.sin(y @ weight)
    return [x], symcl.grad(y.sum(), weights)


def plan_of(function):
    return next(function._runner.stages()).plan


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_temporaries_that_are_alive_together_never_overlap(target):
    generated = plan_of(checked_function(*wide_then_deep(), [numbers(130, 8)], device_for(target))).generated
    buffers = [
        {x: generated.offsets[x] for x, slot in generated.slots.items() if slot in s} for s in generated.spec.scratch
    ]
    assert len(buffers) < sum(map(len, buffers))
    assert any(any(offsets.values()) for offsets in buffers) == (target == "gpu")
    uses = {x: [n for n, kernel in enumerate(generated.kernels) if x in kernel.arguments] for x in generated.slots}
    for offsets in buffers:
        for (a, first), (b, second) in combinations(offsets.items(), 2):
            are_apart = first + a.nbytes <= second or second + b.nbytes <= first
            assert are_apart or uses[a][-1] < uses[b][0] or uses[b][-1] < uses[a][0]


def test_narrow_layers_fit_where_the_wide_one_was(monkeypatch):
    def held_bytes():
        return plan_of(checked_function(*wide_then_deep(), [numbers(256, 8)], device_for("gpu"))).scratch_bytes

    side_by_side = held_bytes()
    monkeypatch.setattr(memory, "_LEAST_REST", 2**30)
    assert side_by_side <= held_bytes() - 4 * 256 * 16 * 4


@pytest.mark.parametrize("mode", [None, "DebugMode"])
def test_divided_buffers_go_back_to_the_pool_and_are_taken_again(mode):
    device = OpenCLDevice(symcl.get_device().info, device_for("gpu").target)
    (inputs, outputs), used = wide_then_deep(), []
    function = symcl.function(inputs, outputs, device=device, mode=mode)
    for rows in (130, 130, 64, 130, 64, 130):
        value = numbers(rows, 8, seed=len(used))
        assert_close(function(value), symcl.function(inputs, outputs, device="numpy")(value))
        used.append(device.pool.used_bytes)
    assert used[3] == used[5]
