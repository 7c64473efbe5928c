"""A function's definition: the closed graph that the arguments of `function` describe, and the checks on them."""

import copy
import warnings
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

from symcl.compile.aliases import without_aliases
from symcl.compile.io import In, Out, as_declaration
from symcl.compile.substitution import Pairs, as_pairs, checked_replacements, resolve_givens, substitute, with_type_of
from symcl.configuration import config
from symcl.errors import MissingInputError, SymclWarning, UnusedInputError
from symcl.graph.analysis.provenance import referenced_variables
from symcl.graph.core import Constant, SharedVariable, Variable
from symcl.graph.shapes.dims import UNNAMED, declaration_of
from symcl.graph.shapes.integers import Symbol
from symcl.graph.source_info import located
from symcl.graph.traversal import ancestors, leaves
from symcl.tensor.sharedvar import shared
from symcl.tensor.values import filter_value

Outputs: TypeAlias = Variable | Out | Sequence[Variable | Out] | Mapping[Any, Variable | Out] | None
OutputStructure: TypeAlias = Literal["single", "list"] | tuple[Hashable, ...]  # the last holds the keys of a dict


@dataclass(frozen=True)
class FunctionDefinition:
    """The closed graph of a function, with its givens and default updates applied."""

    inputs: list[In]  # each one's variable has no owner, and its default value is a shared variable
    outputs: list[Out]
    updates: dict[SharedVariable, Variable]
    structure: OutputStructure

    @cached_property
    def graph_outputs(self) -> list[Variable]:
        """The results, then the new values of the updated variables."""
        return [output.variable for output in self.outputs] + list(self.updates.values())

    @cached_property
    def shared(self) -> list[SharedVariable]:
        """The shared variables that are read."""
        return [x for x in leaves(self.graph_outputs) if isinstance(x, SharedVariable)]

    @cached_property
    def graph_inputs(self) -> list[Variable]:
        """The explicit inputs, then the shared variables that are read."""
        return [*(spec.variable for spec in self.inputs), *self.shared]

    @cached_property
    def state(self) -> list[SharedVariable]:
        """Every shared variable that is read or written, with those that hold default values."""
        defaults = [spec.value for spec in self.inputs if spec.value is not None]
        return list(dict.fromkeys([*self.shared, *self.updates, *defaults]))


def define(
    inputs: Sequence[Variable | In],
    outputs: Outputs,
    updates: Pairs | None,
    givens: Pairs | None,
    no_default_updates: bool | Collection[Variable],
    rebuild_strict: bool,
    allow_input_downcast: bool | None,
    on_unused_input: str | None,
) -> FunctionDefinition:
    """Check the arguments of `function`, and close their graph."""
    specs = _input_specs(inputs, allow_input_downcast)
    results, structure = _output_specs(outputs)
    new_values = _explicit_updates(updates, specs)
    replacements = checked_replacements(givens, "givens", rebuild_strict)
    for spec in specs:
        if spec.variable in replacements:
            raise RuntimeError(
                f"{spec.variable} is both an input and a key of givens. Make a new variable for the input, and "
                "write the replacement in terms of that."
            )
    cut = {spec.variable: _own_input(spec) for spec in specs if spec.variable.owner or spec.dynamic is not None}
    replacements = resolve_givens(replacements, cut)
    if not isinstance(no_default_updates, bool | list | tuple | set):
        raise TypeError(f"no_default_updates must be a bool or a list of variables, not {no_default_updates!r}.")
    frozen = set() if isinstance(no_default_updates, bool) else set(no_default_updates)

    while True:  # a default update may read further variables that have one
        written = [*(result.variable for result in results), *new_values.values()]
        closed = substitute(written, replacements)
        roots = leaves(closed)
        defaults = {
            x: with_type_of(x, default, "default update")
            for x in roots
            if isinstance(x, SharedVariable) and (default := getattr(x, "default_update", None)) is not None
            if no_default_updates is not True and x not in new_values and x not in frozen
        }
        if not defaults:
            break
        new_values |= defaults

    for spec in specs:
        spec.variable = cut.get(spec.variable, spec.variable)
    used = set(roots)
    if any(spec.variable not in used for spec in specs):
        used |= referenced_variables(written, replacements)
    _check_inputs(specs, roots, used, config.on_unused_input if on_unused_input is None else on_unused_input)
    _check_float64(closed)
    _check_dims(roots)
    pairs = zip(new_values, closed[len(results) :], strict=True)
    new_values = {x: with_type_of(x, new, "update") for x, new in pairs}
    closed, new_values = without_aliases(closed[: len(results)], new_values, roots)
    results = [Out(x, on_device=result.on_device) for x, result in zip(closed, results, strict=True)]
    return FunctionDefinition(specs, results, new_values, structure)


