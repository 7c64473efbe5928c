"""The examples in the pages on functions and saving."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["functions.md", "saving.md"])
def test_examples_run_and_give_the_values_in_their_comments(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL))
    assert "symcl.function" in source
    exec(re.sub(r"(?m)^(\S.*)  # ([0-9.]+)$", r"assert \1 == \2", source), {})
