import os
import sqlite3
import time
from pathlib import Path

import numpy as np
import pytest
from processes import WITHOUT_EXTENSION, after_mounting, finish, run, start

from symcl.configuration import change_flags
from symcl.errors import BuildError, DeviceError
from symcl.linker import cache as cache_module
from symcl.linker.cache import DiskCache
from symcl.linker.devices import get_device
from symcl.linker.opencl import driver, programs
from symcl.linker.opencl.device import OpenCLDevice

SOURCE = "kernel void fill(global int *x) { x[get_global_id(0)] = VALUE; }"
REPORT = "print(add_one(), get_device().builds_from_source)"


def reopened():
    """The test device with an empty memory cache, as in a new process."""
    return OpenCLDevice(get_device().info)


def fill(device, value):
    program, array = device.build(SOURCE, (f"-DVALUE={value}",)), device.upload(np.zeros(3, "int32"))
    kernel = program.new_kernel("fill")
    kernel.set_buffer(0, array._data)
    program.launched([kernel.enqueue(device.queue, 3, 1)])
    return array.get().tolist()


def flags_for(cache):
    return f"base_compiledir={cache.path.parent}"


def test_a_program_is_built_once_for_each_source_and_options(empty_cache, monkeypatch):
    monkeypatch.setattr(programs, "MAX_PROGRAMS_IN_MEMORY", 1)
    device = reopened()
    first = device.build(SOURCE, ("-DVALUE=1",))
    assert device.build(SOURCE, ("-DVALUE=1",)) is first
    assert [fill(device, value) for value in (1, 2, 1)] == [[1] * 3, [2] * 3, [1] * 3]
    assert device.build(SOURCE, ("-DVALUE=1",)) is not first
    assert device.builds_from_source == 2


def test_a_second_process_builds_nothing(empty_cache):
    assert [run(REPORT, flags=flags_for(empty_cache)) for _ in range(2)] == ["2 1", "2 0"]


@pytest.mark.pocl
def test_a_second_process_does_not_even_link(empty_cache, tmp_path):
    flags = f"{flags_for(empty_cache)},device=cpu"
    run(REPORT, flags=flags)
    assert run(f"get_device(); os.environ['PATH'] = {str(tmp_path)!r}; {REPORT}", flags=flags) == "2 0"


@pytest.mark.parametrize("damaged", ["substr(data, 1, length(data) / 2)", "zeroblob(length(data))", "NULL"])
def test_a_damaged_binary_never_reaches_the_driver(empty_cache, damaged):
    fill(reopened(), 1)
    with sqlite3.connect(empty_cache.path) as connection:
        connection.execute(f"UPDATE programs SET data = {damaged}")
    connection.close()
    second, third = reopened(), reopened()
    assert fill(second, 1) == fill(third, 1) == [1] * 3
    assert (second.builds_from_source, third.builds_from_source) == (1, 0)


def test_an_intact_binary_that_the_driver_refuses_is_rebuilt(empty_cache):
    device = reopened()
    empty_cache.store(device.build(SOURCE, ("-DVALUE=1",))._key, device.info.identity, "", b"from another driver" * 9)
    assert fill(reopened(), 1) == [1] * 3


def test_any_damage_to_the_file_is_a_miss_and_heals(tmp_path):
    random = np.random.default_rng(0)
    binaries = {f"key{index}": random.bytes(3000) for index in range(6)}
    cache = DiskCache(tmp_path)
    for key, binary in binaries.items():
        cache.store(key, "identity", "model", binary)
    cache.store_verdict("verdict", "")
    intact = np.fromfile(cache.path, np.uint8)
    versions = [intact[:length] for length in range(0, intact.size, 1999)]
    # SQLite's own structures are at the start of each page, and the schema fills the first.
    for position in [*range(100), *random.integers(0, 4096, 60), *range(4096, intact.size, 4096)]:
        versions.append(intact.copy())
        versions[-1][position] ^= 1 << random.integers(8)
    versions += [np.where(random.random(intact.size) < 0.002, ~intact, intact) for _ in range(40)]
    for number, version in enumerate(versions):
        version.tofile(cache.path)
        cache.load_verdict("verdict")
        cache.usage()
        assert all(cache.load(key) in (None, binary) for key, binary in binaries.items()), number
        cache.store("new", "identity", "model", b"new")
        assert cache.load("new") == b"new", number


def test_a_locked_cache_is_waited_for_once(empty_cache, monkeypatch):
    monkeypatch.setattr(cache_module, "_LOCK_WAIT_SECONDS", 0.01)
    holder = sqlite3.connect(empty_cache.path)
    holder.execute("BEGIN EXCLUSIVE")
    assert fill(reopened(), 1) == [1] * 3
    assert "locked" in empty_cache.last_fault
    holder.close()
    assert empty_cache._paused_until > time.monotonic()
    assert DiskCache(empty_cache.path.parent).load_verdict("absent") is None
    assert empty_cache.path.exists()