def _input_specs(inputs: Sequence[Variable | In], allow_input_downcast: bool | None) -> list[In]:
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"The inputs must be a list, even if there is only one, but got {inputs!r:.80}.")
    specs: dict[Variable, In] = {}
    for item in inputs:
        spec = copy.copy(item) if isinstance(item, In) else In(item)
        x = spec.variable
        if isinstance(x, SharedVariable):
            raise TypeError(f"The shared variable {x} cannot be an input. Leave it out, or replace it with givens.")
        if isinstance(x, Constant):
            raise TypeError(f"The constant {x} cannot be an input. Leave it out, or replace it with givens.")
        if x in specs:
            raise UnusedInputError(f"{x} is listed twice among the inputs. Keep one of them.")
        if spec.allow_downcast is None:
            spec.allow_downcast = allow_input_downcast
        if spec.value is None:
            if spec.update is not None or spec.implicit:
                raise ValueError(f"The input {x} has an update or is implicit, so it needs a value to start from.")
        elif isinstance(spec.value, SharedVariable):
            if spec.value.type != x.type:
                raise TypeError(f"The default for {x} must be a {x.type}, but is a {spec.value.type}.")
        else:
            value = filter_value(x.type, spec.value, spec.strict, spec.allow_downcast, f"The default for {x}")
            spec.value = shared(
                value, spec.name, spec.strict, spec.allow_downcast, broadcastable=spec.variable.broadcastable
            )
        specs[x] = spec
    return list(specs.values())


def _own_input(spec: In) -> Variable:
    """A variable of this function alone, in place of an intermediate result or of one with sizes to declare."""
    variable = spec.variable.type(spec.variable.name)
    if spec.dynamic is not None:
        variable.tag.dynamic = as_declaration(spec.variable, spec.dynamic)
    return variable


def _output_specs(outputs: Outputs) -> tuple[list[Out], OutputStructure]:
    structure: OutputStructure
    items: list[Any]  # not checked yet
    if isinstance(outputs, Mapping):
        items, structure = list(outputs.values()), tuple(outputs)
    elif outputs is None or isinstance(outputs, list | tuple):
        items, structure = list(outputs or ()), "list"
    else:
        items, structure = [outputs], "single"
    specs = [item if isinstance(item, Out) else Out(item) for item in items]
    for spec in specs:
        if not isinstance(spec.variable, Variable):
            raise TypeError(f"Each output must be a symbolic variable or an Out, but got {spec.variable!r:.80}.")
    return specs, structure


def _explicit_updates(updates: Pairs | None, specs: Sequence[In]) -> dict[SharedVariable, Variable]:
    pairs = as_pairs(updates, "updates") + [(spec.value, spec.update) for spec in specs if spec.update is not None]
    new_values = {}
    for target, value in as_pairs(pairs, "updates"):
        if not isinstance(target, SharedVariable):
            raise TypeError(f"Only a shared variable can be updated, but {target} is not one.")
        new_values[target] = with_type_of(target, value, "update")
    return new_values


def _check_inputs(specs: Sequence[In], roots: Collection[Variable], used: set[Variable], on_unused_input: str) -> None:
    if on_unused_input not in ("raise", "warn", "ignore"):
        raise ValueError(f"on_unused_input must be 'raise', 'warn' or 'ignore', but got {on_unused_input!r}.")
    for position, spec in enumerate(specs):
        if spec.variable not in used and spec.update is None and on_unused_input != "ignore":
            message = (
                f"Input {position} ({spec.variable}) is not used by any output or update. Remove it, or pass "
                "on_unused_input='ignore'."
            )
            if on_unused_input == "raise":
                raise UnusedInputError(message)
            warnings.warn(message, SymclWarning, stacklevel=4)
    given = {spec.variable for spec in specs}
    for x in roots:
        if x not in given and not isinstance(x, Constant | SharedVariable):
            message = f"The function needs a value for {x}. Add it to the inputs, or replace it with givens."
            raise MissingInputError(located(message, x.origin))


def _check_dims(roots: Collection[Variable]) -> None:
    named: dict[str, tuple[Symbol, Variable]] = {}
    for x in roots:
        for symbol in (symbol for dim in declaration_of(x).values() for symbol in dim._size.symbols):
            first, owner = named.setdefault(symbol.name, (symbol, x))
            if first != symbol and symbol.name != UNNAMED:
                raise ValueError(
                    f"The dynamic size {symbol.name!r} of {owner} and that of {x} differ in their min, max or "
                    "typical values. Make one Dim and use it for both."
                )


def _check_float64(outputs: Sequence[Variable]) -> None:
    """Report each line at which float64 starts: where no operand had it already."""
    if config.warn_float64 == "ignore":
        return
    reported = set()
    for x in ancestors(outputs):
        if x.dtype != "float64" or x.origin in reported:
            continue
        operands = x.owner.inputs if x.owner else []
        if all(operand.dtype != "float64" for operand in operands):
            reported.add(x.origin)
            source = f"{x.owner.op} of {', '.join(y.dtype for y in operands)}" if x.owner else str(x)
            message = located(f"{source} is float64, and warn_float64={config.warn_float64}.", x.origin)
            if config.warn_float64 == "raise":
                raise TypeError(message)
            warnings.warn(message, SymclWarning, stacklevel=4)
