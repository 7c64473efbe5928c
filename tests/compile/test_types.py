"""The types that a user's editor and mypy see for `function`, `grad` and the rest of the top level."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.full
def test_mypy_infers_the_form_of_each_result_and_finds_mistakes():
    program = Path(__file__).with_name("typed_usage.py")
    command = [sys.executable, "-m", "mypy", "--warn-unused-ignores", "--follow-imports=silent", program]
    done = subprocess.run(command, cwd=program.parents[2], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout
