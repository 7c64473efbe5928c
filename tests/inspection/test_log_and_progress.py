"""The flag `verbose`, and progress on a terminal."""

import io
import logging
import sys
import time

from support.targets import numbers

import symcl
import symcl.tensor as T
from symcl.linker import reporting
from symcl.linker.execution import compile_state

v = T.fvector("v")


def test_the_log_shows_passes_builds_cache_hits_and_reasons(capsys, empty_cache):
    with symcl.change_flags(verbose=True):
        f = symcl.function([v], v * 1 + 271828)
        for size in (40, 41, 42, 43, 44):
            f(numbers(size))
        f.copy()(numbers(40))
    log = capsys.readouterr().err
    assert "symcl.passes: merge, constant_folding, algebra: from 4 to 1 nodes" in log
    assert log.count("symcl.plan: Compiling") == 5 and log.count("this is the first call") == 2
    assert "axis 0 of v changed from 40 to 41\n" in log
    assert "changed from 42 to 43. The new kernels take any axis 0 of v from" in log
    assert log.count("Built the program") == 4 and log.count("in memory") == 1
    f.copy()(numbers(40))
    assert capsys.readouterr().err == "" and not logging.getLogger("symcl").handlers


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_long_compile_shows_progress_only_on_a_terminal(monkeypatch):
    def slowly_generated(*arguments, generated=compile_state.GeneratedCode):
        deadline = time.monotonic() + 30
        while sys.stderr.isatty() and not sys.stderr.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
        return generated(*arguments)

    monkeypatch.setattr(reporting, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(compile_state, "GeneratedCode", slowly_generated)
    terminal, pipe = Terminal(), io.StringIO()
    for stream in (terminal, pipe):
        monkeypatch.setattr(sys, "stderr", stream)
        assert symcl.function([v], -v)([1]) == -1
    assert f"symcl: compiling for {symcl.get_device()} [00:0" in terminal.getvalue()
    assert terminal.getvalue().endswith(" \r") and pipe.getvalue() == ""
