import dataclasses

import numpy as np
import pytest
from processes import run

from symcl.errors import DeviceMemoryError
from symcl.linker.devices import get_device
from symcl.linker.opencl.device import OpenCLDevice

MIB = 2**20


def test_a_dropped_buffer_is_reused():
    device = OpenCLDevice(get_device().info)
    address = device.allocate(1000).int_ptr
    kept = device.allocate(1000)
    assert kept.int_ptr == address != device.allocate(1000).int_ptr
    assert device.allocate(0) is not None


def test_held_memory_stays_bounded_while_sizes_change():
    device = OpenCLDevice(get_device().info)
    for size in range(MIB, 40 * MIB, MIB // 2):
        device.allocate(size)
        assert device.pool.held_bytes < 160 * MIB  # the sizes add up to ten times that
    assert device.pool.used_bytes == 0


def test_uploads_that_are_never_read_do_not_pile_up():
    device, source = OpenCLDevice(get_device().info), np.ones(100)
    for _ in range(5000):
        device.upload(source)
    assert len(device._transfers._pending) <= 256
    assert device.pool.held_bytes < 2 * source.nbytes


def test_the_limit_on_one_array_is_exact():
    real = get_device()
    device = OpenCLDevice(real.info, dataclasses.replace(real.target, max_allocation=MIB + 1))
    assert device.upload(np.ones(MIB + 1, "int8")).get().all()
    with pytest.raises(DeviceMemoryError, match=r"at most 1\.0 MiB"):
        device.allocate(MIB + 2)
    with pytest.raises(DeviceMemoryError, match=real.name):
        real.allocate(2**70)


def test_a_full_device_refuses_and_recovers():
    device = OpenCLDevice(dataclasses.replace(get_device().info, memory=10 * MIB))
    kept = [device.allocate(4 * MIB) for _ in range(2)]
    for _ in range(2):
        with pytest.raises(DeviceMemoryError, match=r"using 8\.0 MiB of its 10\.0 MiB"):
            device.allocate(4 * MIB)
    kept.pop()
    assert device.allocate(4 * MIB).size >= 4 * MIB


@pytest.mark.pocl
def test_under_an_address_space_limit_allocation_fails_at_once():
    script = """
        import resource
        from symcl.errors import DeviceMemoryError
        add_one()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**27, resource.getrlimit(resource.RLIMIT_AS)[1]))
        try:
            get_device().allocate(2**28)
        except DeviceMemoryError:
            print("refused", add_one())
    """
    assert run(script, flags="device=cpu") == "refused 2"


@pytest.mark.pocl
def test_a_limit_too_low_for_a_driver_is_named_before_one_starts():
    script = """
        import resource, warnings
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, resource.getrlimit(resource.RLIMIT_AS)[1]))
        warnings.simplefilter("error")
        try:
            get_device()
        except Warning as warning:
            print(warning)
    """
    assert "Raise the limit (`ulimit -v`)" in run(script, flags="device=cpu")
