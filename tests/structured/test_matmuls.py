"""Matmuls: every tiling, each of the CPU's methods, and the matmuls that are reductions."""

import numpy as np
import pytest
from support.targets import atom_devices, device_for, launches

import symcl
import symcl.tensor as T
from structured.patterns import BOUND, PAIRS, array, assert_sums
from symcl.codegen.matmul import writer
from symcl.codegen.matmul.async_copy import AsyncCopyTiling
from symcl.codegen.matmul.portable import PORTABLE_TILINGS
from symcl.codegen.matmul.register_staged import RegisterStagedTiling
from symcl.codegen.matmul.schedules import MatmulSchedule

full = pytest.mark.full


def check(m, k, n, device, choose=None, transposed=False, dtype="float32", pairs=PAIRS, bound=BOUND):
    a, b = T.matrix(dtype=dtype), T.matrix(dtype=dtype)
    right = (b.T if transposed else b).astype("float32")
    function = symcl.function([a, b], [a.astype("float32") @ right], device=device)
    function._runner._state.choose = choose
    for first, second in pairs:
        arrays = (
            array(first, (m, k), dtype),
            array(second, (n, k) if transposed else (k, n), dtype),
        )
        reference = lambda a, b: [np.einsum("ik,jk" if transposed else "ik,kj", a, b)]  # noqa: E731
        assert_sums(function, reference, arrays, f"{first} @ {second}", bound)
    return function


@pytest.mark.parametrize(
    "tiling", [pytest.param(tiling, marks=[full] * (i != 13), id=str(i)) for i, tiling in enumerate(PORTABLE_TILINGS)]
)
def test_portable_tilings(tiling):
    """One work-group takes all of K, as it does when the result is large enough to fill the device."""
    check(9, 2500 * tiling.k_slices, 12, device_for("gpu"), lambda *_: MatmulSchedule(tiling, 1))


@full
def test_split_k():
    assert launches(check(6, 30_000, 8, device_for("gpu"))) == ["matmul_portable", "reduction"]


def smallest(kind):
    def choose(_, ranked):
        tilings = [schedule.tiling for schedule in ranked if isinstance(schedule.tiling, kind)]
        return MatmulSchedule(min(tilings, key=lambda tiling: tiling.block_m * tiling.block_n), 1)

    return choose


@full
def test_float32_on_matrix_instructions(monkeypatch):
    for device in atom_devices():
        if device.target.matrix_atom == "emulation":  # too slow for a sum that needs blocks, so they are made short
            monkeypatch.setattr(writer, "BLOCK_TERMS", 2)
        else:
            check(3, 160_000, 4, device, smallest(RegisterStagedTiling))
        check(40, 170, 20, device, smallest(RegisterStagedTiling))


def test_widened_float16_stays_on_matrix_instructions_and_is_not_narrowed():
    pairs = [("holes", "ones"), ("nan", "normal"), ("infinities", "holes"), ("sparse", "normal"), ("constant", "ones")]
    for device in atom_devices():
        function = check(16, 256, 24, device, smallest(AsyncCopyTiling), True, "float16", pairs)
        assert launches(function) == ["matmul_async_copy"]
        large = np.full((16, 256), 300, "float16")
        np.testing.assert_array_equal(function(large, np.tile(large, (2, 1))[:24])[0], 300 * 300 * 256)


@pytest.mark.parametrize(
    ("target", "m", "k", "n", "transposed"),
    [
        pytest.param("cpu", 70, 5000, 30, False, marks=full, id="packed"),
        pytest.param("cpu", 4, 90_000, 50, False, id="in place, compensated"),
        pytest.param("cpu", 3, 3000, 60, True, marks=full, id="operands swapped"),
        pytest.param("cpu", 5, 300_000, 3, False, marks=full, id="split-K"),
        pytest.param("wide_cpu", 70, 5000, 70, False, marks=full, id="wide vectors"),
        pytest.param("narrow_cpu", 70, 5000, 9, True, marks=full, id="narrow vectors"),
    ],
)
def test_cpu_matmuls(target, m, k, n, transposed):
    assert "matmul_cpu" in launches(check(m, k, n, device_for(target), transposed=transposed))


@full
@pytest.mark.parametrize("target", ["real", "gpu"])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 500_000, 1), (1, 30_000, 12), (20, 30_000, 1)])
def test_matmuls_with_a_vector(target, m, k, n):
    assert set(launches(check(m, k, n, device_for(target)))) == {"reduction"}
