"""Chooses each product's schedule by measuring: from stored winners always, and from new trials if asked to."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from time import perf_counter

from symcl.codegen.matmul.kernels import Chooser
from symcl.codegen.matmul.schedules import Schedule, ranked_schedules
from symcl.codegen.matmul.writer import MatmulWriter
from symcl.errors import DeviceError, DeviceMemoryError
from symcl.graph.shapes.integers import Integer
from symcl.linker.autotune.benchmark import Benchmark, without_epilogue
from symcl.linker.autotune.database import Description, TuningResult, key_of, problem_text, schedule_text, store_result
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.reporting import progress
from symcl.opt.ir.matmul import Matmul
from symcl.opt.ir.strides import stride_estimate
from symcl.opt.ir.tensors import Source, address_of, reduction_axes
from symcl.opt.ir.values import Value, reads
from symcl.opt.specialise import Specialisation

_logger = logging.getLogger("symcl.tune")
_TILINGS_TRIED, _TILINGS_CUT_AGAIN = 10, 3
_LEAST_DEPTH_OF_PART = 128
_MARGIN = 0.97  # a smaller gain than this is as likely to be noise


def describe_problem(hooks: MatmulWriter) -> Description:
    """All that a product's speed depends on, apart from its epilogue. This is stored, so its keys must stay."""
    anchor, setting = hooks.product, hooks.setting
    roles = {"batch": anchor.batch_axes, "rows": anchor.m_axes, "columns": anchor.n_axes}
    extents = {name: anchor.extents(axes) for name, axes in roles.items()} | {"depth": anchor.reduction_shape}
    indices = [
        *(anchor.axes[axis] for axes in roles.values() for axis in axes),
        *reduction_axes(anchor.reduction_shape),
    ]

    def strides(address: Integer) -> list[int]:
        return [stride_estimate(address, index, setting) for index in indices if index != 0]

    def operand(value: Value) -> list[Description]:
        return [{"dtype": r.dtype, "strides": strides(address_of(r)), "padded": bool(r.mask)} for r in reads([value])]

    return {
        **{name: [setting.estimate(n) for n in shape if n != 1] for name, shape in extents.items()},
        "fixed": all(isinstance(n, int) for shape in extents.values() for n in shape),
        "left": operand(anchor.left),
        "right": operand(anchor.right),
        "result": {"dtype": anchor.dtype, "strides": strides(anchor.address(anchor.axes))},
        "precision": setting.target.matmul_precision,
        "atom": setting.target.matrix_atom,
    }


def describe_schedule(schedule: Schedule) -> Description:
    """A schedule's kind and sizes. Float fields are left out: they tune the cost model, and change no kernel."""
    values = {field.name: getattr(schedule.tiling, field.name) for field in fields(schedule.tiling)}
    sizes = {name: getattr(value, "name", value) for name, value in values.items() if not isinstance(value, float)}
    return {"kind": type(schedule.tiling).__name__, **sizes, "parts": schedule.parts}


