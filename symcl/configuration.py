"""The global configuration: the table of flags, and the `config` object that holds their values.

This module is private: `symcl` exports `config` and `change_flags`.
"""

import configparser
import contextlib
import difflib
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, TypeVar

import numpy as np
import platformdirs

from symcl.errors import ConfigError
from symcl.flag_text import parse_flags, read_rc_file

IMPORT_TIME = time.time()  # this module is among the first of symcl to be read
MODE_NAMES = ("FAST_RUN", "FAST_COMPILE", "DebugMode", "NanGuardMode")
KEPT_FLAGS = ("matmul_precision", "vendor_kernels", "winograd")  # they change the values that a function computes
DEVICE_FORMS = "auto, gpu, cpu, numpy, openclP or openclP:D (platform P, device D)"

_Value = TypeVar("_Value")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice closest to a misspelt word, or nothing."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]!r}?" if close else ""


def _choice(*choices: str) -> Callable[[object], str]:
    by_lower = {choice.lower(): choice for choice in choices}

    def parse(value: object) -> str:
        text = str(value).strip().lower()
        if text not in by_lower:
            raise ValueError(f"expected one of {', '.join(choices)}.{suggestion(text, choices)}")
        return by_lower[text]

    return parse


def _float_dtype(value: object) -> str:
    if isinstance(value, np.dtype | type):
        value = np.dtype(value).name
    # The dtype table reads `config`, so it cannot be imported here. A test keeps the two in step.
    return _choice("float64", "float32", "float16")(value)


def parse_device(value: object) -> str:
    """The canonical spelling of a device string. Whether the device exists is settled when it is opened."""
    text = "".join(str(getattr(value, "name", value)).lower().split())
    if match := re.fullmatch(r"opencl([0-9]+)(?::([0-9]+))?", text):
        return f"opencl{int(match[1])}:{int(match[2] or 0)}"
    # CUDA-style strings pass here, because only the linker can name the matching OpenCL device in its error.
    if text in ("auto", "gpu", "cpu", "numpy") or re.fullmatch(r"cuda(:?[0-9]+)?|gpu:?[0-9]+", text):
        return text
    hint = suggestion(text, ("auto", "gpu", "cpu", "numpy", "opencl0:0"))
    raise ValueError(f"expected {DEVICE_FORMS}.{hint} `symcl devices` lists this machine's devices.")


def _folder(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError("expected the path of a folder.")
    return os.path.abspath(os.path.expanduser(os.path.expandvars(os.fspath(value))))


def _byte_count(value: object) -> int:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]*)?)\s*(?:([kmgt])i?)?b?", str(value).strip().lower())
    if not match:
        raise ValueError("expected a size such as 500MB or 2GB.")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _seconds(value: object) -> float:
    if not re.fullmatch(r"[0-9]+(\.[0-9]*)?(e[+-]?[0-9]{1,2})?", text := str(value).strip().lower().rstrip("s ")):
        raise ValueError("expected a number of seconds.")
    return float(text)


def _names(value: object) -> str:
    text = ":".join(map(str, value)) if isinstance(value, list | tuple | set | frozenset) else value
    if not isinstance(text, str):
        raise ValueError("expected names separated by colons.")
    return ":".join(re.findall(r"[^\s:,]+", text.lower()))


def _boolean(value: object) -> bool:
    state = configparser.ConfigParser.BOOLEAN_STATES.get(str(value).strip().lower())
    if state is None:
        raise ValueError("expected true or false.")
    return state


class Flag(Generic[_Value]):
    """One setting, declared as an attribute of `Config`.

    `parse` takes text or a Python value, and raises ValueError with what it expected.
    """

    name: str

    def __init__(self, default: object, parse: Callable[[object], _Value]) -> None:
        self.default, self.parse = default, parse

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    if TYPE_CHECKING:
        # At run time the value is a plain attribute of `config`, which is read for every node that is made.
        def __get__(self, instance: "Config", owner: type) -> _Value: ...
        def __set__(self, instance: "Config", value: object) -> None: ...


class CompileFlags(NamedTuple):
    """The flags that decide what a function computes, or how it is compiled. Caches of functions are keyed by it."""

    device: str
    floatX: str
    mode: str
    optimizer_excluding: str
    matmul_precision: str
    vendor_kernels: bool
    winograd: bool
    profile: bool
    tune: bool
    tune_budget: float

    def kept(self) -> dict[str, str | bool]:
        """The flags that a function's copies and pickles keep, beside its mode."""
        return {name: getattr(self, name) for name in KEPT_FLAGS}

    def with_kept(self, flags: Mapping[str, object]) -> "CompileFlags":
        """These flags, with other values for some of the kept ones."""
        values = dict(_checked(name, value) for name, value in flags.items())
        if others := values.keys() - set(KEPT_FLAGS):
            raise ConfigError(
                f"A function keeps the flags {', '.join(KEPT_FLAGS)}, but not {', '.join(sorted(others))}."
            )
        return self._replace(**values)


def find_flag(name: str) -> Flag[Any] | None:
    """The flag with this name, in any letter case."""
    return _FLAGS_BY_KEY.get(name.lower().replace("-", "_"))


def _unknown_flag(name: str, where: str = "") -> str:
    names = [flag.name for flag in FLAGS]
    return f"Unknown flag {name!r}{where}.{suggestion(name, names)} The flags are: {', '.join(names)}."


