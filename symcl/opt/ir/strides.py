"""Estimates of how addresses move with loop indices."""

from symcl.graph.shapes.integers import Integer, coefficient_of, substitute, symbol_of, symbols_of
from symcl.opt.ir.tensors import Setting


def stride_estimate(address: Integer, axis: Integer, setting: Setting) -> int:
    """About how far one step along a loop index moves an address. 0 if it does not move it at all."""
    symbol = symbol_of(axis)
    if symbol not in symbols_of(address):
        return 0
    loop_indices = [other for other in symbols_of(address) if other.extent is not None]
    step = coefficient_of(address, symbol)
    if step is None:  # division is involved, so measure over a stretch
        assert symbol.extent is not None
        reach = max(min(setting.estimate(symbol.extent) - 1, 4), 1)
        moved = substitute(address, {symbol: reach}) - substitute(address, {symbol: 0})
        return max(abs(setting.estimate(substitute(moved, dict.fromkeys(loop_indices, 0)))) // reach, 1)
    return max(abs(setting.estimate(substitute(step, dict.fromkeys(loop_indices, 0)))), 1)
