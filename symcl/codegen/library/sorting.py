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
    return f"({a} < {b} || ({b} != {b} && {a} == {a}))"


def _other_goes_first(wins_ties: str) -> str:
    return f"{wins_ties} ? !{_precedes('key', 'other')} : {_precedes('other', 'key')}"


def _bisect(entry: str, key_type: str, wins_ties: str) -> Statement:
    """Moves `low` past the entries of [low, high) that go before `key`. `entry` is the one at `middle`."""
    halve = If(_other_goes_first(wins_ties), [Assign("low", "middle + 1")], [Assign("high", "middle")])
    return While("low < high", [Let("middle", "low + (high - low) / 2"), Let("other", entry, key_type), halve])


@generates(SortRuns)
def _sort_runs(call: SortRuns, group: Group, setting: Setting) -> list[Kernel]:
    writer, key_type = LibraryWriter(call, group, setting), register_type(call.arrays["keys"].dtype)
    keys = writer.arrays["keys"]
    run = call.sizes["run"]
    assert isinstance(run, int)
    count = [Let("other", f"{keys}[line + j]", key_type), Assign("rank", _other_goes_first("j < own"), "+")]
    largest = 1 if setting.target.heuristics.serial_work_groups else largest_group(setting, _LARGEST_TEAM)
    team = min(run // _KEYS_FOR_ITEM, largest)
    if team > 1:
        share = [
            Comment("A team counts the keys of a run that belong before one of them."),
            *_PLACE_IN_LINE,
            Let("key", f"{keys}[i]", key_type),
            Declare("rank", "0"),
            For("j", "start + member", "min(start + run, length)", count, team, unroll=4),
        ]
        store = [Assign(f"{writer.result}[line + start + total]", "own")]
        return writer.finish_in_teams("sort_runs", team, share, "rank", store)
    work = [
        Comment("Each key counts the keys of its run that belong before it."),
        *_PLACE_IN_LINE,
        Let("key", f"{keys}[i]", key_type),
        Declare("rank", "start"),
        For("j", "start", "min(start + run, length)", count),
        Assign(f"{writer.result}[line + rank]", "own"),
    ]
    return writer.finish("sort_runs", work)


@generates(MergeRuns)
def _merge_runs(call: MergeRuns, group: Group, setting: Setting) -> list[Kernel]:
    writer, key_type = LibraryWriter(call, group, setting), register_type(call.arrays["keys"].dtype)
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
