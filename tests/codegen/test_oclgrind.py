"""Every kernel and schedule under Oclgrind, which reports overruns, misaligned accesses, races and stray barriers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.targets import TARGETS

import symcl.codegen
from symcl.codegen.matmul.schedules import TILING_KINDS

pytestmark = pytest.mark.oclgrind

LIBRARY_KERNELS = {"sort_runs", "merge_runs", "search", "segment_sum", "prefix_scan"}
# The kinds of kernel that each suite must reach on each target.
SUITES = {
    **{("maps", target): {"map"} for target in ("gpu", "cpu")},
    **{("reductions", target): {"reduction"} for target in ("gpu", "small", "cpu")},
    **{("long_reductions", target): {"reduction"} for target in ("gpu", "cpu")},
    **{("library_kernels", target): LIBRARY_KERNELS for target in ("gpu", "cpu")},
    **{("wrong_indices", target): set() for target in ("gpu", "cpu")},
    **{("matmuls", target): {"matmul_cpu", "reduction"} for target in ("cpu", "wide_cpu")},
    **{("blocked_sums", target): {"reduction", "prefix_scan"} for target in ("gpu", "cpu")},
    **{("updates", target): {"update", "sort_runs"} for target in ("gpu", "cpu")},
    **{("donations", target): {"map", "reduction"} for target in ("gpu", "cpu")},
    **{("random_updates", target): {"update"} for target in ("gpu", "cpu")},
    ("horizontal_fusion", "gpu"): {"horizontal_fusion"},
    ("matmuls", "small"): {"matmul_portable", "reduction"},
    ("convolutions", "cpu"): {"matmul_cpu"},
    ("convolutions", "gpu"): {"matmul_portable"},
    ("winograd_convolutions", "cpu"): {"matmul_cpu"},
    ("winograd_convolutions", "gpu"): {"matmul_portable"},
    ("tilings", "gpu"): {"matmul_portable", "reduction"},
    ("tilings", "emulation"): {"matmul_register_staged"},
    ("reduction_epilogues", "gpu"): {"matmul_portable", "output_transform"},
    ("reduction_epilogues", "emulation"): {"matmul_register_staged", "matmul_async_copy"},
    ("thread_coarsening", "gpu"): {"reduction", "map"},
    ("persistent_kernels", "emulation"): {"matmul_register_staged"},
    ("tf32_tilings", "emulation"): {"matmul_register_staged", "matmul_async_copy"},
    **{("random_graphs", target): set() for target in ("gpu", "small", "cpu")},
}
SLOW_SUITES = ("random_graphs", "random_updates", "reduction_epilogues", "blocked_sums")


def simulate(suite, target, folder):
    """The kinds of kernel that ran, and Oclgrind's reports."""
    log, tests, limits = folder / "oclgrind.log", Path(__file__).parent.parent, TARGETS.get(target)
    command = ["oclgrind", "--data-races", "--num-threads", "1", "--max-errors", "3", "--log", log]
    command += ["--local-mem-size", str(limits.local_memory if limits else 2**18)]
    command += ["--max-wgsize", str(limits.max_group_size if limits else 512)]
    environment = {
        "SYMCL_FLAGS": f"{os.environ['SYMCL_FLAGS']},device=opencl0:0",
        "PYTHONPATH": f"{tests}{os.pathsep}{os.environ['PYTHONPATH']}",
    }
    done = subprocess.run(
        [*command, sys.executable, "-m", "support.simulated", suite, target],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:] + log.read_text()
    return set(done.stdout.split()), log.read_text().strip()


@pytest.mark.parametrize(
    ("suite", "target"),
    [pytest.param(*case, marks=[pytest.mark.full] * (case[0] in SLOW_SUITES)) for case in SUITES],
)
def test_no_reports(suite, target, tmp_path):
    kinds, reports = simulate(suite, target, tmp_path)
    assert not reports, reports
    assert kinds >= SUITES[suite, target]


def test_a_short_overrun_is_reported(tmp_path):
    assert "Invalid read" in simulate("overrun", "gpu", tmp_path)[1]


def test_the_suites_reach_every_kind_of_kernel():
    """A kernel's kind is the first argument of `Kernel`, of `pointwise_kernel` or of a writer's `finish`."""
    source = "".join(path.read_text(encoding="utf-8") for path in Path(*symcl.codegen.__path__).rglob("*.py"))
    kinds = set(re.findall(r'(?:\bKernel|\.finish|pointwise_kernel)\(\s*"(\w+)"', source))
    assert kinds | {f"matmul_{tiling.template}" for tiling in TILING_KINDS} == set().union(*SUITES.values())
