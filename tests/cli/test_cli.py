import _ctypes
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from processes import run

from symcl.cli import main
from symcl.linker.devices import get_device
from symcl.linker.opencl import driver, health


def test_devices_lists_each_string_with_its_name_memory_and_float64(capsys):
    assert main(["devices"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    device = get_device()
    handle = device.queue.device
    assert handle.name.strip() in lines[device.name]
    assert f"{handle.global_mem_size / 2**30:.1f} GiB" in lines[device.name]
    assert lines[device.name].endswith("yes" if handle.double_fp_config else "no")
    assert "numpy" in lines


def test_cache_shows_and_clears_by_device_string(empty_cache, capsys):
    info = get_device().info
    empty_cache.store("a", info.identity, info.model, b"1")
    empty_cache.store("b", info.identity, info.model, b"2")
    empty_cache.store("c", "another identity", "Old card", b"3")
    assert main(["cache"]) == 0
    rows = {line.split()[0].rstrip(","): line.split()[-3] for line in capsys.readouterr().out.splitlines()[2:]}
    assert rows == {info.name: "2", "(absent)": "1"}
    assert main(["cache", "clear", "opencl99"]) == 1
    assert info.name in capsys.readouterr().err
    assert main(["cache", "clear", info.name]) == 0
    assert [empty_cache.load(key) for key in "abc"] == [None, None, b"3"]
    assert main(["cache", "clear"]) == 0
    assert empty_cache.usage() == []


def test_doctor_ends_quietly_when_its_reader_does():
    command = [sys.executable, "-m", "symcl", "doctor"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_doctor_passes_the_device_and_names_an_unwritable_cache(tmp_path):
    (tmp_path / "file").touch()
    report = run("from symcl.cli import main; sys.exit(main(['doctor']))", flags=f"base_compiledir={tmp_path}/file/x")
    assert f"ok       {get_device().name} " in report
    assert "is not writable" in report
    assert "base_compiledir=FOLDER" in report


def test_doctor_names_missing_drivers_and_icd_entries(tmp_path):
    shutil.copy(_ctypes.__file__, tmp_path / "libamdocl64.so")
    (tmp_path / "stale.icd").write_text("libremoved-driver.so\n")
    script = f"""
        driver.pyopencl()
        os.environ["PYOPENCL_HOME"] = {str(tmp_path)!r}  # hides the runtimes that came as wheels
        os.environ["LD_LIBRARY_PATH"] = {str(tmp_path)!r}
        from symcl.cli import main
        assert main(["doctor"]) == 1
    """
    report = run(script, OCL_ICD_VENDORS=tmp_path, OCL_ICD_FILENAMES=None)
    assert "No OpenCL device was found" in report
    assert "pocl-opencl-icd" in report
    assert f"Set OCL_ICD_FILENAMES={tmp_path}/libamdocl64.so" in report
    assert "'libremoved-driver.so', which does not load" in report


@pytest.mark.pocl
def test_doctor_names_a_missing_linker(tmp_path, without_linker):
    report = run("from symcl.cli import main; main(['doctor'])", flags=f"base_compiledir={tmp_path}", **without_linker)
    name = next(info.name for info in driver.list_devices() if info.is_pocl)
    assert f"PROBLEM  {name} " in report
    assert "needs a working linker" in report


@pytest.mark.pocl
def test_doctor_does_not_ask_for_a_newer_pocl_that_is_installed(monkeypatch, capsys):
    new = next(info for info in driver.list_devices() if info.is_pocl)
    old = replace(new, name="opencl9:0")
    monkeypatch.setattr(health, "examine", lambda info: health.remedy("unknown target CPU") if info is old else "")
    for devices, verdict in (([old], "PROBLEM"), ([old, new], "skipped")):
        monkeypatch.setattr(driver, "list_devices", devices.copy)
        main(["doctor"])
        report = capsys.readouterr().out
        assert f"{verdict}  opencl9:0" in report
        assert ("Install a newer one" in report) == (verdict == "PROBLEM")
