"""Matmuls on matrix instructions: the real ones where the device has them, and their emulation elsewhere."""

from dataclasses import replace

import numpy as np
import pytest
from support.targets import TARGETS, atom_devices, launches, numbers

import symcl
import symcl.tensor as T
from symcl.codegen.matmul.async_copy import AsyncCopyTiling, SwappedAsyncCopyTiling
from symcl.codegen.matmul.register_staged import RegisterStagedTiling
from symcl.codegen.matmul.schedules import MatmulSchedule
from symcl.errors import SymclWarning
from symcl.linker.autotune import atom_check
from symcl.linker.opencl.device import OpenCLDevice
from symcl.opt.atoms import ATOMS


def results(outputs, kind, precision="float32", split_k=1, sizes=(0, -1)):
    """The outputs from each device, with its smallest and largest tiling of the kind. The slow emulation takes one."""
    kinds = kind if isinstance(kind, tuple) else (kind,)
    for device in atom_devices():
        for size in sizes[:1] if device.target.matrix_atom == "emulation" else sizes:

            def choose(writer, ranked, size=size):
                tilings = [schedule.tiling for schedule in ranked if type(schedule.tiling) in kinds]
                return MatmulSchedule(
                    sorted(tilings, key=lambda tiling: tiling.block_m * tiling.block_n)[size % len(tilings)], split_k
                )

            with symcl.change_flags(matmul_precision=precision):
                function = symcl.function([], outputs, device=device)
            function._runner._state.choose = choose
            yield function()


def operand(array, is_transposed):
    return symcl.shared(np.ascontiguousarray(array.T)).T if is_transposed else symcl.shared(array)


def error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def fma_loop(a, b):
    """A float32 loop of fused multiply-adds: each product is exact in float64, and each sum is rounded once."""
    total = np.zeros((len(a), b.shape[1]), "float32")
    with np.errstate(all="ignore"):
        for column, row in zip(a.T.astype("float64"), b):
            total = (total + np.outer(column, row)).astype("float32")
    return total


@pytest.mark.parametrize(
    ("m", "n", "k", "transposed", "split_k"),
    [
        (131, 77, 64, (False, False), 1),
        pytest.param(70, 132, 333, (True, True), 2, marks=pytest.mark.full),
        pytest.param(200, 40, 1000, (True, False), 3, marks=pytest.mark.full),
        pytest.param(65, 129, 100, (False, True), 1, marks=pytest.mark.full),
    ],
)
def test_3xtf32_is_as_accurate_as_a_plain_loop(m, n, k, transposed, split_k):
    a, b, bias = numbers(m, k), numbers(k, n), numbers(n)
    exact = a.astype("float64") @ b
    result = operand(a, transposed[0]) @ operand(b, transposed[1])
    for plain, finished in results([result, T.nnet.relu(result + bias)], RegisterStagedTiling, split_k=split_k):
        assert error(plain, exact) <= 2 * error(fma_loop(a, b), exact)
        np.testing.assert_array_equal(finished, np.maximum(plain + bias, 0))


def test_3xtf32_keeps_infinities_nan_and_extreme_magnitudes():
    a, b = numbers(131, 64), numbers(64, 77)
    special_a, special_b = a.copy(), b.copy()
    special_a[3, 5], special_a[70, 63], special_a[130, 0], special_a[9, 9] = np.inf, np.nan, -np.inf, 1e38
    special_b[5, 2], special_b[7, 76], special_b[0, 40] = 0, np.inf, 1
    for left, right in ((special_a, special_b), (a * np.float32(1e-37), b * np.float32(1e30))):
        wanted = fma_loop(left, right)
        finite = np.isfinite(wanted)
        for (got,) in results([symcl.shared(left) @ symcl.shared(right)], RegisterStagedTiling):
            np.testing.assert_array_equal(np.where(finite, 0, got), np.where(finite, 0, wanted))
            scale = np.where(finite, np.abs(wanted), 0).max(1, keepdims=True).astype("float64") + 1e-30
            np.testing.assert_allclose((got / scale)[finite], (wanted / scale)[finite], rtol=0, atol=1e-6)


