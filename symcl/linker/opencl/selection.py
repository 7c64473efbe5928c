"""Device selection: the device that a device string means on this machine."""

import re
import warnings

from symcl.configuration import parse_device
from symcl.errors import DeviceError, SymclWarning
from symcl.linker.opencl import driver, health
from symcl.linker.opencl.driver import DeviceInfo

_KINDS_BY_SPEED = ("gpu", "accelerator", "cpu")  # a simulator is used only when named
_working: set[str] = set()
_warned: set[str] = set()
local_rank = 0  # under MPI, the rank on this host, which chooses among equally good devices


def _valid_strings() -> str:
    lines = [f"  {info}" for info in driver.list_devices()]
    kinds = {info.kind for info in driver.list_devices()}
    general = ["auto", *(kind for kind in ("gpu", "cpu") if kind in kinds), "numpy"]
    advice = [] if lines else ["No OpenCL device was found; `symcl doctor` says how to get one."]
    return "\n".join(["The valid device strings here are:", *lines, "  " + ", ".join(general), *advice])


def _problem_with(info: DeviceInfo, retry_failure: bool) -> str:
    problem = "" if info.name in _working else health.problem_with(info, retry_failure=retry_failure)
    if not problem:
        _working.add(info.name)
    return problem


def ranked(kinds: tuple[str, ...] = _KINDS_BY_SPEED) -> list[DeviceInfo]:
    """The devices of these kinds, likely fastest first: discrete GPUs, integrated ones, accelerators, CPUs."""

    def rank(info: DeviceInfo) -> tuple[int, bool, int]:
        # Equal cards report slightly different sizes, and drivers for one CPU very different ones.
        gibibytes = 0 if info.kind == "cpu" else round(info.memory / 2**30)
        return kinds.index(info.kind), info.shares_host_memory, -gibibytes

    ordered = sorted((info for info in driver.list_devices() if info.kind in kinds), key=rank)
    # Two platforms may list the same hardware, so only the devices of one are shared out among ranks.
    classes = [(info.kind, info.shares_host_memory, info.name.partition(":")[0]) for info in ordered]
    if peers := [position for position, each in enumerate(classes) if each == classes[0]]:
        ordered.insert(0, ordered.pop(peers[local_rank % len(peers)]))
    return ordered


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, SymclWarning, stacklevel=6)


def _choose_automatically(needs_float64: bool) -> DeviceInfo | None:
    driver.check_process()
    reasons: dict[str, str] = {}  # why each device was passed over, by name
    try:
        candidates = ranked()
    except DeviceError as error:
        candidates, reasons = [], {"": str(error)}
    for position, info in enumerate(candidates):
        if needs_float64 and not info.target.float64:
            reasons[info.name] = f"{info} has no float64; set floatX=float32 to use it."
        elif problem := _problem_with(info, retry_failure=False):
            reasons[info.name] = f"{info} failed its test. {problem.splitlines()[0]}"
        else:
            if missed := [reasons[other.name] for other in candidates[:position] if other.kind != "cpu"]:
                _warn_once(
                    f"symcl is running on {info}, and not on a device that is likely faster. {' '.join(missed)} "
                    f"`symcl doctor` tests each again, and device={info.name} silences this warning."
                )
            return info
    cause = " ".join(reasons.values()) or "No OpenCL device was found."
    _warn_once(
        f"symcl is running on NumPy, which is slow. {cause} Run `symcl doctor` for details, "
        "or set device=numpy to silence this warning."
    )
    return None


def _refuse_cuda_string(name: str) -> DeviceError:
    index = int(re.sub(r"\D", "", name) or 0)
    gpus = [info for info in driver.list_devices() if info.kind == "gpu"]
    if name.startswith("cuda"):
        gpus = [info for info in gpus if info.target.nvidia_capability]
    advice = f"Use device={gpus[index].name} for that GPU." if index < len(gpus) else "OpenCL lists no such GPU here."
    return DeviceError(f"symcl runs on OpenCL and has no device {name!r}. {advice}\n{_valid_strings()}")


def choose(spec: str, needs_float64: bool) -> DeviceInfo | None:
    """The working OpenCL device that a string means, or None for NumPy. Only `auto` may fall back."""
    try:
        name = parse_device(spec)
    except ValueError as error:
        raise DeviceError(f"Unknown device {spec!r}: {error}\n{_valid_strings()}") from None
    if name == "numpy":
        return None
    if name == "auto":
        return _choose_automatically(needs_float64)
    if name in ("gpu", "cpu"):
        candidates = sorted(ranked((name,)), key=lambda info: needs_float64 and not info.target.float64)
    elif name.startswith("opencl"):
        candidates = [info for alias, info in driver.devices_by_name().items() if alias == name]
    else:
        raise _refuse_cuda_string(name)
    if not candidates:
        raise DeviceError(f"This machine has no device {spec!r}.\n{_valid_strings()}")
    problems = []
    for info in candidates:
        # Before giving up, test again: the user may have applied the remedy.
        problem = _problem_with(info, retry_failure=info is candidates[-1])
        if not problem:
            return info
        problems.append(f"{info} does not work. {problem}")
    raise DeviceError("\n".join(problems))
