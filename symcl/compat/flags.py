"""`theano.config`, THEANO_FLAGS and .theanorc, in terms of symcl's flags."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import symcl
from symcl.configuration import find_flag, set_defaults
from symcl.flag_text import parse_flags, read_rc_file
from symcl.opt.passes import ALL

# Flags with no meaning here. Any name may be set; these can also be read before that.
_inert: dict[str, object] = {
    "allow_gc": True,
    "blas.ldflags": "",
    "cast_policy": "custom",
    "cxx": "",
    "dnn.enabled": "False",
    "exception_verbosity": "low",
    "force_device": False,
    "int_division": "int",
    "linker": "cvm",
    "openmp": False,
    "optimizer": "fast_run",
    "print_test_value": False,
    "profile_memory": False,
    "warn.subtensor_merge_bug": False,
}
_SECTIONS = {"blas", "cuda", "dnn", "dnn.conv", "experimental", "gcc", "gpuarray", "lib", "nvcc", "profiling", "scan"}
_SECTIONS |= {"DebugMode", "NanGuardMode", "cmodule", "tensor", "traceback", "unittests", "vm", "warn"}


def _translated(items: Mapping[str, object]) -> dict[str, object]:
    """The symcl flags that these Theano flags stand for."""
    chosen: dict[str, object] = {flag.name: value for name, value in items.items() if (flag := find_flag(name))}
    words = {name: str(value).strip().lower() for name, value in {**items, **chosen}.items()}
    if re.fullmatch(r"(cuda|gpu)0?", words.get("device", "")):
        # Unless it is forced, Theano goes on without the GPU. Other numbers get an error that names the OpenCL device.
        forced = words.get("force_device", str(_inert["force_device"]).lower()) in ("true", "1")
        chosen["device"] = "gpu" if forced else "auto"
    if words.get("mode") in ("mode", "debug_mode", "profilemode"):
        chosen["mode"] = "DebugMode" if words["mode"] == "debug_mode" else "FAST_RUN"
    if "mode" not in chosen and "optimizer" in words:
        chosen["mode"] = "FAST_COMPILE" if words["optimizer"] in ("fast_compile", "none") else "FAST_RUN"
    if "optimizer_excluding" in chosen:
        chosen["optimizer_excluding"] = sorted(ALL.intersection(re.findall(r"\w+", words["optimizer_excluding"])))
    return chosen | {name: "raise" for name in ("compute_test_value", "warn_float64") if words.get(name) == "pdb"}


def _remember(items: Mapping[str, object]) -> None:
    _inert.update({name: value for name, value in items.items() if not find_flag(name)})


def apply_theano_flags() -> None:
    """Apply .theanorc and then THEANO_FLAGS, except for flags that have been set for symcl itself."""
    paths = os.environ.get("THEANORC", os.pathsep.join(["~/.theanorc", "~/.theanorc.txt"])).split(os.pathsep)
    items: dict[str, str] = {}
    for path in filter(None, paths):
        items |= read_rc_file(os.path.expanduser(path))
    # Theano skips an item that has no value.
    text = re.sub(r"(^|,)\s*[\w.]+\s*(?=,|$)", "", os.environ.get("THEANO_FLAGS", ""))
    items |= parse_flags(text, "THEANO_FLAGS")
    set_defaults(_translated(items), "THEANO_FLAGS or .theanorc")
    _remember({name: {"True": True, "False": False}.get(value, value) for name, value in items.items()})


class _Section:
    """`theano.config`, or a dotted part of it such as `config.warn`."""

    _prefix: str

    def __init__(self, prefix: str = "") -> None:
        vars(self)["_prefix"] = prefix

    def __getattr__(self, name: str) -> Any:
        key = vars(self).get("_prefix", "") + name
        if key == "device" and symcl.config.device == "gpu":
            return symcl.get_device().name  # programs take "gpu" to mean that the CUDA modules exist
        if key == "compiledir":
            return str(symcl.config.base_compiledir)
        if find_flag(key):
            return getattr(symcl.config, key)
        if key in _inert:
            return _inert[key]
        if key in _SECTIONS or any(known.startswith(f"{key}.") for known in _inert):
            return _Section(f"{key}.")
        raise AttributeError(f"theano.config.{key} has no meaning in symcl, and has not been set. See docs/theano.md.")

    def __setattr__(self, name: str, value: object) -> None:
        items = {self._prefix + name: value}
        for flag, translated in _translated(items).items():
            setattr(symcl.config, flag, translated)
        _remember(items)

    def __repr__(self) -> str:
        return repr(symcl.config)


config = _Section()


@contextlib.contextmanager
def change_flags(args: Mapping[str, object] | Iterable[tuple[str, object]] = (), **kwargs: object) -> Iterator[None]:
    """Set Theano flags for the length of a `with` block, or of each call to a decorated function."""
    items = dict(args, **kwargs)
    previous = {name: _inert[name] for name in items if name in _inert}
    with symcl.change_flags(_translated(items)):
        try:
            _remember(items)
            yield
        finally:
            for name in items:
                _inert.pop(name, None)
            _inert.update(previous)