@pytest.mark.full
@pytest.mark.parametrize("transposed", [(False, True), (True, False)])
def test_float16_matmuls_accumulate_in_float32(transposed):
    a, b = numbers(136, 200, dtype="float16"), numbers(200, 72, dtype="float16")
    for (got,) in results([operand(a, transposed[0]) @ operand(b, transposed[1])], AsyncCopyTiling):
        assert got.dtype == "float16"
        assert error(got, a.astype("float64") @ b) < 3e-4  # the result's own rounding


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "precision", "least", "most"),
    [
        (RegisterStagedTiling, "tf32", 1e-5, 5e-4),
        (AsyncCopyTiling, "tf32", 1e-5, 1e-3),
        (AsyncCopyTiling, "bfloat16", 1e-3, 4e-3),
    ],
)
def test_lower_precisions_on_a_padded_strided_convolution(kind, precision, least, most):
    x, w = numbers(3, 8, 11, 9), numbers(24, 8, 3, 3)

    def outputs(dtype):
        images = symcl.shared(x.astype(dtype))
        y = T.nnet.conv2d(images, symcl.shared(w.astype(dtype)), border_mode=1, subsample=(2, 1))
        return [y, symcl.grad((y * y).sum(), images)]

    wanted = symcl.function([], outputs("float64"), device="numpy")()
    for got in results(outputs("float32"), kind, precision, sizes=(0,)):
        assert least < error(got[0], wanted[0]) < most
        assert error(got[1], wanted[1]) < 2 * most


def test_padded_bfloat16_operands_pass_through_registers():
    """Their loads past an edge go to a buffer of zeros, which the plan must be able to upload."""
    x, w = np.round(3 * numbers(2, 5, 7, 6)), np.round(3 * numbers(6, 5, 3, 3))
    y = T.nnet.conv2d(symcl.shared(x), symcl.shared(w), border_mode=1)
    for (got,) in results([y], RegisterStagedTiling, "bfloat16", sizes=(0,)):
        np.testing.assert_array_equal(got, symcl.function([], y, device="numpy")())


@pytest.mark.parametrize(
    ("precision", "m", "n"),
    [
        ("float32", 300, 132),
        pytest.param("tf32", 384, 128, marks=pytest.mark.full),
    ],
)
def test_persistent_kernels(precision, m, n):
    """Small integers are exact in every format, and so are the tiny ones that make some tiles start again."""
    a, b, added = (np.round(3 * numbers(*shape)) for shape in ((m, 96), (n, 96), (m, n)))
    a[:128] *= np.float32(2**-110)
    added[:128] = 0
    for device in atom_devices():
        target = replace(device.target, compute_units=2, local_memory=device.info.target.local_memory)

        def choose(writer, ranked):
            tilings = [schedule.tiling for schedule in ranked if isinstance(schedule.tiling, RegisterStagedTiling)]
            if writer.setting.target.matrix_atom == "emulation":  # it is slow, so it takes the smallest that will do
                tilings = [t for t in tilings if t.occupancy == 1]
                return MatmulSchedule(min(tilings, key=lambda tiling: tiling.block_m * tiling.block_n), 1)
            return MatmulSchedule(max(tilings, key=lambda tiling: tiling.block_m * tiling.block_n), 1)

        with symcl.change_flags(matmul_precision=precision):
            result = symcl.shared(a) @ symcl.shared(b).T + symcl.shared(added)
            function = symcl.function([], result, device=OpenCLDevice(device.info, target))
        function._runner._state.choose = choose
        np.testing.assert_array_equal(function(), a.astype("float64") @ b.T + added)
        assert (function._runner.kernels()[-1].work_groups == 2) == (target.matrix_atom != "mma")


