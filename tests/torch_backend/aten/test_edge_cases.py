"""Operators on `ocl` at the edges of their dtypes, in other memory formats and on bad input, against the CPU."""

import copy
import itertools
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

aten = torch.ops.aten


def random(*shape, scale=1.0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) * scale


def full(value, *shape):
    return torch.full(shape, float(value))


def with_gradients(function, tensors, device, dtype, weight=1.0):
    inputs = [x.half().to(device, dtype).requires_grad_() if x.is_floating_point() else x.to(device) for x in tensors]
    y = function(*inputs)
    weights = (torch.arange(y.numel()).cos().reshape(y.shape) * weight).half().to(device, y.dtype)
    return [y.detach(), *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], weights)]


def flash_attention(*operands):
    return aten._scaled_dot_product_flash_attention_for_cpu(*operands, scale=2**-16)[0]


# In each, a step on the way is beyond 65504 or cancels, and the results are not.
FLOAT16_CASES = {
    "average": (partial(functional.avg_pool2d, kernel_size=32), [full(100, 1, 1, 32, 32)]),
    "adaptive average": (partial(functional.adaptive_avg_pool2d, output_size=3), [random(1, 2, 8, 7, scale=1e4)]),
    "addmm": (partial(torch.addmm, alpha=0.125), [full(0, 1), full(300, 1, 1), full(300, 1, 1)]),
    "baddbmm": (partial(torch.baddbmm, alpha=2**-8), [full(1, 1), full(300, 2, 3, 16), full(300, 2, 16, 3)]),
    "linear": (functional.linear, [full(300, 1, 1), full(300, 1, 1), full(-60000, 1)]),
    "bilinear": (functional.bilinear, [full(300, 1, 1), full(2**-6, 1, 1), full(300, 1, 1, 1)]),
    "convolution": (functional.conv2d, [full(100, 1, 1, 4, 4), full(100, 1, 1, 3, 3), full(-60000, 1)]),
    "group norm": (lambda x, w, b: functional.group_norm(x, 1, w, b), [random(1, 2, 4), full(3e3, 2), full(-3e3, 2)]),
    "weight norm": (torch._weight_norm, [full(2e4, 2, 16), full(3, 2, 1)]),
    "deviation": (lambda x: x.std() * 32, [random(64, scale=1e3)]),
    "distance": (partial(torch.cdist, p=3), [random(3, 4, scale=100), random(2, 4, scale=100)]),
    "bag": (lambda w, n: functional.embedding_bag(n, w), [full(3e4, 2, 3), torch.tensor([[0, 1, 1, 0]])]),
    "labels": (functional.nll_loss, [full(-2, 70_000, 2), torch.zeros(70_000, dtype=torch.int64)]),
    "bicubic": (partial(functional.interpolate, size=5, mode="bicubic"), [random(1, 1, 3, 3, scale=1e4)]),
    "attention": (flash_attention, [random(1, 1, 3, 8, scale=200), random(1, 1, 4, 8, scale=200), full(1, 1, 1, 4, 8)]),
}


def check_float16(names):
    found = {name: with_gradients(*FLOAT16_CASES[name], "ocl", torch.float16, 0.5) for name in names}
    for name in names:
        case = FLOAT16_CASES[name]
        for ours, exact in zip(found[name], with_gradients(*case, "cpu", torch.float64, 0.5), strict=True):
            assert ours.dtype == torch.float16 and exact.half().isfinite().all(), name
            slack = 1e-3 if name == "attention" else 1e-7 + 1e-6 * exact.abs().max()  # whose weights are float16
            torch.testing.assert_close(ours.cpu().double(), exact, rtol=1e-3, atol=slack, msg=f"{name}: {{}}".format)


@pytest.mark.usefixtures("on_numpy")
def test_float16_is_rounded_only_at_the_end():
    check_float16(FLOAT16_CASES)


@pytest.mark.parametrize("names", [["average", "addmm", "linear"], pytest.param(FLOAT16_CASES, marks=pytest.mark.full)])
def test_float16_on_the_device(names):
    check_float16(names)


DIVISIONS = [torch.fmod, torch.remainder, torch.floor_divide, partial(torch.div, rounding_mode="trunc")]


