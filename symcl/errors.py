"""The errors and warnings that symcl raises.

Each one also derives from the built-in type that NumPy or Theano raises in the same case.
"""

__all__ = [
    "BuildError",
    "ConfigError",
    "DeviceError",
    "DeviceMemoryError",
    "DisconnectedInputError",
    "GradientError",
    "MissingInputError",
    "NullTypeGradError",
    "ShapeError",
    "SymclError",
    "SymclWarning",
    "UnusedInputError",
]


class SymclError(Exception):
    """Base class of the errors that are symcl's own."""


class SymclWarning(UserWarning):
    """Base class of symcl's warnings."""


class ConfigError(SymclError, ValueError):
    """A flag is unknown or has an invalid value."""


class DeviceError(SymclError, RuntimeError):
    """A device is missing, cannot be opened, or failed while running."""


class BuildError(DeviceError):
    """The driver refused to compile a generated program."""


class DeviceMemoryError(DeviceError, MemoryError):
    """An array does not fit on the device."""


class ShapeError(SymclError, ValueError):
    """The shapes that reached an operation do not fit it."""


class MissingInputError(SymclError, ValueError):
    """An output depends on a variable that has no value."""


class UnusedInputError(SymclError, ValueError):
    """An input of a function does not affect any of its results."""


class DisconnectedInputError(SymclError, ValueError):
    """A gradient was asked for a variable that the cost does not depend on."""


class NullTypeGradError(SymclError, TypeError):
    """A gradient passes through an operation that has none."""


class GradientError(SymclError, AssertionError):
    """A symbolic gradient disagrees with finite differences."""
