"""Parsers for flags in an environment variable or an INI file. This module is private.

They check neither names nor values.
"""

import os
import re
import unicodedata
from pathlib import Path

from symcl.errors import ConfigError

_QUOTED = r"""(?:"[^"]*"|'[^']*'|\u201c[^\u201d]*\u201d|\u2018[^\u2019]*\u2019)"""
_NAME = r"""["']?([\w.-]+)["']?"""
_FLAG_ITEM = re.compile(rf"{_NAME}\s*=[^\S\n]*({_QUOTED}|[^,;\n]*?)(?:\s*[,;\n][\s,;]*|\s+(?={_NAME}\s*=)|\s*$)")
_RC_LINE = re.compile(rf"{_NAME}\s*[=:]\s*({_QUOTED}|.*?)[\s,;]*(?:\s[#;].*)?")


def _unquoted(text: str) -> str:
    return text[1:-1].strip() if re.fullmatch(_QUOTED, text) else text


def _visible(text: str) -> str:
    """Drop what an editor does not show: byte-order marks, zero-width characters and the DOS end-of-file mark."""
    return "".join(char for char in text if unicodedata.category(char) != "Cf" and char != "\x1a")


def parse_flags(text: str, source: str = "SYMCL_FLAGS") -> dict[str, str]:
    """Split `name=value,name=value` into its items."""
    text = _unquoted(_visible(text).strip()).lstrip(",; ")
    items: dict[str, str] = {}
    while text:
        match = _FLAG_ITEM.match(text)
        if not match:
            raise ConfigError(
                f"Cannot read {text!r} in {source}: expected name=value items separated by commas, as in "
                "device=cpu,floatX=float32. Put a value that holds a comma in quotes."
            )
        items.pop(match[1], None)  # the last one wins, also among spellings that differ in case
        items[match[1]] = _unquoted(match[2])
        text = text[match.end() :]
    return items


def _read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file in UTF-8, in UTF-16 with a byte-order mark, or in Windows-1252."""
    data = Path(path).read_bytes()
    # ftfy tries those in a fixed order, where statistical detectors misread a few short lines of valid UTF-8.
    from ftfy import guess_bytes  # slow to import, and most users have no file

    return guess_bytes(data)[0].removesuffix("\ufffd")  # how it reads the DOS end-of-file mark in Windows-1252


def read_rc_file(path: str | os.PathLike[str]) -> dict[str, str]:
    """The items of an INI file, if it exists. Those outside [global] are named `section.name`.

    configparser is not used because it joins an indented line to the previous value, refuses a missing header, and
    takes a ` #` inside quotes for a comment.
    """
    try:
        text = _visible(_read_text(path))
    except OSError as error:
        if not os.path.exists(path):
            return {}
        raise ConfigError(f"Cannot read the flags in {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"Cannot read the flags in {path}: {error}. Save the file as UTF-8.") from None
    items: dict[str, str] = {}
    prefix = ""
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        if not line or line[0] in "#;":
            continue
        if header := re.fullmatch(r"\[\s*(.*?)\s*\]\s*(?:[#;].*)?", line):
            prefix = "" if header[1].lower() in ("global", "symcl", "default") else header[1] + "."
        elif item := _RC_LINE.fullmatch(line):
            items[prefix + item[1]] = _unquoted(item[2])
        else:
            raise ConfigError(f"Cannot read line {number} of {path}: expected `name = value`, found {line!r}.")
    return items
