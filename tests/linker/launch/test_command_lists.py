"""Launching through the C extension, and through pyopencl where that is not built."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from processes import WITHOUT_EXTENSION, run
from support.targets import assert_close, numbers

import symcl
import symcl.tensor as T
from symcl.errors import DeviceError, DeviceMemoryError
from symcl.linker.opencl.bindings import kernels
from symcl.linker.opencl.device import OpenCLDevice

IS_CI = os.environ.get("CI") == "true"
needs_extension = pytest.mark.skipif(
    not (IS_CI or kernels.extension_is_built()), reason="Build it with `python setup.py build_ext --inplace`."
)
FILL = "kernel void fill(global int *x, int value) { x[get_global_id(0)] = value; }"


@pytest.fixture(params=["pyopencl", pytest.param("extension", marks=needs_extension)])
def way(request):
    return request.param


@pytest.fixture
def device(request, monkeypatch):
    """One that launches in the test's `way`, and otherwise through the extension."""
    if "way" in request.fixturenames and request.getfixturevalue("way") == "pyopencl":
        monkeypatch.setattr(kernels, "extension_problem", lambda: "was not built")
    return OpenCLDevice(symcl.get_device().info)


def plan_of(function):
    return next(function._runner.stages()).plan


@needs_extension
def test_the_extension_is_built_and_loads(device):
    assert kernels.extension_problem() is None and device.has_native_kernels


def test_a_plan_follows_new_inputs_sizes_and_bad_indices(way, device):
    def wanted(x, w, rows):
        return np.tanh(np.tanh(x.astype("float64") @ w) @ w)[rows]

    x, w, rows = T.fmatrix(), T.fmatrix(), T.lvector()
    function = symcl.function([x, w, rows], symcl.Out(T.tanh(T.tanh(x @ w) @ w)[rows], on_device=True), device=device)
    w = numbers(8, 8) / 4
    cases = [(numbers(n, 8, seed=seed), w, np.arange(n)[::-1]) for seed, n in enumerate([3, 3, 4, 5, 6, 7, 9, 3])]
    results = [function(*case) for case in cases]
    with pytest.raises(IndexError, match="3"):
        function(cases[0][0], w, np.array([0, 3, 1]))
    results.append(function(*cases[0]))
    assert_close([x.get() for x in results], [wanted(*case) for case in [*cases, cases[0]]], 1e-5)
    assert (plan_of(function)._command_list is not None) == (way == "extension")


def test_a_kernel_waits_for_the_events_that_it_is_given(way, device):
    import pyopencl as cl

    kernel, array = device.build(FILL).new_kernel("fill"), device.upload(np.zeros(4, "int32"))
    kernel.set_buffer(0, array._data)
    kernel.set_bytes(1, np.int32(7).tobytes())
    gate = cl.UserEvent(device.context)
    try:
        event = kernel.enqueue(device.queue, 3, 1, wait_for=[gate])
        device.queue.flush()
        assert event.command_execution_status > 0
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert array.get().tolist() == [7, 7, 7, 0]


def test_the_errors_of_a_kernel_name_their_status(way, device):
    program = device.build(FILL)
    with pytest.raises(DeviceError, match="cannot load the kernel absent.*INVALID_KERNEL_NAME"):
        program.new_kernel("absent")
    with pytest.raises(device.errors, match="INVALID_ARG_INDEX"):
        program.new_kernel("fill").set_bytes(2, bytes(4))
    with pytest.raises(device.errors, match="INVALID_KERNEL_ARGS"):
        program.new_kernel("fill").enqueue(device.queue, 1, 1)


@needs_extension
def test_a_command_list_checks_what_it_is_given(device):
    from symcl.linker.opencl.bindings._native import CommandList

    kernel = device.build(FILL).new_kernel("fill")
    for binding in [(1, 0, 0), (-1, 0, 0), (0, 0, 1)]:
        with pytest.raises(IndexError):
            CommandList(device.queue, (kernel,), (binding,), 1, -1)
    with pytest.raises(TypeError):
        CommandList(device.queue, (object(),), (), 0, -1)
    commands = CommandList(device.queue, (kernel,), ((0, 0, 0),), 1, -1)
    for method, argument in [(commands.run, []), (commands.resize, [(1, 1)] * 2)]:
        with pytest.raises(ValueError, match="list of 1"):
            method(argument)
    with pytest.raises(AttributeError, match="int_ptr"):
        commands.run([None])


@needs_extension
@pytest.mark.parametrize("error", [DeviceError, DeviceMemoryError])
def test_a_launch_that_fails_is_reported_and_loses_nothing(error, device):
    def run_out_of_memory(buffers):
        raise kernels.StatusError("clEnqueueNDRangeKernel", -4)

    x, total = T.fvector(), symcl.shared(np.zeros(2, "float32"))
    add = symcl.function([x], [], updates={total: total + x}, device=device)
    add([1, 2])
    add([1, 2])
    plan = plan_of(add)
    commands = plan._command_list
    if error is DeviceMemoryError:
        plan._command_list = SimpleNamespace(run=run_out_of_memory)
    else:
        commands.resize([(2**20, 2**20)])  # no device has such work-groups
    with pytest.raises(error, match="clEnqueueNDRangeKernel failed"):
        add([100, 100])
    assert total.get_value().tolist() == [2, 4]
    plan._command_list = commands
    commands.resize(plan._sizes)
    add([10, 10])
    assert total.get_value().tolist() == [12, 14]


def test_without_the_extension_functions_run_and_doctor_gives_the_remedy():
    script = f"""{WITHOUT_EXTENSION}
        import symcl, symcl.tensor as T
        from symcl.cli import main
        x = T.fvector()
        double = symcl.function([x], 2 * x)
        assert [double([n]).item() for n in range(3)] == [0, 2, 4]
        assert main(["doctor"]) == 0
    """
    report = run(script)
    assert "C extension was not built" in report and "Install a C compiler" in report
