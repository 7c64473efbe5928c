"""Interpolation and adaptive pooling against the CPU, element by element."""

import math
import os
import random

import pytest
import torch
from torch.nn import functional

MODES = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}


def random_case(seed):
    """A function, its input, and a name for them."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rank = rng.choice([1, 2, 2, 3])
    mode = rng.choice(["nearest", "nearest", "nearest-exact", "area", *MODES[rank] * 2])
    shape = [rng.randint(1, 2), rng.choice([1, 3, 5])] + [
        rng.randint(2, [150, 90, 12][rank - 1] // rng.choice([1, 6])) for _ in range(rank)
    ]
    options = {"mode": mode, "align_corners": rng.random() < 0.3 if mode in MODES[rank] else None}
    if rng.random() < 0.3:
        options["size"] = [rng.choice([n, 2 * n, rng.randint(1, 3 * n)]) for n in shape[2:]]
    else:
        options["scale_factor"] = [
            rng.choice([0.5, 0.7, 1.0, 1.02, 1.2, 1.7, 2.0, 2.05, 2.2, 3.3]) for _ in range(rank)
        ]
        options["recompute_scale_factor"] = rng.random() < 0.2
    x = torch.randn(shape, generator=generator)
    if mode in ("nearest", "nearest-exact", "bilinear", "bicubic") and rng.random() < 0.2:
        x = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    elif rng.random() < 0.3:
        x.view(-1)[rng.randrange(x.numel())] = rng.choice([math.inf, -math.inf, math.nan])
    if rank > 1 and rng.random() < 0.3:
        x = x.contiguous(memory_format=torch.channels_last if rank == 2 else torch.channels_last_3d)
    return lambda x: functional.interpolate(x, **options), x, f"{seed}: {x.dtype} {shape} {x.stride()} {options}"


def with_gradient(function, x, device):
    x = x.to(device, copy=True).requires_grad_(x.is_floating_point())
    y = function(x)
    if not x.requires_grad:
        return [y]
    weights = torch.arange(y.numel()).cos()
    weights[len(weights) // 3] = math.inf
    return [y.detach(), *torch.autograd.grad(y, x, weights.reshape(y.shape).to(device, y.dtype))]


def check(cases):
    for found, expected, name in [(*(with_gradient(f, x, d) for d in ("ocl", "cpu")), name) for f, x, name in cases]:
        options = {"check_device": False, "equal_nan": True, "msg": lambda text, name=name: f"{name}\n{text}"}
        # A position that is rounded the other way moves a weight by 1e-5.
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, **options)
        assert [s for s, n in zip(found[0].stride(), found[0].shape) if n > 1] == [
            s for s, n in zip(expected[0].stride(), expected[0].shape) if n > 1
        ], name


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize(
    "count", [40, pytest.param(int(os.environ.get("SYMCL_TEST_SAMPLES", 2)) * 100, marks=pytest.mark.full)]
)
def test_random_resizings_on_numpy(count):
    for seed in range(count):
        check([random_case(seed)])


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 12), marks=pytest.mark.full)])
def test_random_resizings_on_the_device(seeds):
    check(map(random_case, seeds))


def test_a_factor_that_keeps_or_doubles_an_extent_does_so_evenly():
    x = torch.arange(4.0).to("ocl")
    kept = functional.interpolate(x[None, None], scale_factor=1.2, mode="linear")
    doubled = functional.interpolate(x[None, None, None], scale_factor=(1, 2.2))
    assert kept.flatten().tolist() == [0, 1, 2, 3]
    assert doubled.flatten().tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_an_infinity_stays_in_its_windows():
    x = torch.tensor([[-math.inf, 1, 2, 3, 4]]).to("ocl").requires_grad_()
    y = functional.adaptive_avg_pool1d(x, 3)
    y.backward(torch.tensor([[2, 3, math.inf]]).to("ocl"))
    assert y.tolist() == [pytest.approx([-math.inf, 2, 3.5])]
    assert x.grad.tolist() == [pytest.approx([1, 2, 1, math.inf, math.inf])]


@pytest.mark.usefixtures("on_numpy")
def test_a_long_signal_needs_no_matrix_of_both_lengths():
    """Such a matrix would have 1e10 elements or more."""
    x = torch.arange(300_000.0).cos().reshape(1, 1, -1)
    check(
        [
            (lambda x: functional.adaptive_avg_pool1d(x, 29_999), x, "pooled"),
            (lambda x: functional.interpolate(x, scale_factor=2.0, mode="linear"), x, "interpolated"),
        ]
    )
