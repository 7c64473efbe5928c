"""Substitution in graphs: `clone`, and what `givens` and `updates` share with it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, TypeAlias, overload

import numpy as np

from symcl.compile.aliases import SharedAlias
from symcl.graph.core import SharedVariable, Variable
from symcl.graph.interpreter.test_values import complete_test_values
from symcl.graph.ops.elementwise import Elemwise, elementwise
from symcl.graph.ops.views import rebroadcast
from symcl.graph.source_info import made_by
from symcl.graph.traversal import leaves, postorder, replace, toposort
from symcl.graph.types import TensorType
from symcl.graph.typing import TensorLike
from symcl.tensor.values import filter_value


class _VariableMapping(Protocol):
    """A dict keyed by variables. `Mapping[Variable, ...]` would refuse one whose keys are of a subclass."""

    def items(self) -> Iterable[tuple[Variable, TensorLike]]: ...


Pairs: TypeAlias = _VariableMapping | Iterable[tuple[Variable, TensorLike]]


def as_pairs(items: Pairs | None, what: str) -> list[tuple[Variable, TensorLike]]:
    """The (variable, value) pairs in a dict or a list, which may name each variable only once."""
    if items is None:
        return []
    if not isinstance(items, Iterable) or isinstance(items, Variable | str):
        raise TypeError(f"{what} must be a dict or a list of pairs, but got {items!r:.80}.")
    pairs: dict[Variable, TensorLike] = {}
    for item in items.items() if isinstance(items, Mapping) else items:
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise ValueError(f"{what} must be a dict or a list of (variable, value) pairs, but holds {item!r:.80}.")
        if not isinstance(item[0], Variable):
            raise TypeError(f"The keys of {what} must be symbolic variables, but got {item[0]!r:.80}.")
        if item[0] in pairs:
            raise ValueError(f"{what} names {item[0]} twice, with {pairs[item[0]]} and {item[1]}. Keep one of them.")
        pairs[item[0]] = item[1]
    return list(pairs.items())


def with_type_of(target: Variable, value: TensorLike, role: str) -> Variable:
    """`value` as a variable with the type of `target`. Only its broadcast pattern may differ."""
    if not isinstance(value, Variable):
        array = filter_value(target.type, value, what=f"The {role} for {target}")
        return TensorType.constant_class(target.type, np.asarray(array))
    if value.dtype != target.dtype or value.ndim != target.ndim:
        if value.ndim != target.ndim:
            remedy = "The numbers of axes must be equal."
        elif (value.dtype, target.dtype) == ("float64", "float32"):
            remedy = "Cast it with .astype('float32'), or set warn_float64=raise to find where float64 comes in."
        else:
            remedy = f"Cast it with .astype({target.dtype!r})."
        raise TypeError(f"The {role} for {target} must be a {target.type}, but is a {value.type}. {remedy}")
    return rebroadcast(value, target.broadcastable)


def checked_replacements(items: Pairs | None, what: str, strict: bool) -> dict[Variable, Variable]:
    """The user's replacements as variables, which have their keys' types if `strict`."""
    return {
        old: new if isinstance(new, Variable) and not strict else with_type_of(old, new, "replacement")
        for old, new in as_pairs(items, what)
    }


def substitute(outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]) -> list[Variable]:
    """The outputs with all replacements made at once. Where a type changes, the nodes after it are typed anew."""
    if not replacements:
        return list(outputs)
    if all(old.type == new.type for old, new in replacements.items()):
        return replace(outputs, replacements)
    current = dict(replacements)
    for node in toposort(outputs, replacements):
        if not any(variable in current for variable in node.inputs):
            continue
        inputs = [current.get(variable, variable) for variable in node.inputs]
        with made_by(node.origin):
            if all(old.type == new.type for old, new in zip(node.inputs, inputs, strict=True)):
                results = node.with_inputs(inputs).outputs
            elif isinstance(node.op, Elemwise):
                results = [elementwise(node.op.scalar_op, *inputs)]
            else:
                results = node.op.make_node(*inputs).outputs
        for old, new in zip(node.outputs, results, strict=True):
            current.setdefault(old, new)
    return [current.get(variable, variable) for variable in outputs]


def resolve_givens(
    givens: Mapping[Variable, Variable], settled: Mapping[Variable, Variable]
) -> dict[Variable, Variable]:
    """`settled`, and `givens` with each one substituted into the others. A key within its own replacement stays."""
    keys = givens.keys() | settled.keys()
    reads = {key: [x for x in leaves([new], keys - {key}) if x in keys and x is not key] for key, new in givens.items()}
    resolved = dict(settled)
    for key in postorder(givens, lambda key: [x for x in reads[key] if x in givens]):
        if waiting := [x for x in reads[key] if x not in resolved]:
            raise ValueError(f"The givens for {key} and {waiting[0]} depend on each other. To swap them, use clone.")
        (resolved[key],) = substitute([givens[key]], {x: resolved[x] for x in reads[key]})
    return resolved


@overload
def clone(
    output: Variable,
    replace: Pairs | None = ...,
    strict: bool = ...,
    share_inputs: bool = ...,
    copy_inputs: bool | None = ...,
) -> Variable: ...
@overload
def clone(
    output: Sequence[Variable],
    replace: Pairs | None = ...,
    strict: bool = ...,
    share_inputs: bool = ...,
    copy_inputs: bool | None = ...,
) -> list[Variable]: ...
def clone(
    output: Variable | Sequence[Variable],
    replace: Pairs | None = None,
    strict: bool = True,
    share_inputs: bool = True,
    copy_inputs: bool | None = None,
) -> Variable | list[Variable]:
    """A copy of a variable's graph, or of those of a list, in which all the replacements are made at once.

    With `strict=False` a replacement may have another type. With `share_inputs=False` the copy has inputs of its own;
    each of its shared variables still shares one value with the original, but has its own `default_update`.
    `copy_inputs` is Theano's older name of `share_inputs`.
    """
    share_inputs = share_inputs if copy_inputs is None else copy_inputs
    outputs = []
    for item in output if isinstance(output, list | tuple) else [output]:
        if not isinstance(item, Variable):
            raise TypeError(f"clone takes a symbolic variable or a list of them, but got {item!r:.80}.")
        outputs.append(item)
    replacements = checked_replacements(replace, "replace", strict)
    # A variable that stands for itself has all that follows it copied.
    kept = {x: x for x in leaves(outputs, replacements) if x not in replacements}
    if not share_inputs:
        kept = {x: SharedAlias(x, x.name) if isinstance(x, SharedVariable) else x.clone() for x in kept}
    results = substitute(outputs, kept | replacements)
    complete_test_values(results)
    return results[0] if isinstance(output, Variable) else results
