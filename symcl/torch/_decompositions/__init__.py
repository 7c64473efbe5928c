"""Decompositions: ATen operators written in terms of others. Importing this package registers them all."""

from symcl.torch._decompositions import (  # noqa: F401
    attention,
    draws,
    embedding_bags,
    general,
    padded_batches,
    recurrent,
)
from symcl.torch._decompositions.registry import DECOMPOSITIONS

__all__ = ["DECOMPOSITIONS"]
