"""Retargeting of PTX to sm_90a, the only architecture with `wgmma`.

Fault: NVIDIA's OpenCL compiler emits PTX for sm_90 on Hopper and has no option for sm_90a, so it rejects `wgmma`.
Ends: not fixed as of driver 580.

A kernel comments those instructions out with //SM90A, and asks for `RETARGET_OPTION`. Its PTX is then edited and built
a second time.
"""

from symcl.opt.target import RETARGET_OPTION


def is_requested(options: str) -> bool:
    """Whether the build options ask for retargeting."""
    return RETARGET_OPTION in options


def driver_options(options: str) -> bytes:
    """The build options without ours, which the driver does not know."""
    return options.replace(RETARGET_OPTION, "").encode()


def retargeted(ptx: bytes) -> bytes:
    """The PTX for sm_90a, with the marked instructions enabled."""
    return ptx.replace(b"//SM90A ", b"").replace(b".target sm_90", b".target sm_90a")
