"""A stable merge sort, and binary search. NaN comes after every number."""

from symcl.codegen.emit.c_types import register_type
from symcl.codegen.emit.generators import generates
from symcl.codegen.emit.grids import largest_group
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.emit.statements import Assign, Comment, Declare, For, If, Let, Statement, While
from symcl.codegen.library.writer import LibraryWriter
from symcl.opt.ir.library import BinarySearch, MergeRuns, SortRuns
from symcl.opt.ir.tensors import Setting
from symcl.opt.scheduling.groups import Group

_KEYS_FOR_ITEM, _LARGEST_TEAM = 32, 32  # a long run is counted by several work-items for each key
_PLACE_IN_LINE = (Let("own", "i % length"), Let("line", "i - own"), Let("start", "own / run * run"))


def _precedes(a: str, b: str) -> str:
    return f"(({a} < {b}) | (({b} != {b}) & ({a} == {a})))"


def _other_goes_first(wins_ties: str) -> str:
    return f"{wins_ties} ? !{_precedes('key', 'other')} : {_precedes('other', 'key')}"


def _bisect(entry: str, key_type: str, wins_ties: str) -> Statement:
    """Moves `low` past the entries of [low, high) that go before `key`. `entry` is the one at `middle`."""
    halve = If(_other_goes_first(wins_ties), [Assign("low", "middle + 1")], [Assign("high", "middle")])
    return While("low < high", [Let("middle", "low + (high - low) / 2"), Let("other", entry, key_type), halve])


@generates(SortRuns)
def _sort_runs(call: SortRuns, group: Group, setting: Setting) -> list[Kernel]:
    writer, key_type = LibraryWriter(call, group, setting), register_type(call.arrays["keys"].dtype)
    keys, run, end = writer.arrays["keys"], call.sizes["run"], "min(start + run, length)"
    assert isinstance(run, int)

    def count(goes_first: str) -> list[Statement]:
        return [Let("other", f"{keys}[line + j]", key_type), Assign("rank", goes_first, "+")]

    def store(rank: str) -> list[Statement]:
        return [Assign(f"{writer.result}[line + start + {rank}]", "own")]

    work = [
        Comment("Each key counts the keys of its run that belong before it."),
        *_PLACE_IN_LINE,
        Let("key", f"{keys}[i]", key_type),
        Declare("rank", "0", "int"),
    ]
    if setting.target.heuristics.serial_work_groups:  # two loops with plain tests become vector code
        earlier, later = count(f"!{_precedes('key', 'other')}"), count(_precedes("other", "key"))
        work += [For("j", "start", "own", earlier), For("j", "own + 1", end, later)]
    elif (team := min(run // _KEYS_FOR_ITEM, largest_group(setting, _LARGEST_TEAM))) > 1:
        work.append(For("j", "start + member", end, count(_other_goes_first("j < own")), team, unroll=4))
        return writer.finish_in_teams("sort_runs", team, work, "rank", store("total"))
    else:
        work.append(For("j", "start", end, count(_other_goes_first("j < own"))))
    return writer.finish("sort_runs", work + store("rank"))


def _merge_in_sequence(writer: LibraryWriter, key_type: str) -> list[Kernel]:
    """A serial work-group searches for how far the merge has come where it starts, and goes on from there."""
    keys, order = writer.arrays["keys"], writer.arrays["order"]
    variables = [Declare(name, "0") for name in ("line", "left", "left_end", "right", "right_end")]
    compare = [
        Let("middle", "low + (high - low) / 2"),
        Let("other", f"{keys}[line + {order}[start + middle]]", key_type),
        Let("key", f"{keys}[line + {order}[left_end + done - middle - 1]]", key_type),
        If(_precedes("key", "other"), [Assign("high", "middle")], [Assign("low", "middle + 1")]),
    ]
    begin = [
        Assign("line", "i - i % length"),
        Let("start", "line + (i - line) / run / 2 * 2 * run"),
        Let("done", "i - start"),
        Assign("left_end", "start + min(run, line + length - start)"),
        Assign("right_end", "left_end + min(run, line + length - left_end)"),
        Declare("low", "max(done - (right_end - left_end), (index_t)0)"),
        Declare("high", "min(done, left_end - start)"),
        While("low < high", compare),
        Assign("left", "start + low"),
        Assign("right", "left_end + done - low"),
    ]
    work = [
        If("i >= right_end", begin),
        Let("earlier", f"{order}[min(left, right_end - 1)]"),
        Let("later", f"{order}[min(right, right_end - 1)]"),
        Let("other", f"{keys}[line + earlier]", key_type),
        Let("key", f"{keys}[line + later]", key_type),
        Let("overtakes", f"(left == left_end) | ((right < right_end) & {_precedes('key', 'other')})", "int"),
        Assign(f"{writer.result}[i]", "overtakes ? later : earlier"),
        Assign("right", "overtakes", "+"),
        Assign("left", "1 - overtakes", "+"),
    ]
    return writer.finish("merge_runs", work, variables)


@generates(MergeRuns)
def _merge_runs(call: MergeRuns, group: Group, setting: Setting) -> list[Kernel]:
    writer, key_type = LibraryWriter(call, group, setting), register_type(call.arrays["keys"].dtype)
    if setting.target.heuristics.serial_work_groups:
        return _merge_in_sequence(writer, key_type)
    keys, order = writer.arrays["keys"], writer.arrays["order"]
    work = [
        Comment("Each key finds its place in the neighbouring run. Ties go to the earlier run, for stability."),
        *_PLACE_IN_LINE,
        Let("is_later", "own / run % 2", "int"),
        Let("neighbour", "is_later ? start - run : start + min(run, length - start)"),
        Let("key", f"{keys}[line + {order}[i]]", key_type),
        Declare("low", "neighbour"),
        Declare("high", "neighbour + min(run, length - neighbour)"),
        _bisect(f"{keys}[line + {order}[line + middle]]", key_type, "is_later"),
        Assign(f"{writer.result}[line + min(start, neighbour) + (own - start) + (low - neighbour)]", f"{order}[i]"),
    ]
    return writer.finish("merge_runs", work)


@generates(BinarySearch)
def _search(call: BinarySearch, group: Group, setting: Setting) -> list[Kernel]:
    writer, key_type = LibraryWriter(call, group, setting), register_type(call.arrays["keys"].dtype)
    work = [
        Let("key", f"{writer.arrays['values']}[i]", key_type),
        Declare("low", "0"),
        Declare("high", "length"),
        _bisect(f"{writer.arrays['keys']}[middle]", key_type, "1" if call.side == "right" else "0"),
        Assign(f"{writer.result}[i]", "low"),
    ]
    return writer.finish("search", work)
