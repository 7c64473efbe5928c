"""The state that the passes over the loop IR work on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from symcl.opt.ir.tensors import Setting, Source, Tensor, tensor_order
from symcl.opt.scheduling.group_graph import GroupGraph
from symcl.opt.scheduling.groups import Group


@dataclass
class StageIR:
    """A lowered stage on its way to a list of launches. Each field is filled in by the pass that it names."""

    setting: Setting
    results: list[Tensor]  # row-major copies of the outputs, until layout puts whatever holds each in its place
    checks: Sequence[Tensor]  # computed in full for their index checks, whether or not anything reads them
    changing: Collection[Tensor] | None = None  # in a loop's body, the inputs that differ from step to step
    donated: Mapping[int, Source] = field(default_factory=dict)  # by the position in `results` of what may overwrite it

    tensors: list[Tensor] = field(default_factory=list)  # `choose_layouts`: each after its sources
    groups: dict[Tensor, Group] = field(default_factory=dict)  # `inline`: one for each materialised tensor
    reasons: dict[Tensor, str] = field(default_factory=dict)  # `inline`: why a pointwise tensor is materialised
    graph: GroupGraph = field(default_factory=GroupGraph)  # `fuse`
    launches: list[list[Group]] = field(default_factory=list)  # `order_launches`: each is independent groups

    @property
    def wanted(self) -> set[Tensor]:
        """The tensors that must be stored even if no kernel reads them."""
        return {*self.results, *self.checks}

    @property
    def heirs(self) -> dict[Source, Tensor]:
        """The result that may end in each donated input's memory: it fits, and no other output needs either of them."""
        uses = Counter(self.results)
        pairs = ((source, self.results[position]) for position, source in self.donated.items())
        return {
            source: result
            for source, result in pairs
            if uses[result] == 1 and not (uses[source] or source.by_value or isinstance(result, Source))
            if (source.size, source.dtype) == (result.size, result.dtype)
        }

    def sort_tensors(self) -> None:
        """Set `tensors` to those that are needed now."""
        self.tensors = tensor_order(x for x in (*self.checks, *self.results) if 0 not in x.shape)
