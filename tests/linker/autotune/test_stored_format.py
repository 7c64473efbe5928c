"""The stored names of the autotune database, against lines that an earlier release wrote. Never regenerate them."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.targets import TARGETS, numbers

import symcl
import symcl.tensor as T
from symcl.codegen.matmul import kernels
from symcl.codegen.matmul.async_copy import AsyncCopyTiling, SwappedAsyncCopyTiling
from symcl.codegen.matmul.portable import PORTABLE_TILINGS
from symcl.codegen.matmul.register_staged import RegisterStagedTiling
from symcl.codegen.matmul.schedules import TILING_KINDS, MatmulSchedule
from symcl.linker.autotune import database
from symcl.linker.autotune.descriptions import STORED_TILINGS, describe_schedule
from symcl.linker.opencl.device import OpenCLDevice
from symcl.opt.atoms import ATOMS

FIXTURE = Path(__file__).parent / "fixtures" / "tuning-1-every-kind.jsonl"
EMULATION = ATOMS["emulation"]
SLICED = next(t for t in PORTABLE_TILINGS if (t.block_m, t.block_n, t.block_k) == (32, 32, 64))
# The fixture's lines, each for a 24 x N x 128 matmul with a split-K of 2: dtype, precision, B is K-major, N, tiling.
LINES = [
    ("float32", "float32", False, 12, SLICED),
    ("float32", "float32", False, 16, RegisterStagedTiling(128, 32, 32, EMULATION, is_3xtf32=True)),
    ("float32", "tf32", True, 16, RegisterStagedTiling(64, 32, 32, EMULATION, is_3xtf32=False)),
    ("float16", "float32", True, 16, AsyncCopyTiling(64, 64, 64, EMULATION, stages=2, dtype="float16")),
    ("float32", "tf32", False, 16, SwappedAsyncCopyTiling(64, 64, 32, EMULATION, stages=2, dtype="float32")),
]


@pytest.mark.parametrize(("dtype", "precision", "is_k_major", "n", "tiling"), LINES)
def test_a_stored_schedule_is_found_and_applied(dtype, precision, is_k_major, n, tiling, monkeypatch):
    applied = []

    def recording(group, setting, schedule, original=kernels.scheduled_kernels):
        applied.append(schedule)
        return original(group, setting, schedule)

    monkeypatch.setattr(kernels, "scheduled_kernels", recording)
    monkeypatch.setattr(database, "database_path", lambda info: FIXTURE)
    target = replace(TARGETS["gpu"], local_memory=48 * 1024 - 64, matrix_atom=EMULATION.name)
    a, b = T.matrix(dtype=dtype), T.matrix(dtype=dtype)
    with symcl.change_flags(matmul_precision=precision):
        device = OpenCLDevice(symcl.get_device().info, target)
        function = symcl.function([a, b], a @ (b.T if is_k_major else b), device=device)
    x, y = (np.round(2 * numbers(*shape)).astype(dtype) for shape in ((24, 128), (128, n)))  # exact in every format
    np.testing.assert_array_equal(function(x, np.ascontiguousarray(y.T) if is_k_major else y), x @ y)
    assert applied == [MatmulSchedule(tiling, 2)]


def test_schedules_are_still_written_as_they_were():
    stored = [json.loads(line)["schedule"] for line in FIXTURE.read_text().strip().splitlines()]
    assert [describe_schedule(MatmulSchedule(tiling, 2)) for *_, tiling in LINES] == stored


def test_bfloat16_is_still_stored_as_its_bits():
    stored = describe_schedule(MatmulSchedule(AsyncCopyTiling(64, 64, 64, EMULATION, stages=2, dtype="bfloat16"), 1))
    assert stored["dtype"] == "uint16"
    assert "dtype=bfloat16" in database.schedule_text(stored)


def test_every_kind_of_tiling_has_a_stored_name_of_its_own():
    assert len({STORED_TILINGS[kind].kind for kind in TILING_KINDS}) == len(TILING_KINDS)


def test_a_schedule_is_shown_under_the_names_in_the_code():
    text = database.schedule_text(describe_schedule(MatmulSchedule(LINES[1][-1], 2)))
    assert text == "RegisterStagedTiling atom_name=emulation warpgroups=2 block_n=32 is_3xtf32=True split_k=2"
    assert database.schedule_text({"kind": "Later", "size": 3, "parts": 1}) == "Later size=3 split_k=1"
