"""Compares the working tree's kernels and launch lists with those of a commit. It needs no device.

`python scripts/diff_kernels.py [REV] [--only REGEX] [--ignore-names]` exits with 1 if they differ, and with 2 if either
side could not be dumped. Each side is dumped by its own `dump_kernels.py`.
"""

import argparse
import difflib
import getpass
import hashlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Strings come before comments, because inline PTX has //SM90A inside them.
_TOKEN = re.compile(
    r'"(?:\\.|[^"\\])*"|//[^\n]*|/\*.*?\*/|\.?\d(?:[eEpP][+-]|[\w.])*|\w+|<<=|>>=|[-+*/%&|^<>=!]=|\+\+|--|&&|\|\||<<|>>'
    r"|->|##|\n|\S",
    re.DOTALL,
)
_TYPE = re.compile(r"(u?(char|short|int|long)|half|float|double)(2|3|4|8|16)?|bool|void|(size|ptrdiff|u?intptr)_t")
_KEYWORD = re.compile(
    r"asm|break|case|const|constant|continue|default|do|else|enum|extern|false|for|global|goto|if|inline|kernel|local"
    r"|private|restrict|return|signed|sizeof|static|struct|switch|true|typedef|union|unsigned|volatile|while|_[_A-Z]\w*"
    r"|define|defined|elif|endif|ifdef|ifndef|undef|always_inline|flatten|noinline|overloadable"
)


def _statements(source: str) -> Iterator[list[str]]:
    """The tokens of each statement, directive, head of a block and closing brace, without comments."""
    tokens: list[str] = []
    parentheses, previous_end = 0, 0
    for match in _TOKEN.finditer(source.replace("\\\n", "") + "\n"):
        token, is_directive = match[0], tokens[:1] == ["#"]
        if token.startswith(("//", "/*")) or (token == "\n" and not is_directive):
            continue
        if tokens and not is_directive and token in ("#", "}"):
            yield tokens
            tokens = []
        if tokens[:2] == ["#", "define"] and len(tokens) == 3 and token == "(" and match.start() > previous_end:
            tokens.append("")  # the space that tells a macro's body from its parameters
        tokens += [token] * (token != "\n")
        previous_end = match.end()
        parentheses += 0 if is_directive else (token == "(") - (token == ")")
        if token == "\n" or (not is_directive and not parentheses and token in (";", "{", "}")):
            yield tokens
            tokens = []
    if tokens:
        yield tokens


def without_names(source: str) -> list[str]:
    """OpenCL C with one statement a line, no comments, and identifiers numbered by first appearance.

    Names at file scope become g0, g1, ..., and the others v0, v1, ... afresh in each function, so that a change in one
    kernel does not show in the next. What is called, or is in capitals, but was never declared is a built-in.
    """
    file_scope: dict[str, str] = {}
    function_scope: dict[str, str] = {}
    lines, depth = [], 0
    for tokens in _statements(source):
        is_macro, is_pragma = tokens[:2] == ["#", "define"], tokens[:2] == ["#", "pragma"]
        parameters = tokens[4 : tokens.index(")")] if is_macro and tokens[3:4] == ["("] else []
        words, parentheses = [], 0
        for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""]):
            parentheses += (token == "(") - (token == ")")
            is_fixed = is_pragma or before in (".", "->") or _TYPE.fullmatch(token) or _KEYWORD.fullmatch(token)
            if token.isidentifier() and not is_fixed:
                is_outside = not (depth or parentheses or tokens[0] == "#")
                is_declared = is_outside or before == "define" or _TYPE.fullmatch(before) or token in parameters
                if known := function_scope.get(token) or file_scope.get(token):
                    token = known
                elif before == "define" or is_outside or (is_macro and not depth and token not in parameters):
                    if is_declared or not (after == "(" or token.isupper()):
                        token = file_scope.setdefault(token, f"g{len(file_scope)}")
                elif is_declared or not (after == "(" or token.isupper()):
                    token = function_scope.setdefault(token, f"v{len(function_scope)}")
            words.append(token)
        depth -= tokens == ["}"]
        lines.append("    " * depth + _joined(words))
        depth += tokens[-1] == "{" and tokens[0] != "#"
        if not depth and not parentheses:
            function_scope.clear()
    return lines


