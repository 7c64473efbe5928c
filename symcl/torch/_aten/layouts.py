"""Strided layouts: where a tensor's elements lie in its storage."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch


class Layout(NamedTuple):
    """A tensor's shape, strides, storage offset and dtype."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        """A tensor's layout."""
        return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @staticmethod
    def contiguous(shape: Sequence[int], dtype: torch.dtype) -> "Layout":
        """The row-major layout."""
        strides = [math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape))]
        return Layout(tuple(shape), tuple(strides), 0, dtype)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """How many elements a storage needs."""
        return self.size and self.offset + 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides))

    @property
    def order(self) -> list[int]:
        """The axes along which the position changes, slowest first."""
        moving = [axis for axis, n in enumerate(self.shape) if n > 1 and self.strides[axis]]
        return sorted(moving, key=lambda axis: -self.strides[axis])

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill the start of the storage, once each."""
        expected = 1
        for axis in reversed(self.order):
            if self.strides[axis] != expected:
                return not self.size
            expected *= self.shape[axis]
        return not self.size or (expected == self.size and not self.offset)

    def covers(self, whole: "Layout") -> bool:
        """Whether this view shows each element of a storage exactly once."""
        return self.size == whole.size and self.is_dense
