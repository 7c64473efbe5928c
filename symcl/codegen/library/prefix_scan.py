"""Prefix sums, prefix products and linear recurrences, with one work-item for each run of a line."""

from symcl.codegen.emit.generators import generates
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.emit.statements import Assign, Declare, For, If, Let, Statement
from symcl.codegen.library.compensated_sum import CompensatedSum
from symcl.codegen.library.writer import LibraryWriter
from symcl.graph.dtypes import DTYPES, is_float
from symcl.opt.ir.library import PrefixScan
from symcl.opt.ir.tensors import Setting
from symcl.opt.scheduling.groups import Group


def _has_exponent(scan: PrefixScan) -> bool:
    """Whether `total` is a product's mantissa, with its exponent in `rest`."""
    return scan.function == "mul" and scan.result_words == 2


def _take_carry(scan: PrefixScan, carries: str) -> list[Statement]:
    """The start from the total of the earlier runs."""
    if not is_float(scan.dtype):
        return [Assign("total", f"{carries}[i - inner]")]
    statements: list[Statement] = [
        Assign("total", f"{carries}[(i - inner) * 2]"),
        Assign("error" if scan.function == "add" else "rest", f"{carries}[(i - inner) * 2 + 1]"),
    ]
    if scan.function == "mul" and not _has_exponent(scan):
        c_type = DTYPES[scan.dtype].c_type
        statements.append(Assign("total", f"ldexp(total, (int)clamp(rest, ({c_type})-4096, ({c_type})4096))"))
    return statements


def _take_element(scan: PrefixScan, arrays: dict[str, str]) -> list[Statement]:
    """The step for element `n` of the line, which lies at `place`."""
    x = arrays["x"]
    value, second_word = f"{x}[place * {scan.input_words}]", f"{x}[place * 2 + 1]" if scan.input_words == 2 else None
    if scan.function == "add":
        errors = [Assign("recent_error", second_word, "+")] if second_word else []
        return [*CompensatedSum(scan.dtype).add(value, "n"), *errors]
    if scan.function == "recurrence":
        return [Assign("total", f"n ? {arrays['scale']}[place] * total + {value} : {value}")]
    if _has_exponent(scan):
        return [
            Declare("own", type="int"),
            Declare("further", type="int"),
            Assign("total", f"frexp(total * frexp({value}, &own), &further)"),
            Assign("rest", f"own + further + {second_word}" if second_word else "own + further", "+"),
        ]
    return [Assign("total", f"total * {value}" if is_float(scan.dtype) else f"(ulong)total * (ulong){value}")]


def _store(scan: PrefixScan, result: str, place: str) -> list[Statement]:
    is_sum = scan.function == "add"
    return [
        *(CompensatedSum(scan.dtype).read() if is_sum else ()),
        Assign(f"{result}[{place} * {scan.result_words}]", "sum" if is_sum else "total"),
        *([Assign(f"{result}[{place} * 2 + 1]", "rest")] if scan.result_words == 2 else ()),
    ]


@generates(PrefixScan)
def _prefix_scan(scan: PrefixScan, group: Group, setting: Setting) -> list[Kernel]:
    writer, c_type = LibraryWriter(scan, group, setting), DTYPES[scan.dtype].c_type
    work: list[Statement] = [
        Let("line", "i / inner / runs"),
        Let("start", "i / inner % runs * run"),
        Let("end", "start + min(run, length - start)"),
        Declare("place", "(line * length + start) * inner + i % inner"),
    ]
    if scan.function == "add":
        work += CompensatedSum(scan.dtype).declare()
    else:
        work += [Declare("total", "1", c_type), Declare("rest", "0", c_type)]
    if "carries" in writer.arrays:
        work.append(If("start", _take_carry(scan, writer.arrays["carries"])))
    step = _take_element(scan, writer.arrays) + ([] if scan.only_totals else _store(scan, writer.result, "place"))
    work.append(For("n", "start", "end", [*step, Assign("place", "inner", "+")]))
    return writer.finish("prefix_scan", work + (_store(scan, writer.result, "i") if scan.only_totals else []))
