"""The names that stand for modes, such as "FAST_RUN" and "DebugMode"."""

from symcl.compile.mode import Mode
from symcl.compile.monitoring import DebugMode, NanGuardMode
from symcl.configuration import MODE_NAMES, config, suggestion


def get_mode(mode: Mode | str | None = None) -> Mode:
    """The mode that a string names. None stands for `config.mode`."""
    if isinstance(mode, Mode):
        return mode
    if mode == "Mode":
        return Mode()
    mode = config.mode if mode is None else mode
    if not isinstance(mode, str):
        raise TypeError(f"Expected a Mode or the name of one, but got {mode!r}.")
    if kind := {"debugmode": DebugMode, "debug_mode": DebugMode, "nanguardmode": NanGuardMode}.get(mode.lower()):
        return kind()
    if mode.upper() not in MODE_NAMES:
        expected = f"Expected {', '.join(MODE_NAMES)}, or a Mode."
        raise ValueError(f"Unknown mode {mode!r}.{suggestion(mode, MODE_NAMES)} {expected}")
    return Mode(optimizer=mode)


def get_default_mode() -> Mode:
    """The mode of functions that name none."""
    return get_mode()