@pytest.mark.parametrize(
    "dtype",
    [
        torch.int8,
        *(pytest.param(getattr(torch, name), marks=pytest.mark.full) for name in ("uint8", "int16", "int32", "int64")),
    ],
    ids=str,
)
def test_integers_at_their_extremes(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = [n for n in (low, low + 1, -3, -1, 0, 1, 2, 3, high - 1, high) if n >= low]
    # The CPU traps on the one quotient that overflows.
    pairs = [(a, b) for a, b in itertools.product(values, values) if b and (a, b) != (low, -1)]
    functions = [*DIVISIONS, torch.pow, torch.mul, torch.sub, lambda a, b: a.abs() + (-b).sign()]
    found, expected = (
        torch.stack([function(*torch.tensor(pairs, dtype=dtype).to(device).T) for function in functions])
        for device in ("ocl", "cpu")
    )
    assert found.tolist() == expected.tolist()


def test_integers_are_convolved_exactly():
    x, weight = torch.tensor([[[2**60 + 1, 3, -(2**63), 1]] * 2]), torch.tensor([[[1, 2], [3, -1]]] * 2)
    functions = functional.conv1d, partial(functional.conv_transpose1d, stride=2)
    found = [function(x.to("ocl"), weight.to("ocl")) for function in functions]
    assert [y.tolist() for y in found] == [function(x, weight).tolist() for function in functions]


@pytest.mark.usefixtures("on_numpy")
def test_channels_last_stays_so():
    x = random(2, 4, 6, 6).contiguous(memory_format=torch.channels_last)
    layers = [nn.Conv2d(4, 4, 3), nn.ConvTranspose2d(4, 2, 3), nn.GroupNorm(2, 4), nn.BatchNorm2d(4), nn.MaxPool2d(2)]
    layers += [nn.AdaptiveAvgPool2d(4), nn.Upsample(scale_factor=2), nn.ReflectionPad2d(1), nn.PixelShuffle(2)]
    found = [copy.deepcopy(layer).to("ocl")(x.to("ocl")) for layer in layers]
    for ours, layer in zip(found, layers):
        torch.testing.assert_close(ours.permute(0, 2, 3, 1).view(-1).cpu(), layer(x).permute(0, 2, 3, 1).view(-1))


@pytest.mark.usefixtures("on_numpy")
def test_the_heads_of_attention_join_in_a_view():
    def attend(x):
        heads = x.view(2, 3, 2, 4).transpose(1, 2)
        return functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).view(2, 3, 8)

    found, expected = (with_gradients(attend, [random(2, 3, 8)], device, torch.float32) for device in ("ocl", "cpu"))
    torch.testing.assert_close(found, expected, check_device=False)


