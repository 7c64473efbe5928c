"""The notation for one operation and its operands: NumPy's, where NumPy has one."""

from string import ascii_letters

from symcl.graph.core import Apply, Op, Variable
from symcl.graph.ops.contractions import Contraction
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.indexing import Gather
from symcl.graph.ops.reductions import ArgReduce, Reduce
from symcl.graph.ops.slicing import Slice
from symcl.graph.ops.softmax import Softmax
from symcl.graph.ops.views import DimShuffle, Extent

_INFIX = {"add": "+", "sub": "-", "mul": "*", "true_div": "/", "int_div": "//", "mod": "%", "pow": "**"}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "&", "or": "|", "xor": "^"}
_LETTERS = ascii_letters[8:] + ascii_letters[:8]  # from i on


def bare(text: str) -> str:
    """A formula without the brackets that it needs as the operand of an operator."""
    return text[1:-1] if text.startswith("(") and text.endswith(")") else text


def function_name(op: Op) -> str | None:
    """The name of the function that a user writes for the operation, if it is a plain one."""
    if isinstance(op, Elemwise):
        return op.scalar_op.name.removeprefix("user_")
    if isinstance(op, Softmax):
        return "log_softmax" if op.logarithm else "softmax"
    return op.kind if isinstance(op, Reduce) else f"arg{op.kind}" if isinstance(op, ArgReduce) else None


def _contraction(op: Contraction, a: str, b: str) -> str:
    for first, left, second, right in ((a, op.left, b, op.right), (b, op.right, a, op.left)):
        for first_text, rows in ((first, left), (f"{first}.T", left[::-1])):
            for second_text, columns in ((second, right), (f"{second}.T", right[::-1])):
                if 0 < len(columns) <= 2 and rows[-1:] == columns[:1] and op.result == rows[:-1] + columns[1:]:
                    return f"dot({bare(first_text)}, {bare(second_text)})"
    letters = dict(zip(dict.fromkeys(op.left + op.right), _LETTERS * 2))
    terms = ("".join(map(letters.__getitem__, labels)) for labels in (op.left, op.right, op.result))
    return "einsum('{},{}->{}', {}, {})".format(*terms, bare(a), bare(b))


def _view(node: Apply, x: str, others: list[str]) -> str | None:
    op, rank, rest = node.op, node.inputs[0].ndim, map(bare, others)
    if isinstance(op, Extent):
        return f"{x}.shape[{op.axis}]"
    if isinstance(op, Slice):
        bounds = ([next(rest) if flag else "" for flag in flags] for flags in op.given)
        parts = [f"{start}:{stop}" + f":{step}" * bool(step) for start, stop, step in bounds]
        while parts[1:] and parts[-1] == ":":
            parts.pop()
        return f"{x}[{', '.join(parts) or '...'}]"
    if isinstance(op, Gather) and op.axes == tuple(range(len(op.axes))):
        return f"{x}[{', '.join(rest)}]"
    if isinstance(op, DimShuffle):
        if op.new_order == (*"x" * (len(op.new_order) - rank), *range(rank)):  # what broadcasting adds
            return x
        if op.new_order == tuple(reversed(range(rank))):
            return f"{x}.T"
    return None


def formula(x: Variable, operands: list[str], label: str | None = None) -> str:
    """The operation that makes `x`, written around its operands. `label` names one that has no notation."""
    node = x.owner
    assert node is not None
    op, arguments = node.op, list(map(bare, operands))
    if isinstance(op, Elemwise) and op.scalar_op.name in _INFIX:
        return f"({f' {_INFIX[op.scalar_op.name]} '.join(operands)})"
    if isinstance(op, Elemwise) and op.scalar_op.name == "neg":
        return f"(-{operands[0]})"
    if isinstance(op, Contraction):
        return _contraction(op, *operands)
    if operands and node.inputs and (view := _view(node, operands[0], operands[1:])):
        return view
    if isinstance(op, Reduce | ArgReduce) and len(op.axes) < node.inputs[0].ndim:
        arguments.append(f"axis={op.axes[0] if len(op.axes) == 1 else op.axes}")
    if isinstance(op, Softmax) and op.axis != x.ndim - 1:
        arguments.append(f"axis={op.axis}")
    call = f"{function_name(op) or label or op}({', '.join(arguments)})"
    return call if len(node.outputs) == 1 else f"{call}[{x.index}]"
