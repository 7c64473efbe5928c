"""Elementwise functions that users write in OpenCL C."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn, TypeAlias

from numpy.typing import ArrayLike

from symcl.graph.core import Variable
from symcl.graph.scalar.c_source import CExpression, Helper
from symcl.graph.scalar.function import OperandGradients, Ops, ScalarFunction, Undefined
from symcl.graph.scalar.type_rules import floating
from symcl.graph.typing import TensorLike
from symcl.tensor.conversion import as_tensor_variable
from symcl.tensor.maths import ElementwiseFunction

_Partial: TypeAlias = TensorLike | None
# A function that gives the partial derivatives, or a C expression for each
Derivative: TypeAlias = Callable[..., _Partial | list[_Partial] | tuple[_Partial, ...]] | str | Sequence[str | None]

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_FLOAT_LITERAL = re.compile(r"((?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)[fF]?")
_TOKEN = re.compile(
    r"""
    (?P<comment> //[^\n]* | /\*.*?\*/ )
    | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*'
    | \.?\d (?:[eEpP][-+] | [\w.])*  # a number, with any suffix
    | \.?[\w$]+                      # a name, or a vector's component
    | \#[ \t]*\w+                    # the start of a directive
    | \\\n | .
    """,
    re.VERBOSE | re.DOTALL,
)


class _Definition(NamedTuple):
    """The arguments of `elementwise_op`."""

    name: str
    inputs: list[str]
    expression: str
    derivative: Derivative | None
    numpy: Callable[..., ArrayLike] | None
    support: str


@dataclass(frozen=True, eq=False, repr=False)
class UserFunction(ScalarFunction):
    """A user's scalar function, which is outside the table. It pickles as the arguments of `elementwise_op`."""

    definition: _Definition = field(kw_only=True)

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (_UserOp(self), "scalar_op")


class _UserOp(ElementwiseFunction):
    """The function that `elementwise_op` returns. It is pickled as its definition."""

    scalar_op: UserFunction

    def __init__(self, row: UserFunction) -> None:
        self.scalar_op, self._variadic = row, False
        self.__name__, self.__doc__ = row.definition.name, f"`{row.definition.expression}`, for each element."

    def __reduce__(self) -> tuple[object, ...]:
        return elementwise_op, tuple(self.scalar_op.definition)


def elementwise_op(
    name: str,
    inputs: str | Sequence[str],
    expression: str,
    derivative: Derivative | None = None,
    numpy: Callable[..., ArrayLike] | None = None,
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

    def no_numpy(*operands: ArrayLike) -> NoReturn:
        raise ValueError(f"The op {name} has only OpenCL C. Run it on an OpenCL device, or give elementwise_op numpy=.")

    row = UserFunction(
        f"user_{name}",  # rewrites know the built-in rows by name
        len(names),
        floating,
        numpy or no_numpy,
        CExpression(_format_string(expression, names), _helpers(support)),
        _chain_rule(name, names, derivative, support),
        costly=True,
        definition=_Definition(name, names, expression, derivative, numpy, support),
    )
    return _UserOp(row)


def _tokens(source: str) -> Iterator[str]:
    """The tokens and white space of a user's C, without comments, and with each float literal cast to `$T`."""
    for match in _TOKEN.finditer(source):
        literal = _FLOAT_LITERAL.fullmatch(match[0])
        yield f"(($T){literal[1]})" if literal else " " if match["comment"] else match[0]


def _format_string(expression: str, names: Sequence[str]) -> str:
    """The expression as a row's snippet."""
    # A constant operand may reach the expression as a negative literal, hence the brackets.
    fields = {operand: f"({{{number}}})" for number, operand in enumerate(names)}
    pieces = (fields.get(token) or token.replace("{", "{{").replace("}", "}}") for token in _tokens(expression))
    return "({T})(" + "".join(pieces).replace("$T", "{T}") + ")"


def _helpers(support: str) -> tuple[Helper, ...]:
    """The support code, cut after each function, so that a program holds one copy of a function that ops share.

    Declarations and macros stay with the function that follows them, and an `#if` block stays whole.
    """
    sources, previous = [""], ""
    braces = conditionals = 0
    in_directive = in_function = False
    for token in _tokens(support):
        sources[-1] += token
        if token.startswith("#"):
            directive, in_directive = token[1:].strip(), True
            conditionals += (directive in ("if", "ifdef", "ifndef")) - (directive == "endif")
        elif in_directive:
            in_directive = token != "\n"
        elif not token.isspace():
            if token == "{" and not braces:
                in_function = previous == ")"
            braces += (token == "{") - (token == "}")
            if token == "}" and in_function and not braces and not conditionals:
                sources.append("")
            previous = token
    return tuple(Helper(source) for source in sources if source.strip())


def _chain_rule(
    name: str, names: list[str], derivative: Derivative | None, support: str
) -> Callable[..., OperandGradients]:
    def check_count(partials: Sequence[object]) -> None:
        if len(partials) != len(names):
            raise ValueError(
                f"{name} needs one derivative for each of its {len(names)} inputs, but got {len(partials)}."
            )

    if callable(derivative):
        partials_at = derivative
    else:
        given = [None] * len(names) if derivative is None else derivative
        texts = [given] if isinstance(given, str) or not isinstance(given, Sequence) else given
        check_count(texts)
        functions = [
            None if text is None else elementwise_op(f"{name}_by_{operand}", names, text, support=support)
            for operand, text in zip(names, texts)
        ]

        def partials_at(*operands: Variable) -> list[_Partial]:
            return [None if function is None else function(*operands) for function in functions]

    def gradients(ops: Ops, grad_output: Variable, result: Variable, *operands: Variable) -> OperandGradients:
        found = partials_at(*operands)
        partials = list(found) if isinstance(found, list | tuple) else [found]
        check_count(partials)
        return [
            Undefined(f"The op {name} has no derivative with respect to {operand}. Give elementwise_op one.")
            if partial is None
            else ops.mul(grad_output, as_tensor_variable(partial))
            for operand, partial in zip(names, partials)
        ]

    return gradients


elementwise_op.__module__ = "symcl.tensor"  # stored pickles name it, so they must use its public home
