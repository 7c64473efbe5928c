"""The scratch memory that a device's functions share."""

import dataclasses
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.targets import assert_close, numbers

import symcl
import symcl.tensor as T
from symcl.errors import DeviceMemoryError
from symcl.linker.opencl.device import OpenCLDevice

MIB = 2**20


def new_device(memory=None):
    info = symcl.get_device().info
    return OpenCLDevice(dataclasses.replace(info, memory=memory or info.memory))


def with_temporaries(device, scale=1):
    """A function that needs two arrays of `n` x 256 between its small argument and its small result."""
    x, n = T.fvector(), T.lscalar()
    rows = T.alloc(x * scale, n, 256).cumsum(0).cumsum(0)
    return symcl.function([x, n], rows[-1], device=device)


def expected(x, n, scale=1):
    return x.astype("float64") * scale * n * (n + 1) / 2


def test_twenty_shapes_in_several_functions_hold_what_the_largest_needs():
    device, x = new_device(), numbers(256)
    functions = [with_temporaries(device) for _ in range(4)]
    assert_close([functions[0](x, 4096)], [expected(x, 4096)])
    needed = device.pool.held_bytes
    for number, n in enumerate(range(100, 4100, 200)):
        assert_close([functions[number % 4](x, n)], [expected(x, n)])
    assert 8 * MIB <= needed <= device.pool.held_bytes < 1.01 * needed


def test_growing_sizes_leave_no_trail_of_smaller_buffers():
    device, x = new_device(), numbers(256)
    function = with_temporaries(device)
    for n in range(2000, 40_000, 1900):
        assert_close([function(x, n)], [expected(x, n)])
    assert device.pool.held_bytes < 1.5 * 2 * n * 1024


def test_it_is_freed_on_request_and_with_the_last_function():
    device, x = new_device(), numbers(256)
    function = with_temporaries(device)
    for _ in range(3):
        assert_close([function(x, 4096)], [expected(x, 4096)])
        assert device.workspace.nbytes >= 8 * MIB
        device.synchronize()
        device.empty_cache()
        assert device.pool.held_bytes < MIB
    function(x, 4096)
    del function
    gc.collect()
    assert device.pool.used_bytes < MIB


def test_a_full_device_gives_it_up_for_an_array():
    device, x = new_device(12 * MIB), numbers(256)
    function = with_temporaries(device)
    function(x, 4096)
    array = device.upload(np.ones(8 * MIB, "int8"))
    with pytest.raises(DeviceMemoryError):
        function(x, 4096)
    assert_close([function(x, 1000)], [expected(x, 1000)])
    assert array.get().all()
    del array
    assert_close([function(x, 4096)], [expected(x, 4096)])


def test_threads_take_turns_in_it():
    device, x = new_device(), numbers(256)
    functions = {scale: with_temporaries(device, scale) for scale in (2, 3)}

    def work(number):
        scale, n = 2 + number % 2, 50 + 7 * number
        if number % 25 == 0:
            device.empty_cache()
        assert_close([functions[scale](x, n)], [expected(x, n, scale)])

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(work, range(200)))) == 200