def _other_cuts(schedule: Schedule, depth: int) -> list[Schedule]:
    numbers = dict.fromkeys((schedule.parts * 2, schedule.parts // 2, schedule.parts * 3 // 2))
    return [schedule._replace(parts=n) for n in numbers if n == 1 or 1 < n <= depth // _LEAST_DEPTH_OF_PART]


def candidates(hooks: MatmulWriter, ranked: list[Schedule]) -> list[Schedule]:
    """The schedules that are worth a trial, the default first: the best tilings, and a few with the depth cut anew."""
    best, rest = ranked[:_TILINGS_CUT_AGAIN], ranked[_TILINGS_CUT_AGAIN:_TILINGS_TRIED]
    cuts = [cut for schedule in best for cut in _other_cuts(schedule, hooks.estimates()[3])]
    return list(dict.fromkeys([*best, *rest[:2], *cuts, *rest[2:]]))


def _matching(winner: TuningResult | None, hooks: MatmulWriter, ranked: list[Schedule]) -> Schedule | None:
    """The stored schedule, if its tiling is still on offer."""
    parts = winner and winner.schedule.get("parts")
    if not winner or type(parts) is not int or not 1 <= parts <= max(hooks.estimates()[3] // 32, 1):
        return None
    offered = (schedule._replace(parts=parts) for schedule in ranked)
    return next((schedule for schedule in offered if describe_schedule(schedule) == winner.schedule), None)


def _choose(winners: dict[str, TuningResult], hooks: MatmulWriter, ranked: list[Schedule]) -> Schedule:
    problem = describe_problem(hooks)
    stored = _matching(winners.get(key_of(problem)), hooks, ranked)
    if stored:
        _logger.info("The product %s uses its tuned schedule", problem_text(problem))
    return stored or ranked[0]


@dataclass
class _Contest:
    """A problem with schedules still to try. The default comes first, and then any earlier winner."""

    hooks: MatmulWriter
    problem: Description
    holders: list[Schedule]
    challengers: list[Schedule]
    tried: list[Description]


def _contest(hooks: MatmulWriter, problem: Description, winner: TuningResult | None) -> _Contest:
    ranked = ranked_schedules(hooks)
    stored = _matching(winner, hooks, ranked)
    tried = list(winner.tried) if winner and stored else []
    holders = list(dict.fromkeys([ranked[0], stored or ranked[0]]))
    fresh = [s for s in candidates(hooks, ranked) if s not in holders and describe_schedule(s) not in tried]
    return _Contest(hooks, problem, holders, fresh, tried)


class Tuner:
    """The tuner of one function, with the seconds that it may still spend."""

    def __init__(self, device: OpenCLDevice, budget: float) -> None:
        self._device, self._budget = device, budget

    @property
    def has_budget(self) -> bool:
        """Whether it may still run trials."""
        return self._budget > 0

    def chooser(self, specialisation: Specialisation, winners: dict[str, TuningResult]) -> Chooser | None:
        """What picks the schedules of a plan's products from the winners, after any trials that the budget allows."""
        groups = [group for group, *_ in specialisation.launches if isinstance(group.anchor, Matmul)]
        if not groups or specialisation.setting.target.heuristics.packs_matmuls:
            return None
        if self.has_budget:
            start = perf_counter()
            try:
                products = [MatmulWriter(without_epilogue(group), specialisation.setting) for group in groups]
                self._tune(products, specialisation, winners, start + self._budget)
            finally:
                self._budget -= perf_counter() - start
        return partial(_choose, winners) if winners else None

    def _tune(
        self,
        products: list[MatmulWriter],
        specialisation: Specialisation,
        winners: dict[str, TuningResult],
        deadline: float,
    ) -> None:
        contests: dict[str, _Contest] = {}
        work: Counter[str] = Counter()
        for hooks in products:
            if not any(isinstance(tensor, Source) and tensor.by_value for tensor in hooks.product.sources):
                key = key_of(problem := describe_problem(hooks))
                contests[key] = contests.get(key) or _contest(hooks, problem, winners.get(key))
                work[key] += math.prod(hooks.estimates())
        pending = [
            (contests[key], math.sqrt(amount)) for key, amount in work.most_common() if contests[key].challengers
        ]
        if not pending:
            return
        with progress("tuning", sum(len(contest.challengers) for contest, _ in pending)) as bar:
            for number, (contest, weight) in enumerate(pending):
                now, first = perf_counter(), bar.n if bar is not None else 0
                if now >= deadline:
                    _logger.info("The tuning budget is spent, with %d products left", len(pending) - number)
                    break
                if bar is not None:
                    bar.set_description_str(f"symcl: tuning the product {problem_text(contest.problem)}", False)
                share = (deadline - now) * weight / sum(weight for _, weight in pending[number:])
                try:
                    trial = Benchmark(contest.hooks.group, specialisation, self._device)
                    winner = _compete(contest, trial, now + share, bar.update if bar is not None else None)
                except DeviceMemoryError as error:
                    _logger.warning("symcl cannot tune the product %s: %s", problem_text(contest.problem), error)
                else:
                    winners[key_of(contest.problem)] = winner
                    store_result(self._device.info, winner)
                if bar is not None:
                    bar.update(first + len(contest.challengers) - bar.n)


def _compete(
    contest: _Contest, trial: Benchmark, deadline: float, advance: Callable[[], object] | None
) -> TuningResult:
    """Try at least one challenger, and more until the deadline. The default's result is what the others must give."""
    best, name = contest.holders[0], problem_text(contest.problem)
    best_plan = trial.plan(best)
    reference = trial.result(best_plan)
    default_seconds = best_seconds = trial.seconds(best_plan)
    tried = {key_of(each): each for each in (*contest.tried, describe_schedule(best))}
    for schedule in contest.holders[1:] + contest.challengers:
        text = schedule_text(description := describe_schedule(schedule))
        tried[key_of(description)] = description
        try:
            plan = trial.plan(schedule)
            seconds = trial.seconds(plan)
            _logger.info("%s takes %.1f us with %s", name, seconds * 1e6, text)
            if seconds < _MARGIN * best_seconds:  # the device may only have warmed up, so measure the holder again
                best_seconds = min(best_seconds, trial.seconds(best_plan))
                default_seconds = best_seconds if best == contest.holders[0] else default_seconds
            if seconds < _MARGIN * best_seconds:
                if trial.agrees(trial.result(plan), reference):
                    best, best_plan, best_seconds = schedule, plan, seconds
                else:
                    _logger.warning("symcl will not use %s for the product %s: its result differs", text, name)
        except DeviceError as error:
            _logger.info("%s cannot run with %s: %s", name, text, str(error).splitlines()[0])
        if schedule in contest.challengers:
            if advance:
                advance()
            if perf_counter() >= deadline:
                break
    winner = TuningResult(contest.problem, describe_schedule(best), best_seconds, default_seconds, list(tried.values()))
    times = default_seconds * 1e6, best_seconds * 1e6
    _logger.info("Tuned %s from %.1f to %.1f us with %s", name, *times, schedule_text(winner.schedule))
    return winner
