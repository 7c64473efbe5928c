"""Reverse-mode differentiation: one backward pass from the outputs to the variables of interest.

Elementwise operations are differentiated by `switch.py`, and loops by `scan.py`. Any other operation gives its
vector-Jacobian product through the first of these that it has:

- `needed_gradients(node, grad_outputs, needs_input_grad)`, with None for an output that has no gradient;
- `gradients(node, *grad_outputs)`, as every primitive has;
- Theano's `L_op(inputs, outputs, grad_outputs)` or `grad(inputs, grad_outputs)`.

Any operation may also have Theano's `connection_pattern(node)`.
"""

from collections.abc import Collection, Iterable, Sequence

from symcl.errors import NullTypeGradError
from symcl.graph.analysis.connectivity import connected_outputs
from symcl.graph.autodiff import ifelse, switch
from symcl.graph.autodiff.scan import loop_gradients
from symcl.graph.autodiff.switch import MaskedGradient
from symcl.graph.autodiff.zeros import gradient_type, zero_gradient
from symcl.graph.core import Apply, Primitive, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.garbage_collection import deferred_gc
from symcl.graph.interpreter.test_values import complete_test_values
from symcl.graph.ops.control import Loop
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.modifiers import DisconnectedType, NullType, is_disconnected, is_null
from symcl.graph.rewriting.engine import conform
from symcl.graph.rewriting.stabilise import stable_forms
from symcl.graph.source_info import located, made_by
from symcl.graph.traversal import postorder
from symcl.graph.types import TensorType


@deferred_gc()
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
    backward = _BackwardPass([output for output, _ in seeds], wrt, constants, known)
    for output, gradient in seeds:
        backward.seed(output, gradient)
    backward.run()
    results = [backward.result(variable) for variable in wrt]
    complete_test_values(result for result in results if result is not None)
    return results