@pytest.mark.usefixtures("on_numpy")
def test_a_later_key_does_not_reach_a_causal_query():
    query, key = random(1, 2, 3, 4), random(1, 1, 3, 4).index_fill(2, torch.tensor([2]), math.nan)
    attend = partial(functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    found = attend(query.to("ocl"), key.to("ocl"), query[:, :1].to("ocl"))[:, :, :2]
    torch.testing.assert_close(found.cpu(), attend(query[:, :, :2], key[:, :, :2], query[:, :1, :2]))


@pytest.mark.parametrize("layer", [nn.GroupNorm(2, 4), nn.BatchNorm1d(4), nn.LayerNorm(5)], ids=str)
@pytest.mark.usefixtures("on_numpy")
def test_float32_parameters_leave_float16_activations_so(layer):
    x = random(3, 4, 5).half()
    torch.testing.assert_close(copy.deepcopy(layer).to("ocl")(x.to("ocl")).cpu(), layer(x))


@pytest.mark.usefixtures("on_numpy")
def test_padding_in_a_bag_gets_no_gradient_whatever_its_weight():
    def bag(table, indices, weights):
        return functional.embedding_bag(indices, table, mode="sum", per_sample_weights=weights, padding_idx=0)

    operands = [random(2, 3), torch.tensor([[0, 1]]), torch.tensor([[math.inf, 2]])]
    found, expected = (with_gradients(bag, operands, device, torch.float32) for device in ("ocl", "cpu"))
    torch.testing.assert_close(found, expected, check_device=False)


# Each takes a function that makes a tensor on the device.
BAD_CALLS = {
    "a mask of integers": lambda t: t([1.0, 2]).masked_select(t([1, 0])),
    "a mask of bytes": lambda t: t([1.0, 2]).masked_select(t([1, 0]).byte()),
    "scattering by integers": lambda t: t([1.0, 2]).masked_scatter(t([1, 0]), t([3.0, 4])),
    "too little to scatter": lambda t: t([1.0, 2]).masked_scatter(t([True, True]), t([3.0])),
    "adding at -1": lambda t: t([1.0, 2]).index_add(0, t([-1]), t([3.0])),
    "adding at -1 in place": lambda t: t([1.0, 2]).index_add_(0, t([-1]), t([3.0])),
    "copying to -1": lambda t: t([1.0, 2]).index_copy(0, t([-1]), t([3.0])),
    "a misshapen source": lambda t: t([[1.0, 2]]).index_add(0, t([0]), t([[3.0]])),
    "a short source": lambda t: t([1.0, 2]).index_add(0, t([0, 1]), t([3.0])),
    "a source of another dtype": lambda t: t([1.0, 2]).index_add(0, t([0]), t([3])),
    "too few values to put": lambda t: t([1.0, 2]).put(t([0, 1]), t([3.0])),
    "a target above 1": lambda t: functional.binary_cross_entropy(t([0.5]), t([1.5])),
    "a probability below 0": lambda t: functional.binary_cross_entropy(t([-0.5]), t([1.0])),
    "softmax of integers": lambda t: t([1, 2]).softmax(0),
    "log_softmax of integers": lambda t: t([1, 2]).log_softmax(0),
    "variance of integers": lambda t: t([1, 2]).var(),
    "a limit beyond a byte": lambda t: t([1, 2]).byte().clamp(300, 400),
    "a second fill beyond a byte": lambda t: t([1, 2]).byte().fill_(200).fill_(300),
    "a fill beyond float16": lambda t: t([1.0]).half().masked_fill(t([True]), -1e9),
    "NaN for an integer": lambda t: t([1, 2]).fill_(math.nan),
    "a factor beyond a byte": lambda t: t([1, 2]).byte().add(1, alpha=300),
    "overlapping operands": lambda t: (x := t([1.0, 2, 3]))[1:].add_(x[:-1]),
    "unpooling beyond the plane": lambda t: functional.max_unpool1d(t([[[1.0], [2]]]), t([[[2], [0]]]), 2),
    "offsets from 1": lambda t: functional.embedding_bag(t([0, 0]), t([[1.0]]), t([1])),
    "a wrong total of repeats": lambda t: t([1.0, 2]).repeat_interleave(t([1, 2]), output_size=2),
    "parameters of another dtype": lambda t: functional.layer_norm(t([1.0, 2]), [2], t([1.0, 1]).half()),
    **{f"zero divisor {n}": lambda t, f=f: f(t([7, 7]), t([1, 0])) for n, f in enumerate(DIVISIONS)},
    **{f"division {n} by the number 0": lambda t, f=f: f(t([7, 7]), 0) for n, f in enumerate(DIVISIONS)},
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_input_raises_as_on_the_cpu(name):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        BAD_CALLS[name](torch.tensor)
    with pytest.raises(expected.type) as found:
        BAD_CALLS[name](partial(torch.tensor, device="ocl")).cpu()
    assert "symcl has no" not in str(found.value)
    assert ("ZeroDivisionError" in str(found.value)) == ("ZeroDivisionError" in str(expected.value))


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
@pytest.mark.parametrize("name", ["clamp", "clamp_", "clamp_min", "clamp_max_"])
def test_limits_beyond_the_dtype(name, dtype):
    def outcome(device, *limits):
        try:
            return getattr(torch.tensor([0, 7, 127], dtype=dtype, device=device), name)(*limits).tolist()
        except RuntimeError:
            return "raises"

    pairs = [(-5, 300), (-5, None), (None, 300), (300, None), (None, -5), (-300, 5), (-5, 100)]
    for limits in [(-5,), (-300,), (300,)] if "_m" in name else pairs:
        assert outcome("ocl", *limits) == outcome("cpu", *limits), limits


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("kept", "options"),
    [
        ([[1, 1, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]], {}),
        pytest.param([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]], {"norm": nn.LayerNorm(8)}, marks=pytest.mark.full),
        pytest.param([[1, 1, 1, 1], [0, 1, 1, 0], [1, 0, 0, 0]], {"mask_check": False}, marks=pytest.mark.full),
        pytest.param([[1, 1, 1, 1], [0, 1, 1, 0], [1, 0, 0, 0]], {}, marks=pytest.mark.full),
    ],
)
def test_an_encoder_infers_on_a_padded_batch(kept, options):
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, **options).eval()
    x, padding = random(3, 4, 8), torch.tensor(kept) == 0
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        found = copy.deepcopy(model).to("ocl")(x.to("ocl"), src_key_padding_mask=padding.to("ocl"))
    assert type(found) is torch.Tensor
    torch.testing.assert_close(found.cpu(), expected)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_a_padded_window_of_negative_infinities_keeps_its_gradient(ceil_mode):
    def gradient(device):
        x = torch.full((1, 1, 6, 6), -torch.inf)
        x[..., 3:, 2:] = torch.arange(12.0).view(3, 4)
        x = x.to(device).requires_grad_()
        y = torch.nn.functional.max_pool2d(x, 3, 2, 1, ceil_mode=ceil_mode)
        return torch.autograd.grad(y, x, torch.arange(1.0, 1 + y.numel()).view(y.shape).to(device))[0].cpu()

    torch.testing.assert_close(gradient("ocl"), gradient("cpu"))


EMPTY_CASES = {
    "no rows selected": lambda x: x.index_select(0, x.new_zeros(0, dtype=torch.int64)),
    "no rows added": lambda x: x.clone().index_add_(0, x.new_zeros(0, dtype=torch.int64), x[:0]),
    "losses": lambda x: functional.mse_loss(x[:0], x[:0] * 2) + functional.huber_loss(x[:0], x[:0] * 2),
    "group norm": lambda x: functional.group_norm(x[..., :0], 2),
    "no boundaries": lambda x: x[torch.bucketize(x[0, 0].detach(), x.new_zeros(0))],
}


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize("function", EMPTY_CASES.values(), ids=EMPTY_CASES)
def test_an_empty_part_of_a_batch(function):
    found, expected = (with_gradients(function, [random(3, 4, 2)], x, torch.float32) for x in ("ocl", "cpu"))
    torch.testing.assert_close(found, expected, equal_nan=True, check_device=False)


@pytest.mark.usefixtures("on_numpy")
def test_an_exponent_beyond_float32():
    x = torch.tensor([0.5, 1, 2])
    assert x.to("ocl").pow(1e39).tolist() == x.pow(1e39).tolist()
