"""Another vendor's matrix instructions, added as the manual says: one record and one file of macros.

They are emulated here. They have AMD's WMMA layouts of 16 x 16 results, on 32 or 64 lanes, and no TF32.
"""

from dataclasses import replace

import jinja2
import ml_dtypes
import numpy as np
import pytest
from support.targets import TARGETS, launches, numbers

import symcl
import symcl.tensor as T
from symcl.codegen.emit import rendering
from symcl.codegen.matmul.tiling import AtomTiling
from symcl.errors import SymclWarning
from symcl.linker.autotune.atom_check import working_atom
from symcl.linker.opencl.device import OpenCLDevice
from symcl.opt.atoms import ATOMS, AccumulatorLayout, Atom, atoms_for

# The positions are written out again here, as hardware would fix them, so that the record can be wrong.
MACROS = """
{% from "matmul/atoms/emulation.cl.j2" import element with context %}
{% set lanes = tiling.atom.layout.lanes %}
{% macro mma_from_local(a, b) %}
    _Pragma("unroll 1") for (int n = 0; n < {{ tiling.accumulators }}; n++) {
        const int row = item / {{ lanes }} % 4 * 16 + n % {{ 256 // lanes }} * {{ lanes // 16 }} + item % {{ lanes }} / 16;
        const int column = n / {{ 256 // lanes }} * 16 + item % 16;
        _Pragma("unroll 1") for (int k = 0; k < {{ tiling.block_k }}; k++) {
            {{ element("a", a, "row", mainloop.a.is_k_major) }}
            {{ element("b", b, "column", mainloop.b.is_k_major) }}
            acc[n] += a * b;
        }
    }
{% endmacro %}
"""  # noqa: E501
WAVE32 = Atom(
    "wmma",
    "wmma.cl.j2",
    is_available=lambda target: target.amd_architecture.startswith("gfx11"),
    formats={"float16": "f16", "bfloat16": "bf16"},
    layout=AccumulatorLayout(16, 16, 32, lambda lane, n: (2 * n + lane // 16, lane % 16)),
    fmas_per_clock=10**6,
    unit_registers=98304,
    unit_local_memory=65536,
)
WAVE64 = replace(
    WAVE32,
    formats={"float16": "f16"},
    layout=AccumulatorLayout(16, 16, 64, lambda lane, n: (4 * n + lane // 16, lane % 16)),
)


@pytest.fixture
def device_with(monkeypatch):
    """A function that adds the record and the macros, and gives a device that has the instructions."""
    environment = rendering._ENVIRONMENT
    loaders = [environment.loader, jinja2.DictLoader({"matmul/atoms/wmma.cl.j2": MACROS})]
    monkeypatch.setattr(environment, "loader", jinja2.ChoiceLoader(loaders))

    def device(atom, local_memory=36 * 1024, **limits):
        monkeypatch.setitem(ATOMS, atom.name, atom)
        target = replace(TARGETS["gpu"], amd_architecture="gfx1100", local_memory=local_memory, **limits)
        return OpenCLDevice(symcl.get_device().info, target)

    return device


def test_it_is_offered_to_its_own_devices_only(device_with):
    assert atoms_for(device_with(WAVE32).target) == [WAVE32]
    assert WAVE32 not in atoms_for(replace(TARGETS["gpu"], nvidia_capability=(9, 0)))


@pytest.mark.parametrize("atom", [WAVE64, pytest.param(WAVE32, marks=pytest.mark.full)], ids=["wave64", "wave32"])
def test_it_passes_its_check_and_multiplies_float16(atom, device_with):
    a, b, bias = (np.round(2 * numbers(*shape)).astype("float16") for shape in ((200, 136), (200, 72), (72,)))
    result = T.nnet.relu(symcl.shared(a).T @ symcl.shared(b) + symcl.shared(bias))
    function = symcl.function([], result, device=device_with(atom))
    np.testing.assert_array_equal(function(), np.maximum(a.T.astype("float64") @ b + bias, 0))
    assert launches(function) == ["matmul_async_copy"]


def test_it_multiplies_float32_rounded_to_bfloat16(device_with):
    a, b = numbers(259, 72), numbers(257, 72)
    with symcl.change_flags(matmul_precision="bfloat16"):
        device = device_with(WAVE32, matrix_atom="wmma")
        function = symcl.function([], symcl.shared(a) @ symcl.shared(b).T, device=device)
    function._runner._state.choose = lambda writer, ranked: next(s for s in ranked if isinstance(s.tiling, AtomTiling))
    a, b = (x.astype(ml_dtypes.bfloat16).astype("float64") for x in (a, b))
    np.testing.assert_allclose(function(), a @ b.T, atol=1e-4)
    assert launches(function)[-1] == "matmul_async_copy"


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
def test_operands_are_not_rounded_to_a_format_that_it_lacks(precision, device_with):
    a, b = numbers(256, 64), numbers(64, 256)
    with symcl.change_flags(matmul_precision=precision):
        device = device_with(WAVE64, matrix_atom="wmma")
        function = symcl.function([], (symcl.shared(a) * 2) @ symcl.shared(b), device=device)
    np.testing.assert_allclose(function(), 2 * a.astype("float64") @ b, atol=1e-4)
    assert launches(function)[-1] == "matmul_portable"


def test_a_record_with_the_wrong_layout_fails_the_check(device_with):
    layout = AccumulatorLayout(16, 16, 32, lambda lane, n: (n + lane // 16 * 8, lane % 16))
    with pytest.warns(SymclWarning, match="wmma instructions .* wrong result"):
        assert working_atom(device_with(replace(WAVE32, layout=layout)), "float32") == ""


def test_a_device_too_small_for_its_kernels_does_without(device_with):
    with pytest.warns(SymclWarning, match="none of their kernels fits"):
        assert working_atom(device_with(WAVE32, local_memory=32 * 1024), "float32") == ""


def test_a_record_that_the_kernels_cannot_serve_is_refused():
    with pytest.raises(ValueError, match="TF32 kernels need NVIDIA's layout"):
        replace(WAVE32, formats={"float32": "xf32"})
    with pytest.raises(ValueError, match="each of the 16 x 16 results once"):
        AccumulatorLayout(16, 16, 32, lambda lane, n: (n, lane % 16))
    with pytest.raises(ValueError, match="128 or 256 lanes"):
        AccumulatorLayout(32, 32, 32, lambda lane, n: (n, lane))
