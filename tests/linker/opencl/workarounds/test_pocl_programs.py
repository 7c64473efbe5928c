"""What PoCL keeps of programs, and what happens when it has no room for them."""

import os

import pytest
from processes import after_mounting, run

pytestmark = pytest.mark.pocl

ON_POCL = """
        import gc, shutil
        from pathlib import Path
        import symcl, symcl.tensor as T
        from symcl.errors import DeviceError
        from symcl.linker.opencl import programs
        from symcl.linker.opencl.workarounds import pocl_scratch as scratch
        symcl.config.device = next(info.name for info in driver.list_devices() if info.is_pocl)

        def adder(number):
            x = T.fvector()
            return symcl.function([x], x + np.float32(number))
"""


@pytest.mark.parametrize(
    "count", [24, pytest.param(int(os.environ.get("SYMCL_TEST_FUNCTIONS", 200)), marks=pytest.mark.full)]
)
def test_functions_that_are_gone_leave_no_mappings_and_no_files(count):
    script = f"""{ON_POCL}
        from symcl.linker.opencl.workarounds import pocl_programs
        programs.MAX_PROGRAMS_IN_MEMORY, pocl_programs._MAX_PINNED_KERNELS = 1, 0
        first = adder(-3)
        assert first([1]) == -2
        for number in range({count}):
            assert adder(number + 0.5)([1]) == number + 1.5
            gc.collect()
        assert first([2]) == -1  # from its file, which must still be there
        lines = Path("/proc/self/maps").read_text().splitlines()
        mapped = {{line.split()[5] for line in lines if scratch.folder() in line}}
        print(len(mapped), len(list(Path(scratch.folder()).rglob("program.bc"))), get_device().builds_from_source)
    """
    mapped, stored, built = map(int, run(script, flags="cache_size=0").split())
    assert built == count + 1 and mapped <= 3 and stored <= 8


def test_only_the_latest_large_steps_are_kept_loaded():
    script = f"""{ON_POCL}
        from symcl.linker.opencl.workarounds import pocl_programs as pocl
        pocl._MAX_PINNED_KERNELS, pocl._MIN_KERNELS_TO_HOLD, pocl._MAX_HELD_KERNELS = 0, 2, 4
        for name in "abcd":
            program = get_device().build("".join(f"kernel void {{name}}{{n}}() {{{{}}}}" for n in range(2)))
            programs.keep_loaded([(program, f"{{name}}{{n}}") for n in range(2)])
        lines = Path("/proc/self/maps").read_text().splitlines()
        print(*sorted({{Path(line.split()[5]).stem for line in lines if scratch.folder() in line}} - {{"idle"}}))
    """
    assert run(script, flags="cache_size=0") == "c0 c1 d0 d1"


@pytest.mark.mounts
@pytest.mark.parametrize("cached", [False, True])
def test_a_folder_that_fills_is_an_error_until_it_has_room_again(tmp_path, cached):
    script = f"""{ON_POCL}
        earlier, later = adder(2), adder(3)
        assert earlier([1]) == 3
        filler = Path({str(tmp_path)!r}, "filler")
        filler.write_bytes(bytes(shutil.disk_usage(filler.parent).free - 4096))
        try:
            later([1])
        except DeviceError as error:
            print(error)
        assert earlier([2]) == 4
        filler.unlink()
        assert later([1]) == 4
    """
    if cached:
        run(f"{ON_POCL}\n        adder(3)([1])")
    prefix = after_mounting(f"mount -t tmpfs -o size=40m none {tmp_path}")
    output = run(script, prefix=prefix, flags="" if cached else "cache_size=0", TMPDIR=tmp_path, POCL_CACHE_DIR=None)
    assert str(tmp_path) in output and "No space left" in output and "POCL_CACHE_DIR" in output


def test_a_folder_that_is_deleted_is_an_error():
    script = f"""{ON_POCL}
        function = adder(2)
        shutil.rmtree(scratch.folder())
        with pytest.raises(DeviceError, match=scratch.folder()):
            function([1])
    """
    run("        import pytest" + script)
