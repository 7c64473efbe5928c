"""Runs a script in a new Python process, for faults that involve start-up, exit, crashes or several processes."""

import os
import subprocess
import sys
import textwrap

TIMEOUT = 300  # only a hang takes this long

# The start of a script that runs as if symcl had been installed with no C compiler.
WITHOUT_EXTENSION = """
        sys.modules["symcl.linker.opencl.bindings._native"] = None
"""

# Defines `add_one`, which runs x + 1 through a program of its own for each tag.
PRELUDE = """
import os, sys
import numpy as np
from symcl.linker.opencl import driver
from symcl.linker.devices import get_device

def launch(device, tag=0, value=1):
    source = f"kernel void add(global int *x) {{ x[0] += 1; x[1] = {tag}; }}"
    program, array = device.build(source), device.upload(np.array([value, 0], "int32"))
    kernel = program.new_kernel("add")
    kernel.set_buffer(0, array._data)
    return program, kernel.enqueue(device.queue, 1, 1), array

def add_one(tag=0, value=1, device=None):
    program, event, array = launch(get_device(device), tag, value)
    program.launched([event])
    result, found_tag = array.get()
    assert found_tag == tag
    return result
"""


def start(script, *, flags="", prefix=(), **variables):
    """Start PRELUDE and a script. `flags` add to SYMCL_FLAGS; a variable given as None is removed."""
    environment = os.environ | {"SYMCL_FLAGS": f"{os.environ['SYMCL_FLAGS']},{flags}"} | variables
    return subprocess.Popen(
        [*prefix, sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """The output of a process, which must end with status 0."""
    try:
        output, errors = process.communicate(timeout=TIMEOUT)
    finally:
        process.kill()
    assert process.returncode == 0, f"status {process.returncode}\n{output}\n{errors}"
    return output.strip()


def run(script, **options):
    """Run a script to its end, and return its output."""
    return finish(start(script, **options))


def after_mounting(commands):
    """A `prefix` that first runs shell commands in a private mount namespace."""
    return ["unshare", "--map-root-user", "--mount", "sh", "-ec", f'{commands}; exec "$@"', "sh"]