@pytest.mark.parametrize(
    ("kind", "transposed", "m", "n", "split_k"),
    [
        (SwappedAsyncCopyTiling, (False, False), 67, 76, 1),
        (AsyncCopyTiling, (True, True), 68, 67, 1),
        pytest.param(SwappedAsyncCopyTiling, (False, False), 259, 132, 2, marks=pytest.mark.full),
        pytest.param(AsyncCopyTiling, (True, True), 132, 258, 2, marks=pytest.mark.full),
        pytest.param(AsyncCopyTiling, (False, True), 129, 257, 1, marks=pytest.mark.full),
    ],
)
def test_tf32_operands_are_copied_in_either_order(kind, transposed, m, n, split_k):
    a, b, added = (np.round(3 * numbers(*shape)) for shape in ((m, 164), (164, n), (m, n)))
    output = operand(a, transposed[0]) @ operand(b, transposed[1]) + symcl.shared(added)
    for (got,) in results([output], kind, "tf32", split_k, sizes=(0, 2, 3, -1)):
        np.testing.assert_array_equal(got, a @ b + added)


def test_a_tf32_weight_gradient_copies_its_windows():
    x, w, grad_output = (np.round(3 * numbers(*shape)) for shape in ((2, 60, 7, 6), (12, 60, 3, 3), (2, 7, 6, 12)))

    def gradient(dtype):
        filters = symcl.shared(w.astype(dtype))
        y = T.nnet.conv2d(symcl.shared(x.astype(dtype)), filters, border_mode=1)
        return symcl.grad(
            None, filters, known_grads={y: symcl.shared(grad_output.astype(dtype)).dimshuffle(0, 3, 1, 2)}
        )

    for (got,) in results([gradient("float32")], AsyncCopyTiling, "tf32"):
        np.testing.assert_array_equal(got, symcl.function([], gradient("float64"), device="numpy")())


def test_tf32_errors_do_not_pile_up_from_layer_to_layer():
    """Truncating the operands, as the instructions do, would shrink the result by 7e-4 in each layer."""
    x, filters = np.abs(numbers(1, 8, 8, 8)), [np.abs(numbers(8, 8, 1, 1, seed=seed)) / 6 for seed in range(6)]

    def output(dtype):
        y = symcl.shared(x.astype(dtype))
        for w in filters:
            y = T.nnet.conv2d(y, symcl.shared(w.astype(dtype)))
        return y

    for (got,) in results([output("float32")], (AsyncCopyTiling, SwappedAsyncCopyTiling), "tf32", sizes=(0,)):
        assert error(got, symcl.function([], output("float64"), device="numpy")()) < 5e-4


def test_three_channel_images_and_their_gradients():
    x, w = numbers(2, 3, 13, 12), numbers(8, 3, 5, 5)

    def outputs(dtype):
        images, filters = symcl.shared(x.astype(dtype)), symcl.shared(w.astype(dtype))
        y = T.nnet.conv2d(images, filters, border_mode=2, subsample=(2, 2))
        return [y, *symcl.grad((y * y).sum(), [images, filters])]

    wanted = symcl.function([], outputs("float64"), device="numpy")()
    for device in atom_devices():
        for got, right in zip(symcl.function([], outputs("float32"), device=device)(), wanted, strict=True):
            assert error(got, right) < 1e-6


def test_instructions_that_fail_their_check_are_not_used(monkeypatch):
    real = symcl.get_device()
    device = OpenCLDevice(real.info, TARGETS["gpu"])
    monkeypatch.setattr(atom_check, "atoms_for", lambda target: [replace(ATOMS["mma"], name="broken")])
    monkeypatch.setitem(ATOMS, "broken", replace(ATOMS["mma"], options=("-no-such-option",)))
    a, b = numbers(20, 64), numbers(64, 12)
    function = symcl.function([], symcl.shared(a) @ symcl.shared(b), device=device)
    with pytest.warns(SymclWarning, match="broken instructions .* are not used"):
        assert error(function(), a.astype("float64") @ b) < 1e-6
    assert launches(function) == ["matmul_portable"]


def test_vendor_kernels_can_be_turned_off():
    a = symcl.shared(numbers(512, 512))
    with symcl.change_flags(vendor_kernels=False):
        function = symcl.function([], a @ a, device=atom_devices()[0])
    assert error(function(), a.get_value().astype("float64") @ a.get_value()) < 1e-6
    assert launches(function) == ["matmul_portable"]
