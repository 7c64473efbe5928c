"""The autotuner, which picks each matmul's schedule from the database, after a search if it has a budget for one."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from symcl.codegen.matmul.kernels import ScheduleChooser
from symcl.codegen.matmul.schedules import LEAST_K_PER_SPLIT, MatmulSchedule, ranked_schedules
from symcl.codegen.matmul.writer import MatmulWriter
from symcl.errors import DeviceError, DeviceMemoryError
from symcl.linker.autotune.benchmark import Benchmark, without_epilogue
from symcl.linker.autotune.database import TuningResult, key_of, problem_text, schedule_text, store_result
from symcl.linker.autotune.descriptions import (
    SPLIT_K_KEY,
    ProblemDescription,
    ScheduleDescription,
    describe_problem,
    describe_schedule,
)
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.reporting import progress
from symcl.opt.ir.matmul import Matmul
from symcl.opt.ir.tensors import Source
from symcl.opt.specialise import Specialisation

_logger = logging.getLogger("symcl.tune")
_TILINGS_TRIED, _TILINGS_WITH_OTHER_SPLITS = 10, 3
_MARGIN = 0.97  # a smaller gain than this is as likely to be noise


def _other_splits(schedule: MatmulSchedule, k: int) -> list[MatmulSchedule]:
    factors = dict.fromkeys((schedule.split_k * 2, schedule.split_k // 2, schedule.split_k * 3 // 2))
    return [schedule._replace(split_k=n) for n in factors if n == 1 or 1 < n <= k // LEAST_K_PER_SPLIT]


def candidates(writer: MatmulWriter, ranked: list[MatmulSchedule]) -> list[MatmulSchedule]:
    """The schedules worth a benchmark, the default first: the best tilings, and a few with other split-K factors."""
    best, rest = ranked[:_TILINGS_WITH_OTHER_SPLITS], ranked[_TILINGS_WITH_OTHER_SPLITS:_TILINGS_TRIED]
    variants = [variant for schedule in best for variant in _other_splits(schedule, writer.estimated_size().k)]
    return list(dict.fromkeys([*best, *rest[:2], *variants, *rest[2:]]))


def _stored_schedule(
    result: TuningResult | None, writer: MatmulWriter, ranked: list[MatmulSchedule]
) -> MatmulSchedule | None:
    """The result's schedule, if its tiling is still on offer."""
    split_k = result.schedule.get(SPLIT_K_KEY) if result else None
    if not result or type(split_k) is not int or not 1 <= split_k <= max(writer.estimated_size().k // 32, 1):
        return None
    offered = (schedule._replace(split_k=split_k) for schedule in ranked)
    return next((schedule for schedule in offered if describe_schedule(schedule) == result.schedule), None)


def _choose(results: dict[str, TuningResult], writer: MatmulWriter, ranked: list[MatmulSchedule]) -> MatmulSchedule:
    problem = describe_problem(writer)
    stored = _stored_schedule(results.get(key_of(problem)), writer, ranked)
    if stored:
        _logger.info("The matmul %s uses its tuned schedule", problem_text(problem))
    return stored or ranked[0]


@dataclass
class _Search:
    """The search for one problem's schedule."""

    writer: MatmulWriter
    problem: ProblemDescription
    baselines: list[MatmulSchedule]  # the default, and then any stored schedule
    untried: list[MatmulSchedule]
    tried: list[ScheduleDescription]  # in earlier runs


def _resume_search(writer: MatmulWriter, problem: ProblemDescription, result: TuningResult | None) -> _Search:
    ranked = ranked_schedules(writer)
    stored = _stored_schedule(result, writer, ranked)
    tried = list(result.tried) if result and stored else []
    baselines = list(dict.fromkeys([ranked[0], stored or ranked[0]]))
    untried = [s for s in candidates(writer, ranked) if s not in baselines and describe_schedule(s) not in tried]
    return _Search(writer, problem, baselines, untried, tried)


class Autotuner:
    """The autotuner of one function, with the seconds that it may still spend."""

    def __init__(self, device: OpenCLDevice, budget: float) -> None:
        self._device, self._budget = device, budget

    @property
    def has_budget(self) -> bool:
        """Whether it may still run benchmarks."""
        return self._budget > 0

    def chooser(self, specialisation: Specialisation, results: dict[str, TuningResult]) -> ScheduleChooser | None:
        """A chooser that follows the results, to which it first adds any searches that the budget allows."""
        groups = [group for group, *_ in specialisation.launches if isinstance(group.anchor, Matmul)]
        if not groups or not specialisation.setting.target.heuristics.tunes_matmuls:
            return None
        if self.has_budget:
            start = perf_counter()
            try:
                writers = [MatmulWriter(without_epilogue(group), specialisation.setting) for group in groups]
                self._tune(writers, specialisation, results, start + self._budget)
            finally:
                self._budget -= perf_counter() - start
        return partial(_choose, results) if results else None

    def _tune(
        self,
        writers: list[MatmulWriter],
        specialisation: Specialisation,
        results: dict[str, TuningResult],
        deadline: float,
    ) -> None:
        searches: dict[str, _Search] = {}
        work: Counter[str] = Counter()
        for writer in writers:
            if not any(isinstance(tensor, Source) and tensor.by_value for tensor in writer.matmul.sources):
                key = key_of(problem := describe_problem(writer))
                searches[key] = searches.get(key) or _resume_search(writer, problem, results.get(key))
                work[key] += math.prod(writer.estimated_size())
        pending = [(searches[key], math.sqrt(amount)) for key, amount in work.most_common() if searches[key].untried]
        if not pending:
            return
        with progress("tuning", sum(len(search.untried) for search, _ in pending)) as bar:
            for number, (search, weight) in enumerate(pending):
                now, first = perf_counter(), bar.n if bar is not None else 0
                if now >= deadline:
                    _logger.info("The tuning budget is spent, with %d matmuls left", len(pending) - number)
                    break
                if bar is not None:
                    bar.set_description_str(f"symcl: tuning the matmul {problem_text(search.problem)}", False)
                share = (deadline - now) * weight / sum(weight for _, weight in pending[number:])
                try:
                    benchmark = Benchmark(search.writer.group, specialisation, self._device)
                    result = _run_search(search, benchmark, now + share, bar.update if bar is not None else None)
                except DeviceMemoryError as error:
                    _logger.warning("symcl cannot tune the matmul %s: %s", problem_text(search.problem), error)
                else:
                    results[key_of(search.problem)] = result
                    store_result(self._device.info, result)
                if bar is not None:
                    bar.update(first + len(search.untried) - bar.n)


def _run_search(
    search: _Search, benchmark: Benchmark, deadline: float, advance: Callable[[], object] | None
) -> TuningResult:
    """Time at least one untried schedule, and more until the deadline. Each must give the default's result."""
    best, name = search.baselines[0], problem_text(search.problem)
    best_plan = benchmark.plan(best)
    reference = benchmark.result(best_plan)
    default_seconds = best_seconds = benchmark.seconds(best_plan)
    tried = {key_of(each): each for each in (*search.tried, describe_schedule(best))}
    for schedule in search.baselines[1:] + search.untried:
        text = schedule_text(description := describe_schedule(schedule))
        tried[key_of(description)] = description
        try:
            plan = benchmark.plan(schedule)
            seconds = benchmark.seconds(plan)
            _logger.info("%s takes %.1f us with %s", name, seconds * 1e6, text)
            if seconds < _MARGIN * best_seconds:  # the device may only have warmed up, so time the best so far again
                best_seconds = min(best_seconds, benchmark.seconds(best_plan))
                default_seconds = best_seconds if best == search.baselines[0] else default_seconds
            if seconds < _MARGIN * best_seconds:
                if benchmark.agrees(benchmark.result(plan), reference):
                    best, best_plan, best_seconds = schedule, plan, seconds
                else:
                    _logger.warning("symcl will not use %s for the matmul %s: its result differs", text, name)
        except DeviceError as error:
            _logger.info("%s cannot run with %s: %s", name, text, str(error).splitlines()[0])
        if schedule in search.untried:
            if advance:
                advance()
            if perf_counter() >= deadline:
                break
    result = TuningResult(search.problem, describe_schedule(best), best_seconds, default_seconds, list(tried.values()))
    times = default_seconds * 1e6, best_seconds * 1e6
    _logger.info("Tuned %s from %.1f to %.1f us with %s", name, *times, schedule_text(result.schedule))
    return result
