"""What the tuner has found, in one file for each kind of device.

Each line is a JSON object that names its format. Lines are only appended, so processes can share a file, and the last
one for a problem counts. A line that is damaged or in an unknown format is passed over.
"""

import hashlib
import json
import logging
import math
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeAlias

from symcl.configuration import config
from symcl.linker.opencl.driver import DeviceInfo

FORMAT = 1
Description: TypeAlias = dict[str, Any]
_logger = logging.getLogger("symcl.tune")


@dataclass(frozen=True)
class TuningResult:
    """The fastest of the schedules that were `tried` on a problem."""

    problem: Description
    schedule: Description
    seconds: float
    default_seconds: float
    tried: list[Description]


def key_of(description: Description) -> str:
    """Text that is equal for equal descriptions."""
    return json.dumps(description, sort_keys=True)


def problem_text(problem: Description) -> str:
    """A problem in a few words."""
    batch, rows, columns, depth = (math.prod(problem[name]) for name in ("batch", "rows", "columns", "depth"))
    return f"{f'{batch} of ' * (batch > 1)}{rows}x{columns}x{depth}"


def schedule_text(schedule: Description) -> str:
    """A schedule in one line."""
    return " ".join(str(value) if name == "kind" else f"{name}={value}" for name, value in schedule.items())


def database_path(info: DeviceInfo) -> Path:
    """The device's file. Its name leaves out the driver's version, so that winners outlast an update."""
    digest = hashlib.sha256(f"{info.platform}\0{info.model}".encode()).hexdigest()[:8]
    return Path(config.base_compiledir) / "tuning" / f"{re.sub('[^A-Za-z0-9]+', '-', info.model)[:60]}-{digest}.jsonl"


def _parsed(line: bytes) -> TuningResult | None:
    try:
        item = json.loads(line)
        times = float(item["seconds"]), float(item["default_seconds"])
        winner = TuningResult(dict(item["problem"]), dict(item["schedule"]), *times, list(map(dict, item["tried"])))
        problem_text(winner.problem)  # it must have the sizes
        return winner if item["format"] == FORMAT else None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None


def load_results(info: DeviceInfo) -> dict[str, TuningResult]:
    """The device's winners, by the key of their problems."""
    try:
        lines = database_path(info).read_bytes().splitlines()
    except OSError:
        return {}
    return {key_of(winner.problem): winner for winner in map(_parsed, lines) if winner}


def store_result(info: DeviceInfo, winner: TuningResult) -> None:
    """Add a winner to the device's file."""
    path = database_path(info)
    try:
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        with path.open("ab", buffering=0) as file:
            # The line break comes first, to end any line that a killed process left half written.
            file.write(f"\n{json.dumps({'format': FORMAT, **asdict(winner)})}".encode())
    except OSError as error:
        _logger.warning("symcl cannot store a tuning result in %s (%s). Set the flag base_compiledir.", path, error)
