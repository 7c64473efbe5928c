"""Whether two graphs have the same structure."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

from symcl.graph.core import Constant, Op, Variable
from symcl.graph.ops.control import Control, Subgraph
from symcl.graph.traversal import ancestors, replace


class _Numbering:
    """Gives equal numbers to variables that are built in the same way from the same leaves."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(self, outputs: Sequence[Variable], inputs: Sequence[Variable] = ()) -> tuple[int, ...]:
        """The outputs' numbers. Each of `inputs` counts only by its position and type."""
        found = {x: self._number(("input", position, x.type)) for position, x in enumerate(inputs)}
        for x in ancestors(outputs, inputs):
            if x in found:
                continue
            key: Hashable = x
            if x.owner:
                key = (self._op_key(x.owner.op), tuple(found[y] for y in x.owner.inputs), x.index, x.type)
            elif isinstance(x, Constant):
                key = (x.type, x.data.shape, x.data.tobytes())
            found[x] = self._number(key)
        return tuple(found[x] for x in outputs)

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _op_key(self, op: Op) -> Hashable:
        if not (isinstance(op, Control) and dataclasses.is_dataclass(op)):
            return op
        values = (getattr(op, field.name) for field in dataclasses.fields(op))
        return type(op), *(self.of(v.outputs, v.inputs) if isinstance(v, Subgraph) else v for v in values)


def equal_computations(
    xs: Sequence[Variable],
    ys: Sequence[Variable],
    in_xs: Sequence[Variable] | None = None,
    in_ys: Sequence[Variable] | None = None,
) -> bool:
    """Whether each of `xs` applies the same operations to the same inputs as its partner in `ys`.

    Each of `in_xs` counts as the same input as its partner in `in_ys`. No algebra is applied: `a + b` is not `b + a`.
    """
    in_xs, in_ys = list(in_xs or ()), list(in_ys or ())
    if len(xs) != len(ys) or len(in_xs) != len(in_ys):
        lengths = f"{len(xs)} and {len(ys)} outputs, with {len(in_xs)} and {len(in_ys)} inputs"
        raise ValueError(f"equal_computations compares lists of equal length, but got {lengths}.")
    for x in (*xs, *ys, *in_xs, *in_ys):
        if not isinstance(x, Variable):
            raise TypeError(f"equal_computations compares symbolic variables, but got {x!r:.80}.")
    numbering = _Numbering()
    return numbering.of(xs, in_xs) == numbering.of(ys, in_ys)


def is_same_graph(
    var1: Variable, var2: Variable, givens: Mapping[Variable, Variable] | None = None, debug: bool = False
) -> bool:
    """Whether two variables are computed in the same way, once `givens` has been applied to both."""
    first, second = replace([var1, var2], dict(givens)) if givens else (var1, var2)
    return equal_computations([first], [second])
