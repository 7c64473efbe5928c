"""PyTorch on OpenCL. Importing this module adds the device `ocl` and the module `torch.ocl`."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("symcl.torch needs PyTorch. Run: pip install torch", name="torch") from None

from symcl.torch import _compile
from symcl.torch._device import backward, kernels, optimizers, serialization, storage_methods
from symcl.torch._device.fallback import host_fallback
from symcl.torch._lazy.device_state import on_first_use

__all__ = ["host_fallback"]

kernels.register()
serialization.register()
_compile.register()
on_first_use.extend([backward.register, optimizers.register, storage_methods.register])
