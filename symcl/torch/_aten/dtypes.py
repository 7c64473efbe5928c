"""The map between PyTorch's dtypes and the rows of symcl's dtype table."""

import torch

from symcl.graph.dtypes import DTYPES, is_narrow_float, widened_dtype

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}
SYMCL_DTYPES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
# For each narrow float, the dtype that PyTorch's kernels compute it in.
COMPUTE_DTYPES = {TORCH_DTYPES[name]: TORCH_DTYPES[widened_dtype(name)] for name in DTYPES if is_narrow_float(name)}


def symcl_dtype(dtype: torch.dtype) -> str:
    """symcl's name for a dtype. Raises TypeError if it has none."""
    if dtype not in SYMCL_DTYPES:
        raise TypeError(f"An ocl tensor cannot be {dtype}. Convert it to one of: {', '.join(DTYPES)}.")
    return SYMCL_DTYPES[dtype]
