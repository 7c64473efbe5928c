"""Reverse-mode differentiation: one walk from the outputs back to the variables of interest.

An operation takes part through the first of these that it has:

- `needed_gradients(node, given, wanted)`, where `given` holds None for outputs without a gradient;
- `gradients(node, *given)`, as every primitive has;
- Theano's `L_op(inputs, outputs, given)` or `grad(inputs, given)`.

Any operation may also have Theano's `connection_pattern(node)`.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from symcl.configuration import config
from symcl.errors import NullTypeGradError
from symcl.graph.autodiff import ifelse, switch
from symcl.graph.autodiff.switch import Term
from symcl.graph.core import Apply, Primitive, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.interpreter.eager import complete_test_values
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.modifiers import DisconnectedType, NullType, is_disconnected, is_null
from symcl.graph.ops.slicing import SumToShape
from symcl.graph.ops.views import Extent, filled_like
from symcl.graph.rewriting.engine import collector_paused, conform
from symcl.graph.rewriting.stabilise import stable_forms
from symcl.graph.source_info import located, made_by
from symcl.graph.traversal import postorder, toposort
from symcl.graph.types import TensorType


def gradient_type(variable: Variable) -> TensorType:
    """The variable's own type, or floatX in place of a dtype that is not floating point."""
    return variable.type if is_float(variable.dtype) else variable.type.clone(dtype=config.floatX)


def zero_gradient(variable: Variable) -> Variable:
    """Zeros in the shape of the variable."""
    return filled_like(variable, 0, gradient_type(variable).dtype)


def _connections(node: Apply) -> list[Sequence[Variable]]:
    """For each leading input, the outputs whose values depend on its values and not merely on its shape."""
    op = node.op
    if hasattr(op, "connection_pattern"):
        pattern = op.connection_pattern(node)
        if [len(row) for row in pattern] != [len(node.outputs)] * len(node.inputs):
            expected = f"{len(node.inputs)} lists (one for each input) of {len(node.outputs)} booleans"
            raise ValueError(located(f"{op}.connection_pattern must return {expected}, not {pattern}.", node.origin))
        return [[output for output, flag in zip(node.outputs, row) if flag] for row in pattern]
    count = len(node.inputs)
    if isinstance(op, Primitive):
        if isinstance(op, Extent | SumToShape):
            count -= 1
        elif op.first_shape_operand is not None:
            count = op.first_shape_operand
    return [node.outputs] * count


def dependents(outputs: Sequence[Variable], wrt: Iterable[Variable]) -> set[Variable]:
    """`wrt`, and those float variables on the way to the outputs that would pass a gradient back to it."""
    found = set(wrt)
    for node in toposort(outputs):
        if not found.isdisjoint(node.inputs):
            for x, affected in zip(node.inputs, _connections(node)):
                if x in found:
                    found.update(output for output in affected if is_float(output.dtype))
    return found


@collector_paused()
def backpropagate(
    seeds: Iterable[tuple[Variable, Variable]],
    wrt: Sequence[Variable],
    constants: Collection[Variable] = (),
    known: Collection[Variable] = (),
) -> list[Variable | None]:
    """The gradient of each of `wrt`, from pairs of an output and its gradient.

    Nothing passes back through `constants`. The seed of a variable in `known` is its whole gradient; the other seeds
    add to what flows in. A result is None if no seed depends on the variable, and has a `NullType` if it is undefined.
    """
    seeds = list(seeds)
    walk = _ReverseWalk([output for output, _ in seeds], wrt, constants, known)
    for output, gradient in seeds:
        walk.seed(output, gradient)
    walk.run()
    results = [walk.result(variable) for variable in wrt]
    complete_test_values(result for result in results if result is not None)
    return results


