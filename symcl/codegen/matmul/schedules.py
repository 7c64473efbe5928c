"""The schedules of a matmul on a GPU, ranked by a cost model."""

from typing import NamedTuple

from symcl.codegen.matmul.async_copy import AsyncCopyTiling, SwappedAsyncCopyTiling
from symcl.codegen.matmul.portable import PortableTiling
from symcl.codegen.matmul.register_staged import RegisterStagedTiling
from symcl.codegen.matmul.tiling import TileCost, Tiling
from symcl.codegen.matmul.writer import MatmulSize, MatmulWriter
from symcl.graph.shapes.integers import ceiling_divide
from symcl.opt.target import Target

# Of two schedules with equal costs, the earlier kind ranks higher.
TILING_KINDS: tuple[type[Tiling], ...] = (PortableTiling, RegisterStagedTiling, AsyncCopyTiling, SwappedAsyncCopyTiling)

_SPLIT_K_FACTORS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 22, 26, 32, 44, 52, 64, 88, 104, 128, 176, 256)
_LEAST_K_TO_SPLIT = 2048  # below it a second launch rarely pays, and a small layer stays one kernel
LEAST_K_PER_SPLIT = 128
_LAUNCH_CLOCKS = 6000


class MatmulSchedule(NamedTuple):
    """A tiling with a split-K factor."""

    tiling: Tiling
    split_k: int


def _clocks(schedule: MatmulSchedule, cost: TileCost, size: MatmulSize, target: Target) -> float:
    """The estimated time: work-groups run in waves, and split-K adds a kernel that sums the partial results."""
    tiling, split_k = schedule
    tiles = ceiling_divide(size.m, tiling.block_m) * ceiling_divide(size.n, tiling.block_n)
    work_groups = size.batches * tiles * split_k
    steps = ceiling_divide(size.k, tiling.block_k * split_k)
    full_waves, rest = divmod(ceiling_divide(work_groups, target.compute_units), cost.occupancy)

    def wave(resident: int) -> float:
        return steps * max(resident * cost.step, cost.latency) + cost.overhead if resident else 0

    summing = _LAUNCH_CLOCKS + 0.6 * split_k * size.batches * size.m * size.n / target.compute_units
    return cost.startup + full_waves * wave(cost.occupancy) + wave(rest) + (split_k > 1) * summing


def ranked_schedules(writer: MatmulWriter) -> list[MatmulSchedule]:
    """Each tiling that the device can run, with its best split-K factor; the fastest first."""
    target, size = writer.setting.target, writer.estimated_size()
    costs = {tiling: tiling.cost(writer) for kind in TILING_KINDS for tiling in kind.candidates(writer)}
    factors = [n for n in _SPLIT_K_FACTORS if n == 1 or size.k >= max(LEAST_K_PER_SPLIT * n, _LEAST_K_TO_SPLIT)]

    def clocks(schedule: MatmulSchedule) -> float:
        return _clocks(schedule, costs[schedule.tiling], size, target)

    return sorted((min((MatmulSchedule(tiling, n) for n in factors), key=clocks) for tiling in costs), key=clocks)
