"""The example that the README runs."""

import re
import subprocess
import sys
from pathlib import Path


def test_lenet_reaches_97_percent():
    script = Path(__file__).parent.parent / "examples" / "lenet_digits.py"
    result = subprocess.run([sys.executable, script, "--profile"], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-3000:]
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", result.stdout)[1]) >= 97
    assert "100%" in result.stderr  # the progress bar
    assert "Profile of the function 'train'" in result.stdout and "lenet_digits.py, line" in result.stdout