class _BackwardPass:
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
        self._nan_sources: set[Variable] = set()  # those behind which a zero gradient could become NaN
        self._pole_sources: set[Variable] = set()  # those where finite values are enough to cause that
        self._tape: list[tuple[Apply, list[Variable], list[Sequence[Variable]]]] = []
        self._terms: dict[Variable, list[MaskedGradient]] = {}  # an empty list means connected, but zero
        self._nulls: dict[Variable, Variable] = {}
        for node in postorder(self._producers(outputs), lambda node: self._producers(node.inputs)):
            self._record(node)

    def _stable(self, variables: Iterable[Variable]) -> list[Variable]:
        return [self._forms.get(variable, variable) for variable in variables]

    def _producers(self, variables: Iterable[Variable]) -> list[Apply]:
        return [x.owner for x in self._stable(variables) if x.owner is not None and x not in self._constants]

    def _record(self, node: Apply) -> None:
        """Put the node on the tape if it depends on `wrt`."""
        inputs = self._stable(node.inputs)
        if self._active.isdisjoint(inputs):
            return
        connections = [
            [output for output in connected if output not in self._constants] if x in self._active else []
            for x, connected in zip(inputs, connected_outputs(node))
        ]
        if not any(connections):
            return
        self._tape.append((node, inputs, list(connections)))
        self._active.update(*connections)
        if switch.propagates_masks(node):
            if switch.may_make_zero_nan(node) or not self._nan_sources.isdisjoint(inputs):
                self._nan_sources.add(node.outputs[0])
            if switch.has_poles(node) or not self._pole_sources.isdisjoint(inputs):
                self._pole_sources.add(node.outputs[0])

    def seed(self, output: Variable, gradient: Variable) -> None:
        """Start from an output's gradient."""
        with made_by(output.origin):
            self._accumulate(self._forms.get(output, output), gradient)

    def _accumulate(self, variable: Variable, gradient: MaskedGradient | Variable | None) -> None:
        if isinstance(gradient, Variable) and is_disconnected(gradient):
            return
        terms = self._terms.setdefault(variable, [])
        if isinstance(gradient, Variable) and is_null(gradient):
            self._nulls.setdefault(variable, gradient)
        elif gradient is not None:
            terms.append(self._conformed(variable, gradient))

    def _conformed(self, variable: Variable, gradient: MaskedGradient | Variable) -> MaskedGradient:
        """The gradient in its variable's type, and with a mask only if that could still matter."""
        term = gradient if isinstance(gradient, MaskedGradient) else MaskedGradient(gradient)
        if term.mask is not None and variable not in self._nan_sources:
            term = MaskedGradient(term.gradient())
        if term.value.type != variable.type:
            term = term._replace(value=conform(term.value, gradient_type(variable)))
        return term

    def _total(self, variable: Variable) -> MaskedGradient | None:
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
        for node, inputs, connections in reversed(self._tape):
            with made_by(node.origin):
                self._differentiate(node, inputs, connections)

    def _differentiate(self, node: Apply, inputs: list[Variable], connections: list[Sequence[Variable]]) -> None:
        # A value that is not floating point is a step function of its inputs.
        differentiable = {y for y in node.outputs if is_float(y.dtype) and y not in self._constants}
        needs_input_grad = [False] * len(inputs)
        for position, (x, connected) in enumerate(zip(inputs, connections)):
            reached = [y for y in connected if y in self._terms]
            if not reached or x in self._known:
                continue
            null = next((self._nulls[y] for y in reached if y in self._nulls and y in differentiable), None)
            needs_input_grad[position] = null is None and any(self._terms[y] and y in differentiable for y in reached)
            if not needs_input_grad[position]:
                self._accumulate(x, null)
        if not any(needs_input_grad):
            return
        totals = [self._total(y) if y in differentiable and y not in self._nulls else None for y in node.outputs]
        grad_inputs: list[MaskedGradient | Variable | None] = [None] * len(inputs)

        def rule(values: Sequence[Variable | None]) -> list[Variable | None]:
            grad_outputs = [None if t is None or g is None else t._replace(value=g) for t, g in zip(totals, values)]
            for position, gradient in enumerate(self._input_gradients(node, inputs, grad_outputs, needs_input_grad)):
                if needs_input_grad[position] and gradient is not None:
                    is_marker = isinstance(gradient, Variable) and not isinstance(gradient.type, TensorType)
                    grad_inputs[position] = gradient if is_marker else self._conformed(inputs[position], gradient)
            return [term.value if isinstance(term, MaskedGradient) else None for term in grad_inputs]

        # Inside a branch of `ifelse`, the rule must run only if that branch does.
        values = ifelse.apply_rule_lazily(node, [None if total is None else total.value for total in totals], rule)
        for x, gradient, value, needed in zip(inputs, grad_inputs, values, needs_input_grad):
            if isinstance(gradient, MaskedGradient) and value is not None:
                self._terms.setdefault(x, []).append(gradient._replace(value=value))
            elif needed:
                self._accumulate(x, gradient)

    def _input_gradients(
        self, node: Apply, inputs: list[Variable], totals: list[MaskedGradient | None], needs_input_grad: list[bool]
    ) -> Sequence[MaskedGradient | Variable | None]:
        op = node.op
        try:
            if isinstance(op, Elemwise):
                assert totals[0] is not None
                return switch.elementwise_terms(node, totals[0], needs_input_grad)
            grad_outputs = [None if total is None else total.gradient() for total in totals]
            if isinstance(op, Loop):
                return loop_gradients(node, grad_outputs, needs_input_grad, backpropagate)
            if hasattr(op, "needed_gradients"):
                return op.needed_gradients(node, grad_outputs, needs_input_grad)
            if not isinstance(op, Primitive):
                return self._user_op_gradients(node, grad_outputs)
            filled = [zero_gradient(y) if g is None else g for g, y in zip(grad_outputs, node.outputs)]
            gradients = op.gradients(node, *filled)
        except NullTypeGradError as error:
            return [NullType(str(error))()] * len(inputs)
        if totals[0] is None or not switch.propagates_masks(node):
            return gradients
        return self._with_masks(node, inputs, gradients, totals[0].mask)

    def _with_masks(
        self,
        node: Apply,
        inputs: list[Variable],
        gradients: Sequence[Variable | None],
        mask: switch.GradientMask | None,
    ) -> Sequence[MaskedGradient | Variable | None]:
        """A mask costs work, so it is made only for an input behind which it could matter."""
        if mask is None:
            matters = [x in self._pole_sources and switch.discards_elements(node, i) for i, x in enumerate(inputs)]
        else:
            matters = [x in self._nan_sources for x in inputs]
        if not any(matters):
            return gradients
        triples = zip(gradients, switch.input_masks(node, mask), matters)
        return [MaskedGradient(g, where) if needed and g is not None else g for g, where, needed in triples]

    def _user_op_gradients(self, node: Apply, grad_outputs: list[Variable | None]) -> Sequence[Variable | None]:
        """Call a Theano-style rule and check what it returns."""
        op = node.op
        filled = [
            g if g is not None else zero_gradient(y) if y in self._terms else DisconnectedType()()
            for g, y in zip(grad_outputs, node.outputs)
        ]
        if hasattr(op, "L_op"):
            results = op.L_op(list(node.inputs), list(node.outputs), filled)
        elif hasattr(op, "grad"):
            results = op.grad(list(node.inputs), filled)
        else:
            message = f"{op} has no gradient. Give it a method grad(inputs, output_gradients)."
            raise NullTypeGradError(located(message, node.origin))
        if not isinstance(results, list | tuple) or len(results) != len(node.inputs):
            message = f"{op}.grad must return a list of {len(node.inputs)} gradients, one for each input"
            raise ValueError(located(f"{message}, but returned {results!r:.200}.", node.origin))
        for position, (result, x) in enumerate(zip(results, node.inputs)):
            if not isinstance(result, Variable):
                message = f"{op}.grad must return a variable for input {position}, not {result!r:.80}."
                remedy = "If there is no gradient, return DisconnectedType()() or grad_undefined(op, position, x)."
                raise TypeError(located(f"{message} {remedy}", node.origin))
            if isinstance(result.type, TensorType) and result.ndim != x.ndim:
                message = f"{op}.grad returned {result.ndim} axes for input {position}, which has {x.ndim}."
                raise ValueError(located(message, node.origin))
        return results
