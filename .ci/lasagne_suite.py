"""Runs Lasagne 0.1's own tests, from its source archive, on symcl. Arguments go to pytest.

It succeeds if exactly the tests in EXPECTED_FAILURES fail. Lasagne's own marks skip the tests of its CUDA layers, and
the slow one that runs its examples, which download data.
"""

import hashlib
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from xml.etree import ElementTree

ARCHIVE_SHA256 = "3c634ecab67e43e4f18520932bfd88bd3c678ec723c48177f18799dab2411233"
LEAST_PASSED = 484  # so that a test cannot turn into a skip unnoticed

EXPECTED_FAILURES = {
    "layers.test_conv.TestConv2DDNNLayer.test_import_without_gpu_or_cudnn_raises": (
        "It imports theano.sandbox.cuda outside its `raises` block. Theano 1.0 removed that back end, and the import "
        "fails there too."
    ),
}


def unpack_tests(folder: Path) -> None:
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", "Lasagne"]
    subprocess.run([*download, "--dest", folder, "Lasagne==0.1"], check=True)
    (archive,) = folder.glob("*.tar.gz")
    if hashlib.sha256(archive.read_bytes()).hexdigest() != ARCHIVE_SHA256:
        sys.exit(f"{archive.name} is not the archive that was released.")
    with tarfile.open(archive) as contents:
        contents.extractall(folder, filter="data")
    # Away from the archive's own package and pytest settings, so that the installed Lasagne is the one tested.
    (folder / "Lasagne-0.1" / "lasagne" / "tests").rename(folder / "tests")
    (folder / "tests" / "pytest.ini").write_text("[pytest]\nmarkers = slow\n")


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        unpack_tests(folder)
        options = ["-q", "--tb=short", "--import-mode=importlib", "--disable-warnings", "--junitxml=report.xml"]
        command = [sys.executable, "-m", "symcl", "run", "-m", "pytest", *options, *sys.argv[1:]]
        subprocess.run(command, cwd=folder / "tests", env=os.environ | {"THEANORC": os.devnull})
        cases = list(ElementTree.parse(folder / "tests" / "report.xml").iter("testcase"))
    outcomes = {f"{case.get('classname')}.{case.get('name')}": {child.tag for child in case} for case in cases}
    failed = {test for test, tags in outcomes.items() if tags & {"failure", "error"}}
    passed = sum(not tags & {"failure", "error", "skipped"} for tags in outcomes.values())
    for test in sorted(failed | EXPECTED_FAILURES.keys()):
        verdict = EXPECTED_FAILURES.get(test, "NOT EXPECTED.") if test in failed else "EXPECTED TO FAIL, but did not."
        print(f"{test}: {verdict}")
    print(f"{passed} of Lasagne's tests passed; at least {LEAST_PASSED} must.")
    return int(failed != EXPECTED_FAILURES.keys() or passed < LEAST_PASSED)


if __name__ == "__main__":
    sys.exit(main())
