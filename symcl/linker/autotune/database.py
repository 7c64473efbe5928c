"""The autotune database: the best schedule found for each matmul, in one file for each kind of device.

Each line is a JSON object that names its format. Lines are only appended, so processes can share a file, and the last
one for a problem counts. A line that is damaged or in an unknown format is passed over.
"""

import hashlib
import json
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from symcl.configuration import config
from symcl.linker.autotune.descriptions import (
    SPLIT_K_KEY,
    STORED_TILINGS,
    STORED_VALUES,
    ProblemDescription,
    ScheduleDescription,
)
from symcl.linker.opencl.driver import DeviceInfo

FORMAT = 1
_logger = logging.getLogger("symcl.tune")


@dataclass(frozen=True)
class TuningResult:
    """The fastest of the schedules that were `tried` on a problem."""

    problem: ProblemDescription
    schedule: ScheduleDescription
    seconds: float
    default_seconds: float
    tried: list[ScheduleDescription]


def key_of(description: Mapping[str, object]) -> str:
    """Text that is equal for equal descriptions."""
    return json.dumps(description, sort_keys=True)


def problem_text(problem: ProblemDescription) -> str:
    """A problem's size, as MxNxK."""
    batches, m, n, k = map(math.prod, (problem["batch"], problem["rows"], problem["columns"], problem["depth"]))
    return f"{f'{batches} of ' * (batches > 1)}{m}x{n}x{k}"


def schedule_text(schedule: ScheduleDescription) -> str:
    """A schedule in one line, under the code's names where this release knows its kind."""
    kind, names = schedule.get("kind"), {SPLIT_K_KEY: "split_k"}
    for tiling, stored in STORED_TILINGS.items():
        if stored.kind == schedule.get("kind"):
            kind, names = tiling.__name__, names | stored.attributes
    renamed = {stored: name for name, stored in STORED_VALUES.items()}
    values = (
        f"{names.get(key, key)}={renamed.get(str(value), value)}" for key, value in schedule.items() if key != "kind"
    )
    return " ".join([str(kind), *values])


def database_path(info: DeviceInfo) -> Path:
    """The device's file. Its name leaves out the driver's version, so that results outlast an update."""
    digest = hashlib.sha256(f"{info.platform}\0{info.model}".encode()).hexdigest()[:8]
    return Path(config.base_compiledir) / "tuning" / f"{re.sub('[^A-Za-z0-9]+', '-', info.model)[:60]}-{digest}.jsonl"


def _parsed(line: bytes) -> TuningResult | None:
    try:
        item = json.loads(line)
        times = float(item["seconds"]), float(item["default_seconds"])
        result = TuningResult(item["problem"], dict(item["schedule"]), *times, list(map(dict, item["tried"])))
        problem_text(result.problem)  # it must have the sizes
        return result if item["format"] == FORMAT else None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None


def load_results(info: DeviceInfo) -> dict[str, TuningResult]:
    """The device's results, by the key of their problems."""
    try:
        lines = database_path(info).read_bytes().splitlines()
    except OSError:
        return {}
    return {key_of(result.problem): result for result in map(_parsed, lines) if result}


def store_result(info: DeviceInfo, result: TuningResult) -> None:
    """Add a result to the device's file."""
    path = database_path(info)
    try:
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        with path.open("ab", buffering=0) as file:
            # The line break comes first, to end any line that a killed process left half written.
            file.write(f"\n{json.dumps({'format': FORMAT, **asdict(result)})}".encode())
    except OSError as error:
        _logger.warning("symcl cannot store a tuning result in %s (%s). Set the flag base_compiledir.", path, error)
