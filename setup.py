"""Builds the optional C extension. Everything else about the package is in setup.cfg."""

import sysconfig

from setuptools import Extension, setup

# With the limited API, one build serves Python 3.11 and all later versions. Free-threaded builds do not have it.
limited_api = not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    ext_modules=[
        Extension(
            "symcl.linker.opencl.bindings._native",
            sources=["symcl/linker/opencl/bindings/_native.c"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if limited_api else [],
            py_limited_api=limited_api,
            optional=True,  # without a compiler symcl still installs, and launches through pyopencl
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if limited_api else {},
)
