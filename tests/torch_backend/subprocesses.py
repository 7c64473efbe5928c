"""A helper for tests of what importing `symcl.torch` does, which need a new process."""

import subprocess
import sys


def run_python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
