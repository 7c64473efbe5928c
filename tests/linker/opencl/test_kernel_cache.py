"""A changed model builds only its new kernels."""

import sqlite3
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from support.targets import numbers

import symcl
import symcl.tensor as T
from symcl.codegen.emit.kernel import Kernel, Parameter
from symcl.codegen.emit.sources import source_of
from symcl.codegen.emit.statements import Assign
from symcl.errors import DeviceError
from symcl.graph.scalar.c_source import Helper
from symcl.linker.opencl import driver, kernel_cache
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.opencl.kernel_cache import programs_for
from symcl.linker.opencl.programs import ProgramBuilder


@pytest.fixture
def compiled(empty_cache, monkeypatch):
    """Grows with the name of each kernel that the driver compiles."""
    names, compile_source = [], ProgramBuilder._compile

    def recording(*arguments):
        handle, binary = compile_source(*arguments)
        names.extend(handle.get_info(driver.pyopencl().program_info.KERNEL_NAMES).split(";"))
        return handle, binary

    monkeypatch.setattr(ProgramBuilder, "_compile", recording)
    return names


def reopened():
    """The test device with nothing in memory, as in a new process."""
    return OpenCLDevice(symcl.get_device().info)


def writer(number, added=0, options=("-DOFFSET=0",), **target):
    """A kernel that stores the sum of its number, a helper's and an option's."""
    helper = Helper(f"int added(void) {{ return {added}; }}")
    body, parameter = [Assign("x[0]", f"{number} + added() + OFFSET")], Parameter("x", 0, "int32", True, True)
    kernel = Kernel("writer", [parameter], [], body, [helper], "int32", 1, 1, [], options=options)
    return source_of(kernel, replace(symcl.get_device().target, **target))


def results(device, sources):
    found = []
    for program, source in zip(programs_for(device, sources), sources, strict=True):
        kernel, array = program.new_kernel(source.name), device.upload(np.zeros(1, "int32"))
        kernel.set_buffer(0, array._data)
        program.launched([kernel.enqueue(device.queue, 1, 1)])
        found += array.get().tolist()
    return found


def run_network(device, widths):
    """The names of a network's kernels, after a check of its result."""
    x = y = T.fmatrix()
    expected = data = numbers(6, widths[0])
    for number, shape in enumerate(pairwise(widths)):
        weight = numbers(*shape, seed=number) / 4
        y, expected = T.tanh(y @ symcl.shared(weight)), np.tanh(expected @ weight)
    function = symcl.function([x], y.sum(1), device=device)
    np.testing.assert_allclose(function(data), expected.sum(1), atol=1e-4)
    return {kernel.name for kernel in function._runner.kernels()}


@pytest.mark.parametrize("is_one_process", [True, False])
def test_a_changed_network_builds_only_its_new_kernels(compiled, is_one_process):
    device = reopened()
    first = run_network(device, [8, 8, 8, 5])
    assert sorted(compiled) == sorted(first)
    compiled.clear()
    assert run_network(device if is_one_process else reopened(), [8, 8, 8, 8, 5]) == first and not compiled
    second = run_network(device if is_one_process else reopened(), [8, 8, 8, 3])
    assert sorted(compiled) == sorted(second - first) and first & second


def test_a_kernel_is_new_if_its_helpers_options_or_preamble_are(compiled):
    device = reopened()
    sources = [writer(1), writer(1, added=10), writer(1, options=("-DOFFSET=100",))]
    sources.append(writer(1, float64=not device.target.float64) if device.target.float64 else writer(2, added=-1))
    assert sources[0].name == sources[1].name == sources[2].name
    for each in (device, reopened()):
        assert [results(each, [source]) for source in sources] == [[1], [11], [101], [1]]
        assert len(compiled) == 4


def test_kernels_come_from_several_old_programs(compiled):
    results(reopened(), [writer(1), writer(2)])
    results(reopened(), [writer(3), writer(4)])
    assert results(reopened(), [writer(4), writer(5), writer(1)]) == [4, 5, 1]
    assert len(compiled) == 5


def test_a_large_program_is_not_loaded_for_one_kernel(compiled, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_MOST_LOADED_PER_USED", 2)
    results(reopened(), [writer(n) for n in range(3)])
    assert results(reopened(), [writer(0), writer(2)]) == [0, 2] and len(compiled) == 3
    for _ in range(2):
        assert results(reopened(), [writer(1)]) == [1] and len(compiled) == 4


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE contents SET data = substr(data, 2)",
        "UPDATE contents SET kernels = 'many'",
        "UPDATE programs SET data = NULL",
        "DELETE FROM contents",
        "UPDATE kernels SET program = (SELECT max(key) FROM programs)",
    ],
)
def test_damage_costs_only_a_build(empty_cache, compiled, damage):
    results(reopened(), [writer(1)])
    results(reopened(), [writer(1, added=5)])
    with sqlite3.connect(empty_cache.path) as connection:
        connection.execute(damage)
    connection.close()
    for _ in range(2):
        assert results(reopened(), [writer(1)]) + results(reopened(), [writer(1, added=5)]) == [1, 6]
        assert len(compiled) <= 4


def test_the_index_goes_with_its_programs(empty_cache):
    results(reopened(), [writer(1), writer(2)])
    (usage,) = empty_cache.usage()
    with symcl.change_flags(cache_size=usage.size):
        results(reopened(), [writer(3)])
    with sqlite3.connect(empty_cache.path) as connection:
        counts = [
            connection.execute(f"SELECT count(*) FROM {x}").fetchone() for x in ("programs", "contents", "kernels")
        ]
    connection.close()
    assert counts == [(1,)] * 3


def test_the_kernels_of_a_program_that_failed_are_forgotten(compiled):
    device = reopened()
    program, _ = programs_for(device, [writer(1), writer(2)])
    failed = driver.pyopencl().UserEvent(device.context)
    failed.set_status(-1)
    with pytest.raises(DeviceError, match="A kernel did not run"):
        program.launched([failed])
    assert results(device, [writer(2)]) == [2] and len(compiled) == 3
