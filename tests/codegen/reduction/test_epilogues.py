"""Reduction epilogues: column reductions fused into a matmul or into Winograd's output transform."""

from dataclasses import replace

import numpy as np
import pytest
from support.targets import assert_close, atom_devices, checked_in_float64, device_for, launches, numbers

import symcl
import symcl.tensor as T
from symcl.codegen.matmul.async_copy import AsyncCopyTiling, SwappedAsyncCopyTiling
from symcl.codegen.matmul.portable import PORTABLE_TILINGS
from symcl.codegen.matmul.register_staged import RegisterStagedTiling
from symcl.codegen.matmul.schedules import MatmulSchedule
from symcl.codegen.reduction import epilogues
from symcl.linker.opencl.device import OpenCLDevice
from symcl.opt.lowering import winograd
from symcl.opt.scheduling import fusion
from symcl.opt.scheduling.groups import Group
from symcl.tensor.nnet.bn import batch_normalization_train

full = pytest.mark.full


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(fusion, "_LEAST_FOR_EPILOGUE", 0)
    monkeypatch.setattr(Group, "takes_whole_rows", lambda *_: False)


def fused_into(function):
    """The templates of the kernels that have a reduction epilogue."""
    pairs = zip(launches(function), function._runner.kernels())
    return [
        name for name, k in pairs if k.groups[0].reduction_epilogue and k.groups[0].reduction_epilogue.group in k.groups
    ]


def always(tiling, split_k=1):
    return lambda writer, ranked: MatmulSchedule(tiling, split_k)


def statistics(y):
    ones = T.ones((y.shape[1],), y.dtype)
    return list(batch_normalization_train(y, ones, ones, (0, *range(2, y.ndim))))


def normalised(a, b):
    return statistics(a @ b)


@pytest.mark.parametrize(
    "tiling",
    [pytest.param(t, marks=[full] * (n not in (0, 7))) for n, t in enumerate(PORTABLE_TILINGS) if t.block_m >= 32],
)
def test_each_portable_tiling_gives_statistics(tiling):
    device = OpenCLDevice(symcl.get_device().info, replace(device_for("gpu").target, local_memory=48 * 1024 - 64))
    if tiling.fits(device.target, 4):
        function = checked_in_float64(normalised, [numbers(261, 19), numbers(19, 140)], device, always(tiling))
        assert fused_into(function) == ["matmul_portable"] and len(launches(function)) == 3
    else:
        assert tiling.k_slices * tiling.block_m * tiling.block_n * 4 >= device.target.local_memory


@pytest.mark.parametrize(
    ("kind", "precision", "is_transposed"),
    [
        (RegisterStagedTiling, "float32", False),
        pytest.param(RegisterStagedTiling, "tf32", True, marks=full),
        (AsyncCopyTiling, "tf32", True),
        pytest.param(SwappedAsyncCopyTiling, "tf32", False, marks=full),
    ],
)
def test_matrix_instructions_give_statistics(kind, precision, is_transposed):
    """Small integers are exact in every format. With two compute units, a work-group may take several tiles."""
    a, b = np.round(3 * numbers(301, 64)), np.round(3 * numbers(*((140, 64) if is_transposed else (64, 140))))
    for device in atom_devices():
        device = OpenCLDevice(device.info, replace(device.target, compute_units=2))
        for size in range(1 if device.target.matrix_atom == "emulation" else 7):

            def choose(writer, ranked, size=size):
                tilings = [s.tiling for s in ranked if type(s.tiling) is kind]
                tilings = sorted(
                    (t for t in tilings if t.fits_reduction(3, writer.setting.target)),
                    key=lambda t: t.block_m * t.block_n,
                )
                return MatmulSchedule(tilings[size % len(tilings)], 1)

            with symcl.change_flags(matmul_precision=precision):
                function = checked_in_float64(
                    lambda a, b: normalised(a, b.T if is_transposed else b), [a, b], device, choose
                )
            assert fused_into(function) == [
                "matmul_register_staged" if kind is RegisterStagedTiling else "matmul_async_copy"
            ]


def residual_block(x, first, second, gamma, beta, grad_output, groups=1):
    def layer(x, filters):
        y = T.nnet.conv2d(x, filters, border_mode="half", num_groups=groups)
        return batch_normalization_train(y, gamma, beta, "spatial")[0]

    y = layer(T.nnet.relu(layer(x, first), grad_at_zero=0), second)
    return [y, *symcl.grad(None, [first, second, gamma, beta], known_grads={y: grad_output})]


