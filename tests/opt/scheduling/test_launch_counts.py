"""What fuses into one launch, and what each pass is responsible for. Every result is checked too."""

import numpy as np
import pytest
from support.targets import assert_close, checked_function, device_for, launches, numbers

import symcl
import symcl.tensor as T

x, y, z = T.fmatrices("x", "y", "z")
u, v, w = T.fvectors("u", "v", "w")
images, filters = T.ftensor4s("images", "filters")
HALF = np.float32(0.5)


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return device_for(request.param)


def work(function):
    """The launches apart from a CPU's packing of operands, which comes first."""
    names = launches(function)
    packs = function.device.target.is_cpu and any("matmul" in name for name in names) and names[0] == "map"
    return ["matmul" if name.startswith("matmul_") else name for name in names[packs:]]


def test_an_elementwise_chain_is_one_launch(device):
    a, b, c = (numbers(1003, seed=seed) for seed in range(3))
    function = symcl.function([u, v, w], T.tanh(u * v + w) * T.nnet.sigmoid(u) + 0.5 * v * v, device=device)
    assert_close([function(a, b, c)], [np.tanh(a * b + c) / (1 + np.exp(-a)) + 0.5 * b * b])
    assert launches(function) == ["map"]


def test_a_dense_layer_is_one_launch(device):
    a, b, c = numbers(37, 50), numbers(50, 21), numbers(21)
    function = symcl.function([x, y, u], T.nnet.relu(T.dot(x, y) + u), device=device)
    assert_close([function(a, b, c)], [np.maximum(a @ b + c, 0)])
    assert work(function) == ["matmul"]


@pytest.mark.parametrize("shape", [(33, 100), (64, 1024)])
def test_a_row_softmax_is_one_launch(device, shape):
    function, powers = symcl.function([x], T.nnet.softmax(x), device=device), np.exp(numbers(*shape))
    assert_close([function(numbers(*shape))], [powers / powers.sum(1, keepdims=True)])
    assert launches(function) == ["reduction"]


def test_maps_fuse_through_broadcasts_and_views(device):
    output = T.tanh((x.T[::-1, 1::2] * u).reshape((5, -1)) + T.concatenate([v, v * 2])) - x[0, 0]
    function = checked_function([x, u, v], [output], [numbers(12, 10), numbers(6), numbers(6, seed=1)], device)
    assert launches(function) == ["map"]


def test_several_outputs_share_one_group(device):
    powers = T.exp(x + u)
    function = checked_function([x, u], [powers, powers * x, powers > 1], [numbers(9, 11), numbers(11)], device)
    (kernel,) = function._runner.kernels()
    assert (len(kernel.groups), len(kernel.written), kernel.text.count("exp(") <= 4) == (1, 3, True)


def test_maps_and_siblings_fuse_into_a_reduction(device):
    errors = T.tanh(x - u) ** 2
    outputs = [T.sqrt(errors.sum(1)), errors.max(1), errors.argmin(1)]
    assert launches(checked_function([x, u], outputs, [numbers(19, 70), numbers(70)], device)) == ["reduction"]


def test_scaled_and_transposed_matmuls_are_one_matmul(device):
    output = HALF * T.dot(x.T, y.T) + 3 * z
    assert work(checked_function([x, y, z], [output], [numbers(13, 17), numbers(19, 13), numbers(17, 19)], device)) == [
        "matmul"
    ]


def test_a_sum_of_a_broadcast_product_is_a_matmul(device):
    output = (x[:, :, None] * y[None]).sum(1)
    assert work(checked_function([x, y], [output], [numbers(17, 13), numbers(13, 19)], device)) == ["matmul"]


def test_an_epilogue_may_hold_work_that_is_older_than_the_matmul(device):
    powers = T.exp(z)
    outputs = [powers, x @ y, T.tanh(powers), T.tanh(powers) * (x @ y)]
    function = checked_function([x, y, z], outputs, [numbers(8, 8, seed=seed) for seed in range(3)], device)
    assert work(function) == ["matmul"]


@pytest.mark.parametrize(
    ("filter_shape", "groups", "kind"),
    [((8, 8, 1, 1), 1, "matmul"), ((8, 8, 3, 3), 1, "matmul"), ((8, 1, 3, 3), 8, "map")],
    ids=["1x1", "3x3", "depthwise"],
)
def test_a_convolution_takes_its_bias_and_activation_and_copies_no_windows(device, filter_shape, groups, kind):
    convolved = T.nnet.conv2d(images, filters, border_mode="half", num_groups=groups)
    arguments = [numbers(2, 8, 14, 15), numbers(*filter_shape), numbers(8)]
    function = checked_function([images, filters, u], [T.nnet.relu(convolved + u[:, None, None])], arguments, device)
    kernels = function._runner.kernels()
    (reader,) = [k for k in kernels if any(getattr(tensor, "shape", None) == (8,) for tensor in k.arguments)]
    assert reader.name.removeprefix("cpu_").startswith(kind) and len(kernels) <= 3
    assert max(tensor.size for kernel in kernels for tensor in kernel.written) < 1.5 * arguments[0].size