class _ReverseWalk:
    """The state of one differentiation. Each variable is represented by its stable form, if it has one."""

    def __init__(
        self,
        outputs: list[Variable],
        wrt: Sequence[Variable],
        constants: Collection[Variable],
        known: Collection[Variable],
    ) -> None:
        self._forms = stable_forms(outputs, {*wrt, *constants, *known})
        self._constants, self._known = set(self._stable(constants)), set(self._stable(known))
        self._active = set(self._stable(wrt))  # the variables whose values depend on those of `wrt`
        self._spoilers: set[Variable] = set()  # those behind which a zero gradient could still become NaN
        self._poles: set[Variable] = set()  # those for which finite values are enough to cause that
        self._steps: list[tuple[Apply, list[Variable], list[Sequence[Variable]]]] = []
        self._terms: dict[Variable, list[Term]] = {}  # an empty list means connected, but zero
        self._nulls: dict[Variable, Variable] = {}
        for node in postorder(self._producers(outputs), lambda node: self._producers(node.inputs)):
            self._survey(node)

    def _stable(self, variables: Iterable[Variable]) -> list[Variable]:
        return [self._forms.get(variable, variable) for variable in variables]

    def _producers(self, variables: Iterable[Variable]) -> list[Apply]:
        return [x.owner for x in self._stable(variables) if x.owner is not None and x not in self._constants]

    def _survey(self, node: Apply) -> None:
        """Note what depends on `wrt` through this node."""
        inputs = self._stable(node.inputs)
        if self._active.isdisjoint(inputs):
            return
        connections = [
            [output for output in affected if output not in self._constants] if x in self._active else []
            for x, affected in zip(inputs, _connections(node))
        ]
        if not any(connections):
            return
        self._steps.append((node, inputs, list(connections)))
        self._active.update(*connections)
        if switch.carries_masks(node):
            if switch.may_spoil_zeros(node) or not self._spoilers.isdisjoint(inputs):
                self._spoilers.add(node.outputs[0])
            if switch.has_poles(node) or not self._poles.isdisjoint(inputs):
                self._poles.add(node.outputs[0])

    def seed(self, output: Variable, gradient: Variable) -> None:
        """Start from an output's gradient."""
        with made_by(output.origin):
            self._deposit(self._forms.get(output, output), gradient)

    def _deposit(self, variable: Variable, gradient: Term | Variable | None) -> None:
        if isinstance(gradient, Variable) and is_disconnected(gradient):
            return
        terms = self._terms.setdefault(variable, [])
        if isinstance(gradient, Variable) and is_null(gradient):
            self._nulls.setdefault(variable, gradient)
        elif gradient is not None:
            terms.append(self._fitted(variable, gradient))

    def _fitted(self, variable: Variable, gradient: Term | Variable) -> Term:
        """The gradient in its variable's type, and with a mask only if that could still matter."""
        term = gradient if isinstance(gradient, Term) else Term(gradient)
        if term.mask is not None and variable not in self._spoilers:
            term = Term(term.gradient())
        if term.value.type != variable.type:
            term = term._replace(value=conform(term.value, gradient_type(variable)))
        return term

    def _total(self, variable: Variable) -> Term | None:
        terms = self._terms.get(variable)
        if not terms:
            return None
        terms[:] = [switch.add_terms(terms)]
        return terms[0]

    def result(self, variable: Variable) -> Variable | None:
        """The gradient that has reached a variable."""
        form = self._forms.get(variable, variable)
        if form not in self._terms or form in self._nulls:
            return self._nulls.get(form)
        with made_by(variable.origin):
            total = self._total(form)
            return zero_gradient(variable) if total is None else total.gradient()

    def run(self) -> None:
        """Pass the gradients back through every node between `wrt` and the outputs."""
        for node, inputs, connections in reversed(self._steps):
            with made_by(node.origin):
                self._step(node, inputs, connections)

    def _step(self, node: Apply, inputs: list[Variable], connections: list[Sequence[Variable]]) -> None:
        # A value that is not floating point is a step function of its inputs.
        flowing = {y for y in node.outputs if is_float(y.dtype) and y not in self._constants}
        wanted = [False] * len(inputs)
        for position, (x, affected) in enumerate(zip(inputs, connections)):
            reached = [y for y in affected if y in self._terms]
            if not reached or x in self._known:
                continue
            null = next((self._nulls[y] for y in reached if y in self._nulls and y in flowing), None)
            wanted[position] = null is None and any(self._terms[y] and y in flowing for y in reached)
            if not wanted[position]:
                self._deposit(x, null)
        if not any(wanted):
            return
        totals = [self._total(y) if y in flowing and y not in self._nulls else None for y in node.outputs]
        found: list[Term | Variable | None] = [None] * len(inputs)

        def rule(values: Sequence[Variable | None]) -> list[Variable | None]:
            given = [None if t is None or g is None else t._replace(value=g) for t, g in zip(totals, values)]
            for position, gradient in enumerate(self._input_gradients(node, inputs, given, wanted)):
                if wanted[position] and gradient is not None:
                    is_marker = isinstance(gradient, Variable) and not isinstance(gradient.type, TensorType)
                    found[position] = gradient if is_marker else self._fitted(inputs[position], gradient)
            return [term.value if isinstance(term, Term) else None for term in found]

        # Inside a branch of `ifelse`, the rule must run only if that branch does.
        values = ifelse.through(node, [None if total is None else total.value for total in totals], rule)
        for x, gradient, value, needed in zip(inputs, found, values, wanted):
            if isinstance(gradient, Term) and value is not None:
                self._terms.setdefault(x, []).append(gradient._replace(value=value))
            elif needed:
                self._deposit(x, gradient)

    def _input_gradients(
        self, node: Apply, inputs: list[Variable], totals: list[Term | None], wanted: list[bool]
    ) -> Sequence[Term | Variable | None]:
        op: Any = node.op
        try:
            if isinstance(op, Elemwise):
                assert totals[0] is not None
                return switch.elementwise_terms(node, totals[0], wanted)
            given = [None if total is None else total.gradient() for total in totals]
            if hasattr(op, "needed_gradients"):
                return op.needed_gradients(node, given, wanted)
            if not isinstance(op, Primitive):
                return self._users_gradients(node, given)
            gradients = op.gradients(node, *(zero_gradient(y) if g is None else g for g, y in zip(given, node.outputs)))
        except NullTypeGradError as error:
            return [NullType(str(error))()] * len(inputs)
        if totals[0] is None or not switch.carries_masks(node):
            return gradients
        return self._with_masks(node, inputs, gradients, totals[0].mask)

    def _with_masks(
        self, node: Apply, inputs: list[Variable], gradients: Sequence[Variable | None], mask: switch.Mask | None
    ) -> Sequence[Term | Variable | None]:
        """A mask costs work, so it is made only for an input behind which it could matter."""
        if mask is None:
            matters = [x in self._poles and switch.leaves_elements_out(node, i) for i, x in enumerate(inputs)]
        else:
            matters = [x in self._spoilers for x in inputs]
        if not any(matters):
            return gradients
        triples = zip(gradients, switch.moved_masks(node, mask), matters)
        return [Term(g, moved) if needed and g is not None else g for g, moved, needed in triples]

    def _users_gradients(self, node: Apply, given: list[Variable | None]) -> Sequence[Variable | None]:
        """Call a Theano-style rule and check what it returns."""
        op: Any = node.op
        filled = [
            g if g is not None else zero_gradient(y) if y in self._terms else DisconnectedType()()
            for g, y in zip(given, node.outputs)
        ]
        if hasattr(op, "L_op"):
            results = op.L_op(list(node.inputs), list(node.outputs), filled)
        elif hasattr(op, "grad"):
            results = op.grad(list(node.inputs), filled)
        else:
            complaint = f"{op} has no gradient. Give it a method grad(inputs, output_gradients)."
            raise NullTypeGradError(located(complaint, node.origin))
        if not isinstance(results, list | tuple) or len(results) != len(node.inputs):
            complaint = f"{op}.grad must return a list of {len(node.inputs)} gradients, one for each input"
            raise ValueError(located(f"{complaint}, but returned {results!r:.200}.", node.origin))
        for position, (result, x) in enumerate(zip(results, node.inputs)):
            if not isinstance(result, Variable):
                complaint = f"{op}.grad must return a variable for input {position}, not {result!r:.80}."
                remedy = "If there is no gradient, return DisconnectedType()() or grad_undefined(op, position, x)."
                raise TypeError(located(f"{complaint} {remedy}", node.origin))
            if isinstance(result.type, TensorType) and result.ndim != x.ndim:
                complaint = f"{op}.grad returned {result.ndim} axes for input {position}, which has {x.ndim}."
                raise ValueError(located(complaint, node.origin))
        return results
