"""Fork, Ctrl-C and exit."""

import pytest
from processes import run


@pytest.mark.parametrize("before", ["driver.list_devices()", "add_one()", "array = launch(get_device(), 5)[2]"])
def test_a_forked_child_gets_a_clear_error_and_exits(before):
    script = f"""
        from symcl.errors import DeviceError
        array = None
        {before}
        if os.fork() == 0:
            for action in (add_one, array.get if array is not None else get_device):
                try:
                    action()
                except DeviceError as error:
                    print("spawn" in str(error), end=" ")
            print(get_device("numpy").upload(np.ones(1)).get(), end=" ")
            sys.exit()  # a full exit, with destructors
        print(os.wait()[1], add_one(tag=1))
    """
    assert run(script) == "True True [1.] 0 2"


def test_a_child_forked_during_a_transfer_exits():
    script = """
        cl, device = driver.pyopencl(), get_device()
        gate = cl.UserEvent(device.context)
        device.upload(np.ones(3)).get()
        cl.enqueue_barrier(device.queue, wait_for=[gate])
        array = device.upload(np.ones(3))
        if os.fork() == 0:
            sys.exit()
        status = os.wait()[1]
        gate.set_status(0)
        print(status, array.get())
    """
    assert run(script) == "0 [1. 1. 1.]"


def test_a_child_forked_before_the_first_use_works():
    script = """
        import symcl
        if os.fork() == 0:
            print(add_one(), end=" ")
            sys.exit()
        print(os.wait()[1], add_one())
    """
    assert run(script) == "2 0 2"


@pytest.mark.parametrize("wait", ["array.get()", "device.synchronize()"])
def test_ctrl_c_ends_a_wait_and_loses_nothing(wait):
    script = f"""
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        cl, device = driver.pyopencl(), get_device()
        array = device.upload(np.arange(3))
        array.get()
        gate = cl.UserEvent(device.context)  # stands for a kernel that runs until the interrupt has arrived
        cl.enqueue_barrier(device.queue, wait_for=[gate])
        try:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            {wait}
        except KeyboardInterrupt:
            print("interrupted", end=" ")
        gate.set_status(0)
        print(array.get())
    """
    assert run(script) == "interrupted [0 1 2]"


def test_exit_waits_for_pending_work():
    script = """
        device = get_device()
        gate = driver.pyopencl().UserEvent(device.context)
        launch(device, tag=2)[2].get()
        driver.pyopencl().enqueue_barrier(device.queue, wait_for=[gate])
        event = [launch(device, tag=2)[1] for _ in range(50)][-1]
        import threading
        opener = threading.Timer(0.5, gate.set_status, (0,))
        opener.daemon = True
        opener.start()
        driver.finish_at_exit.append(lambda: print(event.command_execution_status))
    """
    assert run(script) == "0"
