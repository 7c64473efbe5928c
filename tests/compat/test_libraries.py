"""Lasagne 0.1 and Keras 2.2.4, as PyPI has them, train through `symcl run`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import symcl

PROGRAMS = Path(__file__).parent / "programs"


@pytest.mark.parametrize("kind", ["dense", "conv", "recurrent"])
@pytest.mark.parametrize("library", ["lasagne", "keras"])
def test_a_net_learns_digits(library, kind, tmp_path):
    settings = {"THEANO_FLAGS": "floatX=float32", "THEANORC": os.devnull, "KERAS_HOME": str(tmp_path)}
    environment = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"} | settings
    command = [sys.executable, "-m", "symcl", "run", str(PROGRAMS / f"{library}_net.py"), kind]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout.splitlines()[-1])
    with symcl.change_flags(floatX="float32"):
        assert report["device"] == symcl.get_device().name
    assert report["losses"][-1] < report["losses"][0] / 4
    assert report["accuracy"] > 0.9
