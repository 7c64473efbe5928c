import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from symcl.linker.array import DeviceArray
from symcl.linker.devices import get_device
from symcl.linker.opencl import driver
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.opencl.transfers import PinnedTransfers

GRID = np.arange(35 * 33, dtype="float32").reshape(35, 33)
LAYOUTS = {
    "plain": GRID,
    "fortran": np.asfortranarray(GRID),
    "strided": GRID[::-2, 1::3],
    "swapped": GRID.astype(">i8"),
    "broadcast": np.broadcast_to(GRID[0], (4, 33)),
    "unaligned": np.frombuffer(b"." + GRID.tobytes(), "float32", offset=1),
    "bool": GRID % 3 == 0,
    "half": GRID.astype("float16"),
    "scalar": np.array(3, "uint8"),
    "empty": np.zeros((2, 0, 3)),
    "large": np.arange(1_500_001, dtype="int32"),
    "large strided": np.arange(1_000_001)[::-2],
}


@pytest.fixture(scope="module")
def pinned_device():
    """The GPU's way of copying, on any device, with blocks so few and small that they are split and reused."""
    device = OpenCLDevice(get_device().info)
    device._transfers = PinnedTransfers(device.queue, device.wait, block_bytes=4096, blocks=3)
    return device


@pytest.fixture(params=["default", "pinned", "numpy"])
def device(request, pinned_device):
    return {"default": get_device(), "pinned": pinned_device, "numpy": get_device("numpy")}[request.param]


@pytest.fixture
def arrays():
    driver.pyopencl()
    import pyopencl.array

    return pyopencl.array


@pytest.fixture(params=["same queue", "same context", "another context"])
def queue(request):
    cl, device = driver.pyopencl(), get_device()
    if request.param == "same queue":
        return device.queue
    return cl.CommandQueue(device.context if request.param == "same context" else cl.Context([device.info.handle]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_round_trip(device, layout):
    source = LAYOUTS[layout]
    array = DeviceArray.from_numpy(source, device)
    assert (array.shape, array.ndim, array.size, array.nbytes) == (
        source.shape,
        source.ndim,
        source.size,
        source.nbytes,
    )
    result = array.get()
    assert result.flags.c_contiguous and result.flags.writeable
    assert result.dtype == array.dtype == source.dtype.newbyteorder("=")
    assert np.array_equal(result, source)


@pytest.mark.parametrize("size", [5, 600_000])
def test_neither_the_source_nor_a_result_is_shared(device, size):
    source, uploaded = np.empty(size, "int32"), []
    for value in range(8):
        source[:] = value
        uploaded.append(device.upload(source))
    uploaded[0].get()[:] = -1
    assert [set(array.get().tolist()) for array in uploaded] == [{value} for value in range(8)]


@pytest.mark.parametrize("size", [5, 600_000])
def test_an_upload_does_not_wait_for_queued_work(size):
    cl, device = driver.pyopencl(), get_device()
    device.upload(np.ones(size, "int32")).get()  # the first one allocates, which a driver may do in queue order
    gate, source = cl.UserEvent(device.context), np.ones(size, "int32")
    cl.enqueue_barrier(device.queue, wait_for=[gate])
    with ThreadPoolExecutor(1) as executor:
        try:
            array = executor.submit(device.upload, source).result(timeout=60)
            source[:] = 0
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)
    assert array.get().sum() == size


def test_threads_copy_at_once(device):
    def round_trips(value):
        return all((device.upload(np.full(3000, value + step)).get() == value + step).all() for step in range(50))

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(round_trips, range(0, 4000, 1000)))


@pytest.mark.parametrize("value", [["text"], [1j], [None]])
def test_other_dtypes_are_refused(device, value):
    with pytest.raises(TypeError, match="booleans, integers and floats"):
        DeviceArray.from_numpy(value, device)


def test_each_c_name_of_a_dtype_is_accepted(device):
    for code in "?bBhHiIlLqQefd":
        assert DeviceArray.from_numpy(np.ones(2, code), device).dtype == np.dtype(code)


def test_protocols():
    array = DeviceArray.from_numpy([[1, 2]])
    assert np.asarray(array, dtype="float32").tolist() == [[1.0, 2.0]]
    assert (len(array), float(DeviceArray.from_numpy(2.5)), bool(DeviceArray.from_numpy(0))) == (1, 2.5, False)
    assert repr(array) == f"DeviceArray(shape=(1, 2), dtype=int64, device='{get_device().name}')"
    assert array.to(None) is copy.deepcopy(array) is array
    assert array.to("numpy").device.name == "numpy"
    assert array.to("numpy").to(None).get().tolist() == [[1, 2]]
    with pytest.raises(AttributeError):
        array.shape = (2,)
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(array, copy=False)


def test_a_pickle_loads_onto_the_default_device():
    loaded = pickle.loads(pickle.dumps(DeviceArray.from_numpy(GRID, "numpy")))
    assert loaded.device is get_device()
    assert np.array_equal(loaded, GRID)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_names_no_file(protocol):
    stored = pickle.dumps(DeviceArray.from_numpy([1, 2]), protocol)
    assert b"linker" not in stored and pickle.loads(stored).get().tolist() == [1, 2]


def test_a_pickle_of_the_first_release_loads():
    stored = b"c__builtin__\ngetattr\n(csymcl.linker.array\nDeviceArray\nVfrom_numpy\ntR((lI1\naI2\natR."
    assert pickle.loads(stored).get().tolist() == [1, 2]


@pytest.mark.parametrize("index", [np.s_[:], np.s_[3:9], np.s_[::-2, 1::3], np.s_[:, 4], np.s_[2, 3], np.s_[4:4]])
def test_from_pyopencl_copies_any_view(arrays, queue, index):
    source = arrays.to_device(queue, GRID)
    array = DeviceArray.from_pyopencl(source[index])
    source.set(-GRID)
    assert array.device is get_device()
    np.testing.assert_array_equal(array.get(), GRID[index], strict=True)


def test_from_pyopencl_follows_strides_not_memory_order(arrays, queue):
    assert np.array_equal(DeviceArray.from_pyopencl(arrays.to_device(queue, GRID).T), GRID.T)
    assert np.array_equal(DeviceArray.from_pyopencl(arrays.to_device(queue, GRID).with_queue(None), "numpy"), GRID)


@pytest.mark.parametrize("layout", ["plain", "scalar", "empty"])
def test_to_pyopencl_gives_a_copy(queue, layout):
    source = LAYOUTS[layout]
    array = DeviceArray.from_numpy(source)
    converted = array.to_pyopencl(queue)
    assert converted.queue == queue
    np.testing.assert_array_equal(converted.get(), source, strict=True)
    converted.set(np.zeros_like(source))
    assert np.array_equal(array, source)


def test_conversion_errors():
    with pytest.raises(TypeError, match=r"pyopencl\.array\.Array, got ndarray"):
        DeviceArray.from_pyopencl(GRID)
    with pytest.raises(ValueError, match="needs a queue"):
        DeviceArray.from_numpy(GRID, "numpy").to_pyopencl()
