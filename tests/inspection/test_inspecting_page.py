"""The examples in the page on inspecting."""

import re
from pathlib import Path


def test_examples_run_and_log_what_the_page_shows(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "inspecting.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert re.search(r"symcl.plan: Compiling.*", page)[0] in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"written.svg", "compiled.svg", "trace.json"}
