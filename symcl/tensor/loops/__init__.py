"""Loops inside a graph: `scan` and the shorthands built on it."""

from symcl.tensor.loops.arguments import OrderedUpdates, until
from symcl.tensor.loops.scanning import scan
from symcl.tensor.loops.shorthands import foldl, foldr, map, reduce, scan_checkpoints

__all__ = ["OrderedUpdates", "foldl", "foldr", "map", "reduce", "scan", "scan_checkpoints", "until"]
