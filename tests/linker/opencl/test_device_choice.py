import copy
import dataclasses
import os
import pickle
from pathlib import Path

import pytest
from processes import run

from symcl.configuration import change_flags
from symcl.errors import DeviceError, SymclWarning
from symcl.linker import devices
from symcl.linker.devices import NumpyDevice, get_device
from symcl.linker.opencl import driver, health, selection
from symcl.linker.opencl.workarounds import nvidia_icd


def test_every_spelling_gives_the_same_object():
    device = get_device()
    assert get_device(device) is get_device(device.name) is get_device(f" {device.name.upper()} ") is device
    assert pickle.loads(pickle.dumps(device)) is copy.deepcopy(device) is device
    with change_flags(device="numpy"):
        assert isinstance(get_device(), NumpyDevice)


def test_a_pickled_device_names_no_file_and_one_of_the_first_release_loads():
    device = get_device("numpy")
    assert not any(b"linker" in pickle.dumps(device, protocol) for protocol in range(pickle.HIGHEST_PROTOCOL + 1))
    assert pickle.loads(b"csymcl.linker.devices\nget_device\n(Vnumpy\ntR.") is device


@pytest.mark.parametrize("spec", ["opencl0:77", "opencl99", "banana", "", "opencl-1", "cuda99"])
def test_a_wrong_string_lists_the_valid_ones(spec):
    with pytest.raises(DeviceError, match=rf"(?s)valid device strings.*{get_device().name} .*numpy"):
        get_device(spec)


def test_importing_and_the_numpy_device_touch_no_driver():
    assert run("import symcl; get_device('numpy').upload(np.ones(2)); print('pyopencl' in sys.modules)") == "False"


@pytest.mark.pocl
def test_only_the_chosen_device_is_opened_and_one_process_can_use_two():
    script = """
        first, second = [info.name for info in driver.list_devices() if info.is_pocl][:2]
        cl = driver.pyopencl()
        opened, context = [], cl.Context
        cl.Context = lambda devices: opened.append(devices) or context(devices)
        array = get_device(second).upload(np.arange(3))
        assert opened == [[driver.devices_by_name()[second].handle]]
        moved = array.to(first)
        print(moved.device.name == first, moved.get(), add_one(device=first), add_one(device=second))
    """
    assert run(script, POCL_DEVICES="basic basic cpu-minimal cpu-minimal") == "True [0 1 2] 2 2"


@pytest.mark.pocl
def test_without_a_linker_auto_warns_once_and_remembers_and_a_named_device_is_refused(tmp_path, without_linker):
    options = {"flags": f"base_compiledir={tmp_path},device=auto", **without_linker}
    only_pocl = """
        import warnings
        driver._listing = {name: info for name, info in driver.devices_by_name().items() if info.is_pocl}
    """
    fall_back = f"""{only_pocl}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(get_device(), get_device("Auto"), len(caught), "linker" in str(caught[0].message))
    """
    assert run(fall_back, **options) == "numpy numpy 1 True"
    calls = (tmp_path / "ld.calls").read_text()
    assert run(fall_back, **options) == "numpy numpy 1 True"
    assert (tmp_path / "ld.calls").read_text() == calls
    named = f"""{only_pocl}
        try:
            get_device("cpu")
        except RuntimeError as error:
            print(error)
    """
    assert "needs a working linker" in run(named, **options)
    assert run(f"{only_pocl}\n        print(add_one())", flags=options["flags"]) == "2"  # the linker is back


def test_the_remedy_for_a_cpu_that_is_too_new():
    assert "pocl-opencl-icd" in health.remedy("error: unknown target CPU 'generic'")


def test_a_driver_that_hangs_is_given_up(empty_cache, monkeypatch):
    monkeypatch.setattr(health, "PROBE_SECONDS", 0.001)
    assert "did not finish" in health.examine(get_device().info)


