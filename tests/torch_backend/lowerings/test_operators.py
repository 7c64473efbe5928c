"""PyTorch's own operator samples (`OpInfo`) in float32: outputs and gradients against the CPU.

Every sample runs on NumPy, which checks the lowerings. A sample costs a kernel or more on OpenCL, so there two of each
operator run, or as many as SYMCL_TEST_SAMPLES says, evenly spread.
"""

import os

import pytest
import torch

from symcl.torch._lazy import recorders
from symcl.torch._lowerings import LOWERINGS

_PLAIN = """
abs acos acosh add addcdiv addcmul addmm all amax amin any arange argmax argmin asin asinh atan atan2 atanh baddbmm bmm
cat ceil clamp clamp_max clamp_min clone constant_pad_nd cos cosh cumprod cumsum div.floor_rounding div.no_rounding_mode
div.trunc_rounding eq erf erfc erfinv exp exp2 expm1 fill flip floor floor_divide fmax fmin fmod gather ge gt hypot
__getitem__ index_put index_select isinf isnan le lerp lgamma log log10 log1p log2 log_softmax logical_and logical_not
logical_or logical_xor lt masked_fill max.reduction_no_dim max.reduction_with_dim maximum mean min.reduction_no_dim
min.reduction_with_dim minimum mm mul native_batch_norm native_layer_norm ne neg nonzero nonzero_static pow prod
reciprocal remainder repeat round rsqrt rsub scatter scatter_add sigmoid sign signbit sin sinh softmax sort sqrt sub sum
tan tanh topk trunc var where zero_
addmv mv eye put take masked_scatter masked_select repeat_interleave native_group_norm var_mean as_strided unfold
scatter_reduce.sum scatter_reduce.mean scatter_reduce.amax scatter_reduce.amin digamma __rpow__ __rmod__
bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift
polygamma.polygamma_n_0 equal roll linalg.vector_norm cdist as_strided_scatter index_add index_copy linspace
"""
_FUNCTIONAL = """
adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d avg_pool2d avg_pool3d batch_norm conv1d conv2d conv3d
conv_transpose1d conv_transpose2d conv_transpose3d embedding gelu hardshrink hardtanh interpolate.bicubic
interpolate.bilinear interpolate.linear interpolate.nearest interpolate.nearest-exact interpolate.trilinear max_pool2d
max_pool3d nll_loss pad.replicate relu silu softshrink pdist embedding_bag binary_cross_entropy
"""
NAMES = _PLAIN.split() + [f"nn.functional.{name}" for name in _FUNCTIONAL.split()]
if torch.__version__ < "2.13":
    NAMES[NAMES.index("native_group_norm")] = "nn.functional.group_norm"


def check(names, most=None):
    """Record all the samples before reading any, so that they compile together."""
    from torch_backend.samples import compare, results_of, samples_of  # slow to import

    pending = []
    for name in names:
        samples = samples_of(name)
        assert samples, name
        count = min(most or len(samples), len(samples))
        for number in [(2 * n + 1) * len(samples) // (2 * count) for n in range(count)]:
            sample = samples[number]
            # Normalising a lone element divides PyTorch's own rounding by the root of epsilon.
            tolerance = 1e-3 if "_norm" in name and sample.input.numel() <= 2 else 1e-5
            results = results_of(name, sample, "ocl"), results_of(name, sample, "cpu")
            pending.append((*results, f"{name} {number}", tolerance))
    for comparison in pending:
        compare(*comparison)
    return len(pending)


def check_other_overloads():
    """The lowerings that no sample reaches, most of which take a Python number for a tensor."""

    def run(device):
        x, n = torch.linspace(-4, 4, 7).to(device), torch.arange(-3, 4, dtype=torch.int32).to(device)
        results = [x.fmod(1.5), x % -1.5, torch.remainder(5.0, x + 0.5), 2.0**x, x.clamp_max(1), x.clone().fill_(x[1])]
        results += [torch.ops.aten.div.Scalar_mode(x, 1.5, rounding_mode=mode) for mode in ("floor", "trunc", None)]
        results.append(torch.arange(2.1, -2.9, -1.0, dtype=torch.int64, device=device))
        results += [x.index_fill(0, n[2:4].long(), value) for value in (1.5, x[1])]
        return [*results, n & 5, n | 5, n ^ 5, n << 2, n >> 1, n << n.abs(), n >> n.abs()]

    torch.testing.assert_close(run("ocl"), run("cpu"), check_device=False)


@pytest.mark.full
@pytest.mark.usefixtures("on_numpy")
def test_all_samples_on_numpy_reach_every_lowering(monkeypatch, record_property):
    reached, plan = set(), recorders.LoweringRecorder._specialise
    monkeypatch.setattr(
        recorders.LoweringRecorder, "_specialise", lambda self, *a: reached.add(self.lowering) or plan(self, *a)
    )
    record_property("samples", sum(check([name]) for name in NAMES))
    check_other_overloads()
    # Random draws cannot match the CPU's. test_draws.py checks their distributions.
    assert [
        str(lowering.operator) for lowering in LOWERINGS.values() if lowering not in reached and not lowering.draws
    ] == []


# Pooling and resizing never have symbolic image sizes.
SYMBOLIC = [name for name in NAMES if "pool" not in name and "interpolate" not in name]


@pytest.mark.usefixtures("on_numpy", "all_symbolic")
@pytest.mark.parametrize("most", [1, pytest.param(None, marks=pytest.mark.full)])
def test_samples_with_symbolic_sizes_and_numbers_on_numpy(most):
    for name in SYMBOLIC:
        check([name], most)
    check_other_overloads()


@pytest.mark.full
@pytest.mark.usefixtures("all_symbolic")
@pytest.mark.parametrize("part", range(8))
def test_samples_with_symbolic_sizes_and_numbers_on_the_device(part):
    check(SYMBOLIC[part::8], 1)


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_samples_on_the_device(name, record_property):
    record_property("samples", check([name], int(os.environ.get("SYMCL_TEST_SAMPLES", 2))))


def test_a_norm_drops_a_last_axis_of_one_element():
    x = torch.tensor([[-3.0], [4.0]])
    assert torch.linalg.vector_norm(x.to("ocl"), dim=-1).tolist() == [3, 4]


def test_other_overloads_on_the_device():
    check_other_overloads()


def test_a_few_samples_on_the_device():
    check(["gather", "index_select", "where", "div.trunc_rounding", "max.reduction_with_dim", "topk"], 1)
