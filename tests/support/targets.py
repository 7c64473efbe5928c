"""The default device under other limits, so that each kind of schedule runs wherever the tests do."""

from dataclasses import replace
from functools import cache

import numpy as np

import symcl
from symcl.linker.opencl.device import OpenCLDevice
from symcl.opt.atoms import atoms_for
from symcl.opt.target import Target

TARGETS = {
    "cpu": Target(is_cpu=True, compute_units=2, vector_bytes=32),
    "narrow_cpu": Target(is_cpu=True, compute_units=3, vector_bytes=16),
    "wide_cpu": Target(is_cpu=True, compute_units=8, vector_bytes=64),
    "gpu": Target(compute_units=4),
    "large_gpu": Target(compute_units=100),
    "small": Target(compute_units=2, max_group_size=64, local_memory=16384, max_argument_bytes=1024, float64=False),
}


@cache
def device_for(name):
    """The default device, as it is ("real") or simulating one of TARGETS."""
    real = symcl.get_device()
    if name == "real":
        return real
    target = TARGETS[name]
    return OpenCLDevice(real.info, replace(target, max_allocation=real.target.max_allocation))


@cache
def atom_devices():
    """The default device with each of its atoms, or else with the emulation."""
    real = symcl.get_device()
    targets = [replace(real.target, matrix_atom=atom.name) for atom in atoms_for(real.target)]
    emulation = replace(TARGETS["gpu"], matrix_atom="emulation", local_memory=min(real.target.local_memory, 2**16))
    return [OpenCLDevice(real.info, target) for target in targets or [emulation]]


def numbers(*shape, dtype="float32", seed=0):
    """Random numbers that differ with the shape and the seed."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def launches(function):
    """The template of each launch of the function's latest call."""
    return [kernel.name.rsplit("_", 1)[0] for kernel in function._runner.kernels()]


def assert_close(results, wanted, tolerance=1e-5):
    """Each result is within the tolerance, relative to the largest wanted number."""
    for number, (got, right) in enumerate(zip(results, map(np.asarray, wanted), strict=True)):
        assert got.shape == right.shape, f"output {number}"
        scale = float(np.abs(right[np.isfinite(right)]).max(initial=0))
        np.testing.assert_allclose(got, right, rtol=0, atol=tolerance * scale, err_msg=f"output {number}")


def checked_in_float64(build, arrays, device=None, choose=None, tolerance=1e-5, **options):
    """A function of shared arrays that has agreed with the interpreter in float64."""
    outputs, exact = (build(*(symcl.shared(x.astype(dtype)) for x in arrays)) for dtype in ("float32", "float64"))
    function = symcl.function([], outputs, device=device or device_for("gpu"), **options)
    function._runner._state.choose = choose
    assert_close(function(), symcl.function([], exact, device="numpy")(), tolerance)
    return function


def checked_function(inputs, outputs, arguments, device, tolerance=1e-5, **options):
    """A function that has been called once, and agreed with the interpreter."""
    function = symcl.function(inputs, outputs, device=device, **options)
    assert_close(function(*arguments), symcl.function(inputs, outputs, device="numpy")(*arguments), tolerance)
    return function