def test_a_convolutions_gradients_copy_no_windows(device):
    cost = (T.nnet.conv2d(images, filters, border_mode="half") ** 2).sum()
    arguments = [numbers(2, 8, 14, 15), numbers(8, 8, 3, 3)]
    function = checked_function([images, filters], symcl.grad(cost, [images, filters]), arguments, device)
    assert sum("matmul" in name for name in launches(function)) == 3
    assert max(t.size for kernel in function._runner.kernels() for t in kernel.written) < 1.5 * arguments[0].size


def with_and_without(name, inputs, outputs, arguments, device):
    modes = (symcl.Mode(), symcl.Mode().excluding(name))
    return [checked_function(inputs, outputs, arguments, device, mode=mode) for mode in modes]


def test_without_fusion(device):
    on, off = with_and_without("fusion", [x], [T.tanh(x * x).sum(1)], [numbers(7, 9)], device)
    assert (launches(on), launches(off)[:3]) == (["reduction"], ["map", "map", "reduction"])


def test_without_epilogue_fusion(device):
    on, off = with_and_without("epilogue_fusion", [x, y], [T.tanh(x @ y)], [numbers(7, 9), numbers(9, 5)], device)
    assert (work(on), work(off)) == (["matmul"], ["matmul", "map"])


def test_without_launch_packing(device):
    on, off = with_and_without("launch_packing", [x, u], [x * 2, u + 1], [numbers(7, 9), numbers(5)], device)
    assert (launches(on), launches(off)) == (["map"], ["map", "map"])


def test_without_convolution(device):
    arguments = [numbers(2, 4, 7, 6), numbers(5, 4, 3, 3)]
    on, off = with_and_without("convolution", [images, filters], [T.nnet.conv2d(images, filters)], arguments, device)
    assert ["matmul" in " ".join(launches(function)) for function in (on, off)] == [True, False]


def test_without_layout(device):
    arguments, output = [numbers(2, 4, 7, 6), numbers(5, 4, 3, 3)], T.nnet.conv2d(T.tanh(images), filters)

    def orders(function):
        written = [tensor for kernel in function._runner.kernels() for tensor in kernel.written]
        return [tensor.order or (0, 1, 2, 3) for tensor in written if tensor.shape == arguments[0].shape]

    on, off = with_and_without("layout", [images, filters], [output], arguments, device)
    assert (0, 2, 3, 1) in orders(on) and orders(off) == [(0, 1, 2, 3)]


@pytest.mark.parametrize(("window", "stride", "features"), [((3, 3), 1, 8), ((3, 3), 2, 16), ((5, 4), 2, 8)])
def test_a_depthwise_weight_gradient_reads_the_images_in_one_kernel(device, window, stride, features):
    errors = T.ftensor4()
    convolved = T.nnet.conv2d(images, filters, border_mode=2, subsample=stride, num_groups=8)
    arguments = [numbers(3, 8, 11, 9), numbers(features, 1, *window)]
    arguments.append(numbers(*convolved.shape.eval({images: arguments[0], filters: arguments[1]})))
    gradient = symcl.grad(None, filters, known_grads={convolved: errors})
    function = checked_function([images, filters, errors], [gradient], arguments, device, on_unused_input="ignore")
    groups = [group for kernel in function._runner.kernels() for group in kernel.groups if group.reduces]
    assert [sum(member.reducer is not None for member in group.members) for group in groups] == [
        9 if window == (3, 3) else 4
    ]


def test_a_mask_is_computed_again_rather_than_loaded(device):
    normalised = (x - u) * v
    active = T.nnet.relu(normalised, grad_at_zero=0)
    outputs = [active @ y, symcl.grad(None, v, known_grads={active: z})]
    arguments = [numbers(4200, 64), numbers(64, 5), numbers(4200, 64, seed=1), numbers(64), numbers(64, seed=1)]
    function = checked_function([x, y, z, u, v], outputs, arguments, device)
    kernels = function._runner.kernels()
    (stored,) = [tensor for kernel in kernels for tensor in kernel.written if tensor.shape == (4200, 64)]
    assert all("matmul" in kernel.name for kernel in kernels if stored in set(kernel.arguments) - set(kernel.written))