class TestOnAnImaginedMachine:
    """The rules of choice, on more kinds of device than a test machine has."""

    @pytest.fixture(autouse=True)
    def machine(self, empty_cache, monkeypatch):
        real = get_device().info

        def info(name, kind, shared=False, float64=True, nvidia=None):
            target = dataclasses.replace(real.target, float64=float64, nvidia_capability=nvidia)
            changes = {"name": name, "kind": kind, "shares_host_memory": shared, "identity": name, "target": target}
            return dataclasses.replace(real, **changes)

        listed = [
            info("opencl0:0", "simulator"),
            info("opencl1:0", "cpu", shared=True),
            info("opencl2:0", "gpu", shared=True, float64=False),
            info("opencl3:0", "gpu", nvidia=(9, 0)),
        ]
        self.broken, self.probed = set(), []

        def probe(info):
            self.probed.append(info.name)
            return "It broke." if info.name in self.broken else ""

        monkeypatch.setattr(driver, "_listing", {each.name: each for each in listed} | {"opencl4:0": listed[3]})
        monkeypatch.setattr(health, "_run_probe", probe)
        monkeypatch.setattr(selection, "_working", set())
        monkeypatch.setattr(selection, "_warned", set())

    @pytest.mark.parametrize(
        ("spec", "name"), [("auto", "opencl3:0"), ("gpu", "opencl3:0"), ("cpu", "opencl1:0"), ("opencl4", "opencl3:0")]
    )
    def test_only_the_best_match_is_tested(self, spec, name):
        assert [selection.choose(spec, True).name] == self.probed == [name]

    def test_auto_skips_what_is_broken_or_lacks_floatx(self):
        self.broken = {"opencl3:0"}
        with pytest.warns(SymclWarning, match="running on opencl2:0.* opencl3:0 .*failed its test"):
            assert selection.choose("auto", False).name == "opencl2:0"
        with pytest.warns(SymclWarning, match="running on opencl1:0.* opencl3:0 .*failed.* opencl2:0 .*no float64"):
            assert selection.choose("auto", True).name == "opencl1:0"
        assert self.probed.count("opencl3:0") == 1

    def test_auto_says_once_why_it_took_the_cpu_and_nothing_when_it_takes_the_best(self, recwarn):
        assert selection.choose("auto", True).name == "opencl3:0" and not recwarn
        del driver._listing["opencl3:0"], driver._listing["opencl4:0"]
        assert selection.choose("cpu", True).name == "opencl1:0" and not recwarn
        assert {selection.choose("auto", True).name for _ in range(3)} == {"opencl1:0"}
        assert len(recwarn) == 1 and "floatX=float32" in str(recwarn[0].message)

    @pytest.mark.parametrize("change", ["host", "card"])
    def test_a_verdict_holds_only_for_its_host_and_card(self, change, monkeypatch):
        gpu, self.broken = driver._listing["opencl3:0"], {"opencl3:0"}
        assert health.problem_with(gpu)
        self.broken = set()
        assert health.problem_with(gpu)
        if change == "host":
            monkeypatch.setattr(health.socket, "gethostname", lambda: "another host")
        else:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-another")
        assert selection.choose("auto", True) is gpu

    def test_a_gpu_that_was_busy_is_tested_again(self, monkeypatch):
        outputs = iter(["clCreateContext failed: OUT_OF_RESOURCES", ""])
        monkeypatch.setattr(health, "_run_probe", lambda _: next(outputs))
        assert "busy" in health.problem_with(driver._listing["opencl3:0"])
        assert selection.choose("auto", True).name == "opencl3:0"

    def test_the_default_device_needs_no_float64_whatever_floatx_is(self, monkeypatch):
        del driver._listing["opencl3:0"], driver._listing["opencl4:0"]
        monkeypatch.setattr(devices, "_resolved", {})
        monkeypatch.setattr(devices, "_opened", lambda info: info)
        with change_flags(device="auto", floatX="float64"):
            assert devices.default_device().name == "opencl2:0"

    def test_auto_prefers_numpy_to_a_simulator(self):
        self.broken = {"opencl1:0", "opencl3:0"}
        with pytest.warns(SymclWarning, match="opencl2:0.*floatX=float32"):
            assert selection.choose("auto", True) is None

    def test_a_named_device_is_never_replaced_and_is_tested_again(self):
        self.broken = {"opencl3:0"}
        with pytest.raises(DeviceError, match=r"(?s)opencl3:0.*It broke"):
            selection.choose("opencl3", True)
        self.broken = set()
        assert selection.choose("opencl3", True).name == "opencl3:0"

    @pytest.mark.parametrize(("spec", "name"), [("cuda0", "opencl3:0"), ("cuda", "opencl3:0"), ("gpu0", "opencl2:0")])
    def test_a_cuda_string_gets_the_matching_opencl_string(self, spec, name):
        with pytest.raises(DeviceError, match=f"Use device={name} "):
            selection.choose(spec, True)


def test_nvidias_library_is_found_without_an_icd_file(tmp_path):
    """The test device's own driver plays the part, under NVIDIA's file name."""
    family = "libpocl" if get_device().info.is_pocl else "libnvidia-opencl"
    mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    library = min(path for path in mapped if Path(path).name.startswith(family) and "devices" not in path)
    (tmp_path / nvidia_icd.LIBRARY).symlink_to(library)
    (tmp_path / "pocl").symlink_to(Path(library).with_name("pocl"))  # Debian's build loads its devices from beside it
    script = f"""
        driver.pyopencl()
        os.environ["PYOPENCL_HOME"] = {str(tmp_path)!r}  # hides the runtimes that came as wheels
        print(len(driver.list_devices()) > 0, driver.environment().get("OCL_ICD_FILENAMES"))
    """
    needed = [str(Path(path).parent) for path in mapped if path == library or "libhwloc" in path]
    folders = [str(tmp_path), *needed, os.environ.get("LD_LIBRARY_PATH", str(tmp_path))]
    hidden = {"OPENCL_VENDOR_PATH": tmp_path, "OCL_ICD_FILENAMES": None, "LD_LIBRARY_PATH": os.pathsep.join(folders)}
    assert run(script, OCL_ICD_VENDORS=None, **hidden) == f"True {nvidia_icd.LIBRARY}"
    assert run(script, OCL_ICD_VENDORS=tmp_path, **hidden) == "False None"