def block_arrays(samples, channels, height, width, groups=1):
    images, filters = (samples, channels, height, width), (channels, channels // groups, 3, 3)
    shapes = [images, filters, filters, (channels,), (channels,), images]
    return [numbers(*shape, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("groups", [1, pytest.param(2, marks=full)])
def test_convolutions_give_statistics_and_the_sums_of_their_gradients(groups):
    arrays = block_arrays(3, 8 * groups, 7, 6, groups)
    function = checked_in_float64(
        lambda *x: residual_block(*x, groups), arrays, choose=always(PORTABLE_TILINGS[6]), tolerance=1e-4
    )
    assert fused_into(function) == ["matmul_portable"] * 3


@pytest.mark.parametrize(
    "shape",
    [(3, 35, 7, 10), *(pytest.param(shape, marks=full) for shape in ((2, 8, 8, 4), (9, 5, 1, 2), (1, 3, 3, 3)))],
)
def test_winograd_gives_them_too_and_leaves_out_what_lies_past_the_edge(shape, monkeypatch):
    monkeypatch.setattr(winograd, "pays", lambda *_: True)
    function = checked_in_float64(residual_block, block_arrays(*shape), tolerance=2e-4)
    assert fused_into(function) == ["output_transform"] * 3


@pytest.mark.parametrize("target", ["gpu", "cpu", pytest.param("wide_cpu", marks=full)])
def test_winograd_takes_a_bias_a_residual_and_an_activation(target, monkeypatch):
    def block(x, filters, bias):
        x = T.tanh(x)
        y = T.nnet.relu(T.nnet.conv2d(x, filters, border_mode="half") + bias[:, None, None] + x)
        return [T.nnet.conv2d(y, filters)]

    monkeypatch.setattr(winograd, "pays", lambda *_: True)
    function = checked_in_float64(block, [numbers(2, 21, 9, 6), numbers(21, 21, 3, 3), numbers(21)], device_for(target))
    (reader,) = [k for k in function._runner.kernels() if any(getattr(x, "shape", 0) == (21,) for x in k.arguments)]
    assert reader.groups[0].anchor and len(reader.written) == 1


def test_winograd_with_one_output_channel(monkeypatch):
    monkeypatch.setattr(winograd, "pays", lambda *_: True)
    checked_in_float64(
        lambda x, w: [T.nnet.conv2d(x, w)], [numbers(2, 2, 6, 19), numbers(1, 2, 3, 3)], device_for("cpu")
    )


@pytest.mark.parametrize(
    ("is_winograd", "shape"),
    [(True, (8, 2, 10, 6)), (False, (5, 2, 9, 11)), pytest.param(True, (160, 2, 14, 14), marks=full)],
)
def test_many_tiles_with_unequal_counts(is_winograd, shape, monkeypatch):
    """The second kernel's lanes then take neighbouring tiles. The data drift, so that a wrong weight shows."""
    monkeypatch.setattr(epilogues, "_MANY_PARTS", 2)
    monkeypatch.setattr(winograd, "pays", lambda *_: is_winograd)
    x = numbers(*shape) + np.linspace(0, 9, np.prod(shape)).reshape(shape)

    def layer(x, filters):
        return statistics(T.nnet.conv2d(x, filters, border_mode="half"))[1:]

    function = checked_in_float64(layer, [x, numbers(8, 2, 3, 3)], choose=always(PORTABLE_TILINGS[6]))
    assert len(fused_into(function)) == 1


def test_a_large_mean_does_not_spoil_the_variance():
    a, b, offset = np.round(3 * numbers(999, 8)), np.round(3 * numbers(8, 12)), np.float32(2**15)
    function = checked_in_float64(
        lambda a, b: statistics(a @ b + offset)[2:], [a, b], choose=always(PORTABLE_TILINGS[6]), tolerance=1e-4
    )
    assert fused_into(function) == ["matmul_portable"]


def test_what_is_not_finite_stays_in_its_column():
    a, b, added = numbers(150, 8), numbers(8, 12), np.zeros((150, 12), "float32")
    added[149, 1], added[0, 5], added[70, 6], added[3, 11] = np.inf, np.nan, -np.inf, np.inf
    for reduce in (lambda y: statistics(y)[1:], lambda y: [y.max(0), y.min(0), y.sum(0)]):
        function = checked_in_float64(
            lambda a, b, c, reduce=reduce: reduce(a @ b + c), [a, b, added], choose=always(PORTABLE_TILINGS[6])
        )
        assert fused_into(function) == ["matmul_portable"]


def test_results_that_only_the_reduction_reads_are_not_stored():
    function = checked_in_float64(
        lambda a, b: [T.tanh(a @ b).sum(0)], [numbers(200, 8), numbers(8, 12)], choose=always(PORTABLE_TILINGS[6])
    )
    assert max(tensor.size for kernel in function._runner.kernels() for tensor in kernel.written) < 200


@pytest.mark.parametrize(
    ("build", "columns", "schedule"),
    [
        (normalised, 12, (PORTABLE_TILINGS[6], 2)),
        (normalised, 13, (PORTABLE_TILINGS[6], 1)),
        (normalised, 12, (PORTABLE_TILINGS[-1], 1)),
        (lambda a, b: [(a @ b).sum(1)], 12, (PORTABLE_TILINGS[6], 1)),
        (lambda a, b: [(a @ b).argmax(0)], 12, (PORTABLE_TILINGS[6], 1)),
        (lambda a, b: [(a @ b)[1:].sum(0)], 12, (PORTABLE_TILINGS[6], 1)),
        (lambda a, b: [(a @ b).reshape((-1, 6)).sum(0)], 12, (PORTABLE_TILINGS[6], 1)),
        (lambda a, b: [((a @ b) * (a @ b)[::-1]).sum(0)], 12, (PORTABLE_TILINGS[6], 1)),
        (lambda a, b: [((a @ b) * T.cumsum(a @ b, 0)).sum(0)], 12, (PORTABLE_TILINGS[6], 1)),
    ],
    ids=["split-K", "ragged", "short tiles", "rows", "positions", "slice", "reshaped", "reversed", "detour"],
)
def test_other_reductions_keep_their_own_kernels(build, columns, schedule):
    assert not fused_into(checked_in_float64(build, [numbers(90, 70), numbers(70, columns)], choose=always(*schedule)))


def test_the_pass_can_be_turned_off():
    mode = symcl.Mode().excluding("epilogue_fusion")
    assert not fused_into(
        checked_in_float64(normalised, [numbers(90, 8), numbers(8, 12)], choose=always(PORTABLE_TILINGS[6]), mode=mode)
    )


@pytest.mark.parametrize("is_winograd", [False, pytest.param(True, marks=full)])
def test_changing_sizes(is_winograd, monkeypatch):
    monkeypatch.setattr(winograd, "pays", lambda *_: is_winograd)
    monkeypatch.setattr("symcl.linker.planning.sizes._STATIC_PLANS", 1)
    x = T.ftensor4()
    outputs = statistics(T.nnet.conv2d(x, symcl.shared(numbers(8, 4, 3, 3)), border_mode="half"))
    function, exact = (symcl.function([x], outputs, device=device) for device in (device_for("gpu"), "numpy"))
    function._runner._state.choose = always(PORTABLE_TILINGS[6])
    for samples, height in ((2, 5), (3, 6), (9, 15), (4, 2), (2, 8)):
        assert_close(function(value := numbers(samples, 4, height, 7)), exact(value), 1e-4)
    assert len(fused_into(function)) == 1


def test_in_a_loop():
    def steps(rows, w):
        return list(symcl.scan(lambda x, mean: statistics((x + mean) @ w)[1], rows, T.zeros_like(w[0]))[:1])

    assert fused_into(
        checked_in_float64(steps, [numbers(3, 70, 8), numbers(8, 8)], choose=always(PORTABLE_TILINGS[6]))
    ) == ["matmul_portable"]


def test_explain_and_debug_mode_know_both_kernels():
    arrays, options = [numbers(90, 8), numbers(8, 12)], {"choose": always(PORTABLE_TILINGS[6])}
    report = str(checked_in_float64(normalised, arrays, **options).explain())
    assert "3 kernels" in report and report.count("combines the splits") == 1
    assert fused_into(checked_in_float64(normalised, arrays, mode="DebugMode", **options))


@full
@pytest.mark.parametrize("flags", [{}, {"vendor_kernels": False}])
def test_a_large_block_on_the_device_itself_repeats_its_bits(flags):
    with symcl.change_flags(**flags):
        function = checked_in_float64(residual_block, block_arrays(16, 128, 14, 14), device_for("real"), tolerance=2e-3)
    for first, again in zip(function(), function()):
        np.testing.assert_array_equal(first, again)
