"""Using a device leaves the rest of the process as it was."""

from types import SimpleNamespace

import pytest
from processes import WITHOUT_EXTENSION, run

from symcl.errors import DeviceError
from symcl.linker.opencl import driver
from symcl.linker.opencl.bindings import kernels, library

CALL_A_FUNCTION = """
        import symcl, symcl.tensor as T
        x = T.fvector()
        double = symcl.function([x], 2 * x)
        assert [double([n]).item() for n in range(3)] == [0, 2, 4]
"""


@pytest.mark.parametrize("start", ["", WITHOUT_EXTENSION], ids=["as installed", "without the extension"])
def test_pyopencl_is_not_patched(start, tmp_path):
    script = f"""{start}
        import pyopencl as cl, pyopencl.invoker, pyopencl.tools
        owners = [cl, cl._cl, cl.invoker, cl.tools, cl.Kernel, cl.Program, cl._cl._Program, cl.Event]
        before = [dict(vars(owner)) for owner in owners]
        {CALL_A_FUNCTION}
        print([name for owner, old in zip(owners, before) for name in old if vars(owner)[name] is not old[name]])
    """
    assert run(script, XDG_CACHE_HOME=tmp_path) == "[]"


def test_pyopencls_caches_stay_on_and_empty_unless_it_launches_the_kernels(tmp_path):
    script = f"{CALL_A_FUNCTION}\n        print(bool(driver.pyopencl()._PYOPENCL_NO_CACHE))"
    assert run(script, PYOPENCL_NO_CACHE=None, XDG_CACHE_HOME=tmp_path) == str(not kernels.extension_is_built())
    assert not list(tmp_path.glob("py*"))


def test_only_opening_a_pocl_device_leaves_a_variable_set():
    script = f"""
        driver.pyopencl()
        before = dict(os.environ)
        driver.list_devices()
        assert os.environ == before
        {CALL_A_FUNCTION}
        print(get_device().info.is_pocl, *(name for name, _ in os.environ.items() ^ before.items()))
    """
    assert run(script, POCL_WORK_GROUP_SPECIALIZATION=None) in ("True POCL_WORK_GROUP_SPECIALIZATION", "False")


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM", "SIGQUIT"])
def test_a_signal_handler_still_works_after_the_drivers_have_started(name):
    script = f"""
        import signal
        signal.signal(signal.{name}, lambda *_: print("handled"))
        add_one()
        signal.raise_signal(signal.{name})
    """
    assert run(script, flags="cache_size=0") == "handled"


def test_a_pyopencl_that_lacks_a_private_name_is_refused():
    cl = driver.pyopencl()
    later = SimpleNamespace(**vars(cl) | {"VERSION_TEXT": "2099.1"})
    del later._enqueue_read_buffer
    with pytest.raises(DeviceError, match=r"pyopencl\._enqueue_read_buffer, which pyopencl 2099\.1 does not have"):
        library._checked_private_api(later)