def _joined(tokens: list[str]) -> str:
    """The tokens with a space between them, except where C is usually written without."""
    text = ""
    for before, token in zip(["(", *tokens], tokens):
        is_call = token in ("(", "[") and before.isidentifier()
        text += (
            token if is_call or before in ("(", "[", ".", "#") or token in (")", "]", ",", ";", ".") else f" {token}"
        )
    return text


def without_kernel_names(launches: str) -> list[str]:
    """A launch list with its kernels numbered by first appearance, which is also their order in the source."""
    names: dict[str, str] = {}
    numbered = re.sub(r"(?m)(?<=^launch )\w+", lambda name: names.setdefault(name[0], f"kernel{len(names)}"), launches)
    return numbered.splitlines()


def _dump(tree: Path, folder: Path, only: str) -> None:
    subprocess.run([sys.executable, tree / "scripts/dump_kernels.py", folder, f"--only={only}"], cwd=tree, check=True)


def _git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def dump_of(revision: str, only: str) -> Path:
    """The folder with a commit's dump, which is made at the first request and then kept."""
    commit = _git("rev-parse", "--verify", f"{revision}^{{commit}}").decode().strip()
    cache = Path(tempfile.gettempdir()) / f"symcl-kernels-{getpass.getuser()}"
    cache.mkdir(mode=0o700, exist_ok=True)
    kept = cache / (f"{commit}-{hashlib.sha256(only.encode()).hexdigest()[:12]}" if only else commit)
    if not kept.exists():
        with tempfile.TemporaryDirectory(dir=cache) as tree:
            subprocess.run(["tar", "-x", "-C", tree], input=_git("archive", commit), check=True)
            _dump(Path(tree), Path(tree, "dump"), only)
            try:
                Path(tree, "dump").rename(kept)  # so that a dump in the cache is always whole
            except OSError:
                if not kept.exists():  # otherwise another run was quicker
                    raise
    return kept


def differences(old: Path, new: Path, ignore_names: bool) -> dict[str, list[str]]:
    """The unified diff of each file that either dump has. It is empty where they agree."""
    found = {}
    for name in sorted({path.name for folder in (old, new) for path in folder.iterdir()}):
        texts = [path.read_text(encoding="utf-8") if path.exists() else "" for path in (old / name, new / name)]
        blind = without_names if name.endswith(".cl") else without_kernel_names
        before, after = map(blind if ignore_names else str.splitlines, texts) if texts[0] != texts[1] else ([], [])
        found[name] = (
            [] if before == after else [*difflib.unified_diff(before, after, f"a/{name}", f"b/{name}", lineterm="")]
        )
    return found


def main() -> int:
    """The command line. Returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", nargs="?", default="HEAD", metavar="REV")
    parser.add_argument("--only", default="", metavar="REGEX", help="the pairs to compare, by a search in MODEL/TARGET")
    parser.add_argument("--ignore-names", action="store_true", help="ignore comments, layout and identifiers")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as new:
        try:
            old = dump_of(arguments.revision, arguments.only)
            _dump(ROOT, Path(new), arguments.only)
        except subprocess.CalledProcessError as error:
            parser.exit(2, f"This failed: {' '.join(map(str, error.cmd))}\n")
        found = differences(old, Path(new), arguments.ignore_names)
    changed = {name: diff for name, diff in found.items() if diff}
    print(f"{len(changed)} of {len(found)} files differ from {arguments.revision}.")
    for name, diff in changed.items():
        added, removed = (sum(line.startswith(sign) for line in diff[2:]) for sign in "+-")
        print(f"  {name}: +{added} -{removed}")
    for diff in changed.values():
        print("", *diff, sep="\n")
    return 1 if changed else 0


if __name__ == "__main__":
    sys.exit(main())
