"""The README and the pages in docs/: their examples, their links, the API reference and the command line's help."""

import ast
import json
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from symcl import cli

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^( *)```python\n(.*?)^\1```", re.DOTALL | re.MULTILINE)


def examples_of(page):
    """A page's Python blocks as one script, in which `expression  # 1.5` is an assertion."""
    script = "".join(textwrap.dedent(block) for _, block in EXAMPLE.findall(page.read_text("utf-8")))
    return re.sub(r"(?m)^(\S.*)  # ([0-9.]+)$", r"assert \1 == \2", script)


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)], ids=lambda page: page.name)
def test_the_examples_run_and_give_what_the_page_shows(page, tmp_path):
    # In a process of their own, since they set flags and install import hooks.
    (tmp_path / "examples.py").write_text(examples_of(page), "utf-8")
    done = subprocess.run([sys.executable, "examples.py"], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    for logged in re.findall(r"(?m)^symcl\.plan: .*", page.read_text("utf-8")):
        assert logged in done.stderr
    for saved in re.findall(r'"(\w+\.(?:svg|json|npz|safetensors))"', examples_of(page)):
        assert (tmp_path / saved).stat().st_size > 0


def prose_of(path):
    if path.suffix == ".ipynb":
        cells = json.loads(path.read_text("utf-8"))["cells"]
        return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.DOTALL)


def anchors_of(path):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(path))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(path):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(path)))
    parts = [target.partition("#") for target in targets if "://" not in target]
    return [((path.parent / file).resolve() if file else path, anchor) for file, _, anchor in parts]


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in [*PAGES, *ROOT.glob("tutorials/*.md"), *ROOT.glob("tutorials/*.ipynb")]
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


@pytest.mark.parametrize(
    ("index", "pattern"), [("README.md", "docs/*.md"), ("tutorials/README.md", "tutorials/*.ipynb")]
)
def test_every_page_is_in_its_table_of_contents(index, pattern):
    assert set(ROOT.glob(pattern)) - {target for target, _ in links_of(ROOT / index)} == set()


def test_the_files_that_the_architecture_page_names_exist():
    named = re.findall(r"`([\w./]+(?:\.py|/))`", prose_of(ROOT / "docs" / "architecture.md"))
    files = [path.as_posix() for top in ("symcl", "tests", "scripts") for path in (ROOT / top).rglob("*")]
    assert len(named) > 20
    assert [name for name in named if not any(file.endswith("/" + name.rstrip("/")) for file in files)] == []


def test_the_api_reference_is_current_and_every_public_name_has_a_docstring(tmp_path):
    command = [sys.executable, ROOT / "scripts" / "write_api.py", tmp_path / "api.md"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    is_current = (tmp_path / "api.md").read_text("utf-8") == (ROOT / "docs" / "api.md").read_text("utf-8")
    assert is_current, "Run `python scripts/write_api.py`, and check that no name or parameter has gone."


def test_a_name_without_a_docstring_is_refused():
    script = runpy.run_path(str(ROOT / "scripts" / "write_api.py"))
    for value in (lambda: None, type("Child", (ValueError,), {})):
        with pytest.raises(script["Undocumented"], match="needs a docstring"):
            script["describe_value"]("name", value)


def test_each_package_is_in_the_reference_or_says_that_it_is_private():
    public = runpy.run_path(str(ROOT / "scripts" / "write_api.py"))["MODULES"]
    for path in [*ROOT.glob("symcl/*/__init__.py"), *ROOT.glob("symcl/[!_]*.py")]:
        name = f"symcl.{path.parent.name if path.stem == '__init__' else path.stem}"
        docstring = ast.get_docstring(ast.parse(path.read_text("utf-8"))) or ""
        assert (name in public) != ("is private" in docstring), name


@pytest.mark.parametrize("command", cli.COMMANDS, ids=lambda command: command.name)
def test_each_command_has_help_and_is_in_the_manual(command, capsys):
    for arguments in (["--help"], [command.name, "--help"]):
        with pytest.raises(SystemExit) as stop:
            cli.main(arguments)
        assert stop.value.code == 0
        assert command.summary in " ".join(capsys.readouterr().out.split())
    assert any(f"symcl {command.name}" in page.read_text("utf-8") for page in PAGES)
