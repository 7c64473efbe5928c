"""PyTorch on OpenCL. Importing this module adds the device `ocl` and the module `torch.ocl`."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("symcl.torch needs PyTorch. Run: pip install torch", name="torch") from None

from symcl.torch import _backward, _compile, _failures, _kernels
from symcl.torch._missing import host_fallback

__all__ = ["host_fallback"]

_kernels.register()
_backward.register()
_compile.register()
_failures.register()
