"""Matrix products: every tiling, each of the CPU's ways, and the products that are reductions."""

import numpy as np
import pytest
from support.targets import atom_devices, device_for, launches

import symcl
import symcl.tensor as T
from structured.patterns import BOUND, PAIRS, array, assert_sums
from symcl.codegen.matmul import writer
from symcl.codegen.matmul.async_copy import Copying
from symcl.codegen.matmul.portable import TILINGS
from symcl.codegen.matmul.register_staged import FragmentTiling
from symcl.codegen.matmul.schedules import Schedule

full = pytest.mark.full


def check(rows, depth, columns, device, choose=None, transposed=False, dtype="float32", pairs=PAIRS, bound=BOUND):
    a, b = T.matrix(dtype=dtype), T.matrix(dtype=dtype)
    right = (b.T if transposed else b).astype("float32")
    function = symcl.function([a, b], [a.astype("float32") @ right], device=device)
    function._runner._state.choose = choose
    for first, second in pairs:
        arrays = (
            array(first, (rows, depth), dtype),
            array(second, (columns, depth) if transposed else (depth, columns), dtype),
        )
        reference = lambda a, b: [np.einsum("ik,jk" if transposed else "ik,kj", a, b)]  # noqa: E731
        assert_sums(function, reference, arrays, f"{first} @ {second}", bound)
    return function


@pytest.mark.parametrize(
    "tiling", [pytest.param(tiling, marks=[full] * (n != 13), id=str(n)) for n, tiling in enumerate(TILINGS)]
)
def test_portable_tilings(tiling):
    """One work-group takes the whole depth, as it does when the result is large enough to fill the device."""
    check(9, 2500 * tiling.slices, 12, device_for("gpu"), lambda *_: Schedule(tiling, 1))


@full
def test_a_depth_in_parts():
    assert launches(check(6, 30_000, 8, device_for("gpu"))) == ["matmul_portable", "reduction"]


def smallest(kind):
    def choose(hooks, ranked):
        tilings = [schedule.tiling for schedule in ranked if isinstance(schedule.tiling, kind)]
        return Schedule(min(tilings, key=lambda tiling: tiling.rows * tiling.columns), 1)

    return choose


@full
def test_float32_on_matrix_instructions(monkeypatch):
    for device in atom_devices():
        if device.target.matrix_atom == "stand_in":  # too slow for a sum that needs blocks, so they are made short
            monkeypatch.setattr(writer, "BLOCK_TERMS", 2)
        else:
            check(3, 160_000, 4, device, smallest(FragmentTiling))
        check(40, 170, 20, device, smallest(FragmentTiling))


def test_widened_float16_stays_on_matrix_instructions_and_is_not_narrowed():
    pairs = [("holes", "ones"), ("nan", "normal"), ("infinities", "holes"), ("sparse", "normal"), ("constant", "ones")]
    for device in atom_devices():
        function = check(16, 256, 24, device, smallest(Copying), True, "float16", pairs)
        assert launches(function) == ["matmul_async_copy"]
        large = np.full((16, 256), 300, "float16")
        np.testing.assert_array_equal(function(large, np.tile(large, (2, 1))[:24])[0], 300 * 300 * 256)


@pytest.mark.parametrize(
    ("target", "rows", "depth", "columns", "transposed"),
    [
        pytest.param("cpu", 70, 5000, 30, False, marks=full, id="packed"),
        pytest.param("cpu", 4, 90_000, 50, False, id="in place, compensated"),
        pytest.param("cpu", 3, 3000, 60, True, marks=full, id="operands exchanged"),
        pytest.param("cpu", 5, 300_000, 3, False, marks=full, id="depth in parts"),
        pytest.param("wide_cpu", 70, 5000, 70, False, marks=full, id="wide vectors"),
        pytest.param("narrow_cpu", 70, 5000, 9, True, marks=full, id="narrow vectors"),
    ],
)
def test_cpu_products(target, rows, depth, columns, transposed):
    assert "matmul_cpu" in launches(check(rows, depth, columns, device_for(target), transposed=transposed))


@full
@pytest.mark.parametrize("target", ["real", "gpu"])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 500_000, 1), (1, 30_000, 12), (20, 30_000, 1)])
def test_products_with_a_vector(target, rows, depth, columns):
    assert set(launches(check(rows, depth, columns, device_for(target)))) == {"reduction"}
