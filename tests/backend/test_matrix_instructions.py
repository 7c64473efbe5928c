"""Products on matrix instructions: the real ones where the device has them, and their stand-in elsewhere."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import symcl
import symcl.tensor as T
from backend.targets import TARGETS, launches, numbers
from symcl.codegen.atoms import ATOMS, atoms_for
from symcl.codegen.copied_products import CopiedTiling
from symcl.codegen.fragment_products import FragmentTiling
from symcl.codegen.schedules import Schedule
from symcl.errors import SymclWarning
from symcl.linker import atom_check
from symcl.linker.opencl import OpenCLDevice


@cache
def devices():
    """The default device with each of its atoms, or else with the stand-in."""
    real = symcl.get_device()
    targets = [replace(real.target, matrix_atom=atom.name) for atom in atoms_for(real.target)]
    stand_in = replace(TARGETS["gpu"], matrix_atom="stand_in", local_memory=min(real.target.local_memory, 2**16))
    return [OpenCLDevice(real.info, target) for target in targets or [stand_in]]


def results(outputs, kind, precision="float32", parts=1, sizes=(0, -1)):
    """The outputs from each device, with its smallest and largest tiling of the kind. The slow stand-in takes one."""
    for device in devices():
        for size in sizes[:1] if device.target.matrix_atom == "stand_in" else sizes:

            def choose(hooks, ranked, size=size):
                tilings = [schedule.tiling for schedule in ranked if isinstance(schedule.tiling, kind)]
                return Schedule(sorted(tilings, key=lambda tiling: tiling.rows * tiling.columns)[size], parts)

            with symcl.change_flags(matmul_precision=precision):
                function = symcl.function([], outputs, device=device)
            function._runner._session.choose = choose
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
    ("rows", "columns", "depth", "transposed", "parts"),
    [
        (131, 77, 64, (False, False), 1),
        pytest.param(70, 132, 333, (True, True), 2, marks=pytest.mark.full),
        pytest.param(200, 40, 1000, (True, False), 3, marks=pytest.mark.full),
        pytest.param(65, 129, 100, (False, True), 1, marks=pytest.mark.full),
    ],
)
def test_float32_is_as_accurate_as_a_plain_loop(rows, columns, depth, transposed, parts):
    a, b, bias = numbers(rows, depth), numbers(depth, columns), numbers(columns)
    exact = a.astype("float64") @ b
    product = operand(a, transposed[0]) @ operand(b, transposed[1])
    for plain, finished in results([product, T.nnet.relu(product + bias)], FragmentTiling, parts=parts):
        assert error(plain, exact) <= 2 * error(fma_loop(a, b), exact)
        np.testing.assert_array_equal(finished, np.maximum(plain + bias, 0))


def test_float32_keeps_infinities_nan_and_extreme_magnitudes():
    a, b = numbers(131, 64), numbers(64, 77)
    special_a, special_b = a.copy(), b.copy()
    special_a[3, 5], special_a[70, 63], special_a[130, 0], special_a[9, 9] = np.inf, np.nan, -np.inf, 1e38
    special_b[5, 2], special_b[7, 76], special_b[0, 40] = 0, np.inf, 1
    for left, right in ((special_a, special_b), (a * np.float32(1e-37), b * np.float32(1e30))):
        wanted = fma_loop(left, right)
        finite = np.isfinite(wanted)
        for (got,) in results([symcl.shared(left) @ symcl.shared(right)], FragmentTiling):
            np.testing.assert_array_equal(np.where(finite, 0, got), np.where(finite, 0, wanted))
            scale = np.where(finite, np.abs(wanted), 0).max(1, keepdims=True).astype("float64") + 1e-30
            np.testing.assert_allclose((got / scale)[finite], (wanted / scale)[finite], rtol=0, atol=1e-6)


@pytest.mark.full
@pytest.mark.parametrize("transposed", [(False, True), (True, False)])
def test_float16_products_accumulate_in_float32(transposed):
    a, b = numbers(136, 200, dtype="float16"), numbers(200, 72, dtype="float16")
    for (got,) in results([operand(a, transposed[0]) @ operand(b, transposed[1])], CopiedTiling):
        assert got.dtype == "float16"
        assert error(got, a.astype("float64") @ b) < 3e-4  # the result's own rounding


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "precision", "least", "most"),
    [(FragmentTiling, "tf32", 1e-5, 5e-4), (CopiedTiling, "tf32", 1e-5, 1e-3), (CopiedTiling, "bfloat16", 1e-3, 4e-3)],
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


def test_instructions_that_fail_their_check_are_not_used(monkeypatch):
    real = symcl.get_device()
    device = OpenCLDevice(real.info, TARGETS["gpu"])
    monkeypatch.setattr(atom_check, "atoms_for", lambda target: [replace(ATOMS["mma"], name="broken")])
    monkeypatch.setitem(ATOMS, "broken", replace(ATOMS["mma"], options=("-no-such-option",)))
    a, b = numbers(20, 64), numbers(64, 12)
    function = symcl.function([], symcl.shared(a) @ symcl.shared(b), device=device)
    with pytest.warns(SymclWarning, match="broken instructions .* are not used"):
        assert error(function(), a.astype("float64") @ b) < 1e-6
    assert launches(function) == ["product"]


def test_vendor_kernels_can_be_turned_off():
    a = symcl.shared(numbers(512, 512))
    with symcl.change_flags(vendor_kernels=False):
        function = symcl.function([], a @ a, device=devices()[0])
    assert error(function(), a.get_value().astype("float64") @ a.get_value()) < 1e-6
    assert launches(function) == ["product"]
