"""The scripts that compare generated kernels between commits."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).resolve().parent.parent / "scripts"
without_names = runpy.run_path(str(SCRIPTS / "diff_kernels.py"))["without_names"]

SOURCE = """
#define TWICE(x) (2 * (x))
float helper(float a, float b) { return a - exp(b); }
kernel void map_1(global float *out) {
    const int item = get_local_id(0);  // a comment
    asm volatile("//SM90A wgmma.fence;");
    out[item] = TWICE(helper(out[item].x, INFINITY));
}
"""


def test_names_comments_and_layout_are_ignored():
    renamed = SOURCE.replace("// a comment", "/* another */").replace(" = ", "=\n")
    for old, new in {"TWICE": "doubled", "helper": "f", "map_1": "map_2", "item": "a", "out": "b0"}.items():
        renamed = renamed.replace(old, new)
    assert without_names(renamed) == without_names(SOURCE)


@pytest.mark.parametrize(
    "change",
    ["a - exp(b)|b - exp(a)", "exp|log", "int |uint ", "2 *|3 *", "fence|wait", ".x|.y", "INFINITY|NAN", "E(x)|E (x)"],
)
def test_real_changes_are_not(change):
    assert without_names(SOURCE.replace(*change.split("|"))) != without_names(SOURCE)


def test_a_pair_is_dumped(tmp_path):
    subprocess.run([sys.executable, SCRIPTS / "dump_kernels.py", tmp_path, "--only", "perceptron/gpu"], check=True)
    source, launches = (path.read_text() for path in sorted(tmp_path.iterdir()))
    names = [line.split()[1] for line in launches.splitlines() if line.startswith("launch ")]
    assert names and all(f"void {name}(" in source for name in names)
