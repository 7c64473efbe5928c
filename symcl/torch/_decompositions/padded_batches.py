"""A stand-in for the nested tensor that `nn.TransformerEncoder` makes of a padded batch when it runs for inference."""

from collections.abc import Callable
from inspect import signature
from types import NotImplementedType

import torch
from torch import Tensor
from torch.nn import functional

from symcl.torch._aten.arguments import flattened, mapped
from symcl.torch._decompositions.registry import decomposition


class PaddedBatch(Tensor):
    """Sequences that keep their padding, and remember where it is.

    An encoder's layers treat each position alone, except in attention, which is told to ignore the padding.
    """

    padding: Tensor  # (batch, positions), true after a sequence's end

    @staticmethod
    def of(values: Tensor, padding: Tensor) -> "PaddedBatch":
        """The values, with their padding marked."""
        batch = values.as_subclass(PaddedBatch)
        batch.padding = padding
        return batch

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        padding = next(x.padding for x in flattened([args, list(kwargs.values())]) if isinstance(x, PaddedBatch))
        if function is functional.multi_head_attention_forward:
            call = signature(function).bind(*args, **kwargs)
            call.arguments["key_padding_mask"] = padding
            args, kwargs = call.args, call.kwargs
        if function is Tensor.to_padded_tensor:
            return Tensor.__torch_function__(Tensor.masked_fill, (), (args[0], padding[..., None], args[1]))
        results = Tensor.__torch_function__(function, (), args, kwargs)
        if type(results) not in (Tensor, tuple, list):
            return results
        return mapped(lambda x: cls.of(x, padding) if type(x) is Tensor else x, results)


def _padding(x: Tensor, mask: Tensor) -> Tensor:
    """Each sequence is as long as its row of the mask has true elements."""
    if x.ndim != 3 or mask.shape != x.shape[:2] or mask.dtype != torch.bool:
        raise RuntimeError(
            f"A padding mask must be bool, with the first two extents of a batch that has three axes. The batch has "
            f"the shape {list(x.shape)}, and the mask is {mask.dtype} of shape {list(mask.shape)}."
        )
    return torch.arange(mask.shape[1], device=mask.device) >= mask.sum(1, keepdim=True)


@decomposition("_nested_tensor_from_mask_left_aligned")
def _is_left_aligned(x: Tensor, mask: Tensor) -> bool:
    return bool((_padding(x, mask) != mask).all())


@decomposition("_nested_tensor_from_mask")
def _from_mask(x: Tensor, mask: Tensor, mask_check: bool = True) -> Tensor | NotImplementedType:
    if mask_check:  # which only the encoder turns off. Any other caller wants a true nested tensor.
        return NotImplemented
    padding = _padding(x, mask)
    return PaddedBatch.of(x.masked_fill(padding[..., None], 0), padding)
