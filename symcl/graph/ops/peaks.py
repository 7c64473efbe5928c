"""The maximum that a stable log-sum-exp subtracts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from symcl.graph.core import Apply, Array
from symcl.graph.facts import Facts
from symcl.graph.ops.reductions import Reduce


@dataclass(frozen=True)
class PeakOrNothing(Reduce):
    """A "max" `Reduce` of floats that gives -inf over no elements, because the sum that it shifts allows those."""

    def _refuse_empty(self, node: Apply, facts: Facts, what: str) -> None:
        pass

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Any]:
        return [values[0].max(self.axes, initial=-np.inf)]