def _checked(name: str, value: object, where: str = "") -> tuple[str, Any]:
    flag = find_flag(name)
    if flag is None:
        raise ConfigError(_unknown_flag(name, where))
    try:
        return flag.name, flag.parse(value)
    except ValueError as error:
        raise ConfigError(f"Invalid value {value!r} for the flag {flag.name}{where}: {error}") from None


class _UnknownFlagError(ConfigError, AttributeError):
    """The error for an unknown attribute of `config`. It is an AttributeError too, so that `hasattr` works."""


class _LogToStderr(logging.Handler):
    """A handler that follows `sys.stderr` when it is redirected, as `logging.StreamHandler` does not."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{record.name}: {record.getMessage()}", file=sys.stderr)


_LOG_HANDLER = _LogToStderr()


def _show_log(shown: bool) -> None:
    logger = logging.getLogger("symcl")
    logger.setLevel(logging.INFO if shown else logging.NOTSET)
    logger.propagate = not shown  # or a program with handlers of its own would show each line twice
    (logger.addHandler if shown else logger.removeHandler)(_LOG_HANDLER)


class Config:
    """The current flags, as attributes. Assignments are checked, and apply to the whole process."""

    # A new flag is one row here, and one in docs/flags.md that says what it means.
    device = Flag("auto", parse_device)
    floatX = Flag("float64", _float_dtype)
    base_compiledir = Flag(platformdirs.user_cache_dir("symcl", appauthor=False, opinion=False), _folder)
    cache_size = Flag("1GB", _byte_count)
    optimizer_excluding = Flag("", _names)
    mode = Flag("FAST_RUN", _choice(*MODE_NAMES))
    warn_float64 = Flag("ignore", _choice("ignore", "warn", "raise"))
    compute_test_value = Flag("off", _choice("off", "ignore", "warn", "raise"))
    on_unused_input = Flag("raise", _choice("raise", "warn", "ignore"))
    matmul_precision = Flag("float32", _choice("float32", "tf32", "bfloat16"))
    vendor_kernels = Flag(True, _boolean)
    winograd = Flag(False, _boolean)
    profile = Flag(False, _boolean)
    tune = Flag(False, _boolean)
    tune_budget = Flag(60, _seconds)
    verbose = Flag(False, _boolean)

    _chosen: set[str]  # flags that the user has set, which `set_defaults` leaves alone
    _compile_flags: CompileFlags

    def __init__(self) -> None:
        vars(self).update({flag.name: flag.parse(flag.default) for flag in FLAGS}, _chosen=set())
        self._store({})

    if not TYPE_CHECKING:  # so that a type checker reports a misspelt flag

        def __getattr__(self, name: str) -> NoReturn:
            raise _UnknownFlagError(_unknown_flag(name))

        def __setattr__(self, name: str, value: object) -> None:
            if find_flag(name) is None:
                raise _UnknownFlagError(_unknown_flag(name))
            self._update({name: value})

    def __repr__(self) -> str:
        return "\n".join(f"{flag.name} = {getattr(self, flag.name)!r}" for flag in FLAGS)

    def _update(self, items: Mapping[str, object], where: str = "") -> None:
        values = dict(_checked(name, value, where) for name, value in items.items())
        self._store(values)
        self._chosen.update(values)

    def _store(self, values: Mapping[str, object]) -> None:
        if values.get("verbose", self.verbose) != self.verbose:
            _show_log(not self.verbose)
        state = vars(self)
        state.update(values)
        state["_compile_flags"] = CompileFlags._make(state[name] for name in CompileFlags._fields)


FLAGS: tuple[Flag[Any], ...] = tuple(flag for flag in vars(Config).values() if isinstance(flag, Flag))
_FLAGS_BY_KEY = {flag.name.lower(): flag for flag in FLAGS}


def compile_flags() -> CompileFlags:
    """The current values of the flags that a function depends on."""
    return config._compile_flags


def set_defaults(items: Mapping[str, object], source: str) -> None:
    """Apply flags from a source of lower priority, such as THEANO_FLAGS: whatever the user has set stays."""
    values = dict(_checked(name, value, f" in {source}") for name, value in items.items())
    config._store({name: value for name, value in values.items() if name not in config._chosen})


@contextlib.contextmanager
def change_flags(flags: Mapping[str, object] | None = None, /, **more: object) -> Iterator[None]:
    """Set flags for the length of a `with` block, or of each call to a decorated function."""
    values = dict(_checked(name, value) for name, value in {**(flags or {}), **more}.items())
    previous = {name: getattr(config, name) for name in values}
    newly_chosen = values.keys() - config._chosen
    try:
        config._update(values)
        yield
    finally:
        config._store(previous)
        config._chosen.difference_update(newly_chosen)


def _load() -> Config:
    loaded = Config()
    path = os.path.expanduser(os.environ.get("SYMCLRC") or "~/.symclrc")
    try:
        loaded._update(read_rc_file(path), f" in {path}")
        loaded._update(parse_flags(os.environ.get("SYMCL_FLAGS", "")), " in SYMCL_FLAGS")
    except ConfigError as error:
        # The `symcl` command imports this module before its `main` can catch anything.
        if Path(sys.argv[0]).stem == "symcl" or sys.orig_argv[1:3] == ["-m", "symcl"]:
            sys.exit(f"symcl: {error}")
        raise
    return loaded


config = _load()