def test_a_killed_writer_loses_only_its_own_entry(empty_cache):
    empty_cache.store("kept", "identity", "model", b"kept")
    writer = start(f"""
        import sqlite3
        connection = sqlite3.connect({str(empty_cache.path)!r})
        connection.execute("PRAGMA cache_size = 1")  # so that the open transaction reaches the file
        connection.execute("UPDATE programs SET data = randomblob(1000000)")
        print("writing", flush=True)
        input()
    """)
    assert writer.stdout.readline() == "writing\n"
    writer.kill()
    writer.communicate()
    assert Path(f"{empty_cache.path}-journal").exists()
    assert empty_cache.load("kept") == b"kept"


def test_the_least_recently_used_programs_go_at_the_cap(tmp_path, monkeypatch):
    cache, random, now = DiskCache(tmp_path), np.random.default_rng(0), time.time()
    with change_flags(cache_size="350KB"):
        for day in range(10):
            monkeypatch.setattr(time, "time", lambda day=day: now + day * 86400)
            cache.load("0")
            cache.store(str(day), "identity", "model", random.bytes(100_000))
        cache.store("too large", "identity", "model", random.bytes(400_000))
    assert [key for key in [*"0123456789", "too large"] if cache.load(key)] == ["0", "8", "9"]
    assert cache.path.stat().st_size < 400_000


def test_eight_processes_share_an_empty_cache(tmp_path):
    script = "print(*[add_one(tag) for tag in range(2)], get_device().builds_from_source)"
    workers = [start(script, flags=f"base_compiledir={tmp_path}") for _ in range(8)]
    assert [finish(worker)[:3] for worker in workers] == ["2 2"] * 8
    assert run(script, flags=f"base_compiledir={tmp_path}") == "2 2 0"


@pytest.mark.parametrize("start", ["", WITHOUT_EXTENSION], ids=["as installed", "without the extension"])
def test_a_home_that_cannot_be_written(tmp_path, start):
    (tmp_path / "file").touch()
    flags = f"device={get_device().name}"
    assert (
        run(f"{start}        {REPORT}", HOME=tmp_path / "file" / "home", XDG_CACHE_HOME=None, SYMCL_FLAGS=flags)
        == "2 1"
    )


@pytest.mark.mounts
def test_a_read_only_cache_is_still_read(empty_cache):
    run(REPORT, flags=flags_for(empty_cache))
    folder = empty_cache.path.parent
    prefix = after_mounting(f"mount --bind {folder} {folder}; mount -o remount,bind,ro {folder}")
    assert run(f"add_one(tag=1); {REPORT}", flags=flags_for(empty_cache), prefix=prefix, HOME=folder) == "2 1"


@pytest.mark.mounts
@pytest.mark.parametrize("options", ["size=32k", "noexec"])
def test_a_disk_that_is_full_or_cannot_hold_executables(tmp_path, options):
    prefix = after_mounting(f"mount -t tmpfs -o {options} none {tmp_path}")
    assert run(REPORT, flags=f"base_compiledir={tmp_path}", prefix=prefix, TMPDIR=tmp_path, HOME=tmp_path) == "2 1"


def test_scratch_folders_are_removed_at_exit_and_after_a_kill(tmp_path):
    script = "driver.list_devices(); print(flush=True); input()"
    killed, alive = start(script, POCL_CACHE_DIR=tmp_path), start(script, POCL_CACHE_DIR=tmp_path)
    killed.stdout.readline()
    alive.stdout.readline()
    killed.kill()
    killed.communicate()
    assert len(os.listdir(tmp_path)) == 2
    for folder in tmp_path.iterdir():
        os.utime(folder, (0, 0))
    run("driver.list_devices()", POCL_CACHE_DIR=tmp_path)
    assert len(os.listdir(tmp_path)) == 1
    alive.communicate("\n")
    assert os.listdir(tmp_path) == []


def test_a_failed_build_reports_the_device_the_log_and_the_source(empty_cache):
    device, source = get_device(), "kernel void broken(global int *x) { x[0] = undeclared_name; }"
    with pytest.raises(BuildError, match=rf"(?s)^{device.name} .*log:.*undeclared_name") as caught:
        device.build(source)
    assert Path(str(caught.value).rpartition("saved in ")[2]).read_text() == source
    assert empty_cache.usage() == []


def test_a_failed_launch_raises_and_its_program_is_forgotten(empty_cache):
    device = reopened()
    program = device.build(SOURCE, ("-DVALUE=1",))
    failed = driver.pyopencl().UserEvent(device.context)
    failed.set_status(-1)
    with pytest.raises(DeviceError, match="A kernel did not run"):
        program.launched([failed])
    assert fill(device, 1) == [1] * 3
    assert device.builds_from_source == 2
