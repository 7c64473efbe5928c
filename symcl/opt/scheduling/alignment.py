"""Loop alignment: how one group's loop indices can be written in another's."""

from collections.abc import Iterator, Sequence

from symcl.graph.shapes.integers import Integer, Symbol, coefficient_of, product, symbol_of, symbols_of
from symcl.opt.ir.expansion import Binding, bind
from symcl.opt.ir.tensors import Tensor
from symcl.opt.scheduling.groups import Group


def _dense_strides(address: Integer) -> dict[Symbol, Integer] | None:
    """The stride of each loop index, if together they visit every address from 0 up exactly once."""
    pending = {s: coefficient_of(address, s) for s in symbols_of(address) if s.extent is not None}
    strides: dict[Symbol, Integer] = {}
    expected: Integer = 1
    while pending:
        symbol = next((symbol for symbol, stride in pending.items() if stride == expected), None)
        if symbol is None or symbol.extent is None:
            return None
        del pending[symbol]
        strides[symbol], expected = expected, expected * symbol.extent
    return strides


def _extents(axes: Sequence[Integer]) -> list[Integer]:
    return [symbol_of(axis).extent or 1 for axis in axes]


def _matches(host: Group, guest: Group) -> Iterator[tuple[Binding, frozenset[Symbol]]]:
    """For each array that both walk in full: the guest's indices at the host's element, and the host's that move."""
    touched: dict[Tensor, dict[Integer, None]] = {}
    for tensor, address in host.accesses():
        touched.setdefault(tensor, {})[address] = None
    for tensor, address in dict.fromkeys(guest.accesses()):
        for theirs in touched.get(tensor, ()):
            mine, covered = _dense_strides(address), _dense_strides(theirs)
            if mine is None or covered is None:
                continue
            if product(s.extent or 1 for s in mine) == product(s.extent or 1 for s in covered):
                yield {s: theirs // stride % (s.extent or 1) for s, stride in mine.items()}, frozenset(covered)


def alignments(host: Group, guest: Group) -> Iterator[Binding]:
    """Ways to cover the guest's space exactly once from the host's, found through memory that both touch."""
    if host.axes == guest.axes and (host.reduction_axes == guest.reduction_axes or not guest.reduces):
        yield {}
    if guest.reduces:
        return
    outer, inner = (frozenset(map(symbol_of, axes)) for axes in (host.axes, host.reduction_axes))
    for binding, covered in _matches(host, guest):
        rest = [axis for axis in guest.axes if symbol_of(axis) not in binding]
        if not rest and covered in (outer, outer | inner):
            yield binding
        elif covered == outer and _extents(rest) == _extents(host.reduction_axes):
            yield {**binding, **bind(rest, host.reduction_axes)}


def column_alignments(host: Group, rows: Sequence[Integer], guest: Group) -> Iterator[Binding]:
    """Ways for the host's `rows` to cover a reduction's reduced axes exactly once, and its others the results."""
    down, whole = frozenset().union(*map(symbols_of, rows)), frozenset(map(symbol_of, host.axes))
    barred = {symbol_of(axis): down for axis in guest.axes} | {symbol_of(a): whole - down for a in guest.reduction_axes}
    for binding, covered in _matches(host, guest):
        is_whole = covered == whole and binding.keys() == barred.keys()
        if is_whole and all(barred[symbol].isdisjoint(symbols_of(place)) for symbol, place in binding.items()):
            yield binding
