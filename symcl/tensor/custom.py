"""Elementwise functions that users write in OpenCL C."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from symcl.graph.core import Variable
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.modifiers import NullType
from symcl.graph.scalar.special import typed_literals
from symcl.graph.scalar.table import ScalarFunction, _floating
from symcl.tensor.conversion import as_tensor_variable
from symcl.tensor.maths import ElementwiseFunction

_IDENTIFIER = re.compile(r"(?<![\w$.])[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True, eq=False, repr=False)
class UserFunction(ScalarFunction):
    """A row outside the table. It pickles as the arguments of `elementwise_op`."""

    definition: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (_UserOp(self), "scalar_op")


class _UserOp(ElementwiseFunction):
    scalar_op: UserFunction

    def __init__(self, row: UserFunction) -> None:
        self.scalar_op, self._variadic = row, False
        self.__name__, self.__doc__ = row.definition[0], f"`{row.definition[2]}`, for each element."

    def __reduce__(self) -> tuple[Any, ...]:
        return elementwise_op, self.scalar_op.definition


def elementwise_op(
    name: str,
    inputs: str | Sequence[str],
    expression: str,
    derivative: Any = None,
    numpy: Callable[..., Any] | None = None,
    support: str = "",
) -> Callable[..., Variable]:
    """A function of floats, given as an OpenCL C expression, that broadcasts and fuses like the built-in ones.

        softsign = elementwise_op("softsign", "x", "x / (1 + fabs(x))", lambda x: 1 / (1 + abs(x)) ** 2)

    `inputs` names the operands, as in "x, y". In the C text `$T` is their type, and a literal such as 0.5 takes it.
    `support` holds C functions that the expression calls; end their names in `_$T`.

    `derivative` gives the partial derivative for each input. It is either a function of the symbolic inputs that
    returns them, or one C expression for each, which cannot be differentiated again. None marks one as undefined.
    `numpy` computes the same function on arrays; `device=numpy`, test values and the two debug modes need it.

    The op can be pickled if the Python functions given here can.
    """
    names = inputs.replace(",", " ").split() if isinstance(inputs, str) else list(inputs)
    if not (isinstance(name, str) and _IDENTIFIER.fullmatch(name)):
        raise ValueError(f"An op's name must be a C identifier, but got {name!r}.")
    if not names or len(set(names)) < len(names) or not all(_IDENTIFIER.fullmatch(str(n)) for n in names):
        raise ValueError(f"The inputs of {name} must be distinct C identifiers, as in 'x, y', but got {inputs!r}.")
    if not isinstance(expression, str) or not expression.strip() or ";" in expression:
        raise ValueError(f"{name} needs one C expression, but got {expression!r}. Put statements in `support`.")
    if numpy is not None and not callable(numpy):
        raise TypeError(f"The NumPy meaning of {name} must be a function, but got {numpy!r}.")

    def no_numpy(*operands: Any) -> NoReturn:
        raise ValueError(f"The op {name} has only OpenCL C. Run it on an OpenCL device, or give elementwise_op numpy=.")

    # A constant operand may reach the expression as a negative literal, hence the brackets.
    places = {operand: f"({{{number}}})" for number, operand in enumerate(names)}
    text = typed_literals(expression).replace("{", "{{").replace("}", "}}")
    text = _IDENTIFIER.sub(lambda match: places.get(match[0], match[0]), text).replace("$T", "{T}")
    row = UserFunction(
        f"user_{name}",  # rewrites know the built-in rows by name
        len(names),
        _floating,
        numpy or no_numpy,
        f"({{T}})({text})",
        _chain_rule(name, names, derivative, support),
        support=typed_literals(support),
        costly=True,
        definition=(name, names, expression, derivative, numpy, support),
    )
    return _UserOp(row)


def _chain_rule(name: str, names: list[str], derivative: Any, support: str) -> Callable[..., list[Variable]]:
    def one_each(partials: Any) -> list[Any]:
        found = list(partials) if isinstance(partials, list | tuple) else [partials]
        if len(found) != len(names):
            raise ValueError(f"{name} needs one derivative for each of its {len(names)} inputs, but got {len(found)}.")
        return found

    if not callable(derivative):
        texts = [None] * len(names) if derivative is None else one_each(derivative)
        ops = [text and elementwise_op(f"{name}_by_{n}", names, text, support=support) for n, text in zip(names, texts)]

    def gradients(gradient: Variable, result: Variable, *operands: Variable) -> list[Variable]:
        partials = one_each(derivative(*operands)) if callable(derivative) else [op and op(*operands) for op in ops]
        return [
            NullType(f"The op {name} has no derivative with respect to {operand}. Give elementwise_op one.")()
            if partial is None
            else elementwise("mul", gradient, as_tensor_variable(partial))
            for operand, partial in zip(names, partials)
        ]

    return gradients


elementwise_op.__module__ = "symcl.tensor"  # stored pickles name it, so they must use its public home
