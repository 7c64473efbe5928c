"""`DeviceArray`, an immutable array on a device."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, final

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

if TYPE_CHECKING:
    from symcl.linker.base_device import Device


class Backends(NamedTuple):
    """The functions behind `DeviceArray`'s conversions. They need the back ends, which are built on this module."""

    get_device: Callable[["str | Device | None"], "Device"]
    from_pyopencl: Callable[[object, "str | Device | None"], "DeviceArray"]
    to_pyopencl: Callable[["DeviceArray", object], object]


backends: Backends


def register_backends(functions: Backends) -> None:
    """Complete `DeviceArray`. `symcl.linker.devices` does this when symcl is imported."""
    global backends
    backends = functions


def integer_range(values: np.ndarray) -> tuple[int, int] | None:
    """The least and the greatest element, if there are any and they are integers."""
    return (int(values.min()), int(values.max())) if values.dtype.kind in "iu" and values.size else None


@final
class DeviceArray:
    """An immutable, C-contiguous array on a device. It may still be being computed; `get` waits for it.

    Functions accept one wherever they accept a NumPy array, and return one under `Out(y, on_device=True)`.
    A pickled one holds only its values, and loads onto the default device.
    """

    __module__ = "symcl"  # so that pickles use the public name
    __slots__ = ("__weakref__", "_data", "_device", "_dtype", "_holds", "_range", "_shape")

    _data: Any  # an OpenCL buffer, or an ndarray on the NumPy device
    _device: "Device"
    _dtype: np.dtype
    # How many may rely on its values, apart from the one variable that owns it. Only at 0 may that one's update take
    # its buffer. A hold that is handed to a user is never released.
    _holds: int
    _range: tuple[int, int] | None  # the least and the greatest element, if the host has seen them
    _shape: tuple[int, ...]

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("Make a DeviceArray with DeviceArray.from_numpy or DeviceArray.from_pyopencl.")

    @staticmethod
    def _wrap(device: "Device", data: Any, shape: tuple[int, ...], dtype: np.dtype, holds: int = 1) -> "DeviceArray":
        array = object.__new__(DeviceArray)
        array._device = device
        array._data = data
        array._shape = shape
        array._dtype = dtype
        array._holds = holds
        array._range = None
        return array

    @staticmethod
    def from_numpy(array: ArrayLike, device: "str | Device | None" = None) -> "DeviceArray":
        """Copy an array, or anything that NumPy converts to one, to a device (by default `config.device`)."""
        values = np.asarray(array)
        result = backends.get_device(device).upload(values)
        if values.ndim <= 2:  # labels and tokens, but not images
            result._range = integer_range(values)
        return result

    @staticmethod
    def from_pyopencl(array: object, device: "str | Device | None" = None) -> "DeviceArray":
        """Copy a `pyopencl.array.Array` of any layout, by default to the device that it is on.

        A contiguous array in the device's own `context` is copied there; any other passes through the host.
        """
        return backends.from_pyopencl(array, device)

    def to_pyopencl(self, queue: object = None) -> Any:
        """A copy as a `pyopencl.array.Array`, which is the caller's to change.

        It uses `queue`, by default the device's own. A copy into another context passes through the host.
        """
        return backends.to_pyopencl(self, queue)

    @property
    def device(self) -> "Device":
        """Where the array lives."""
        return self._device

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the elements."""
        return self._dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        """The size of the elements in bytes."""
        return math.prod(self._shape) * self._dtype.itemsize

    def get(self) -> np.ndarray:
        """Wait for the values, and return them as a new NumPy array."""
        return self._device.download(self._data, self._shape, self._dtype)

    def to(self, device: "str | Device | None") -> "DeviceArray":
        """The same values on another device; this array if it is there already."""
        destination = backends.get_device(device)
        return self if destination is self._device else DeviceArray.from_numpy(self.get(), destination)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A DeviceArray cannot become a NumPy array without a copy.")
        return np.asarray(self.get(), dtype=dtype)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("A DeviceArray with no axes has no length.")
        return self._shape[0]

    def __bool__(self) -> bool:
        return bool(self.get())

    def __int__(self) -> int:
        return int(self.get())

    def __float__(self) -> float:
        return float(self.get())

    def __copy__(self) -> "DeviceArray":
        return self

    def __deepcopy__(self, memo: object) -> "DeviceArray":
        return self

    def __reduce__(self) -> tuple[Callable[[np.ndarray], "DeviceArray"], tuple[np.ndarray]]:
        return DeviceArray.from_numpy, (self.get(),)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self._shape}, dtype={self._dtype}, device={self._device.name!r})"


# New pickles name `symcl.DeviceArray.from_numpy`. Those of release 0.1 name this module, so it must keep the class.
DeviceArray.from_numpy.__module__ = "symcl"

RuntimeValue: TypeAlias = np.ndarray | DeviceArray


def hold(values: Iterable[RuntimeValue | None]) -> None:
    """Keep the arrays from ever being overwritten, because something else now refers to them."""
    for value in values:
        if type(value) is DeviceArray:
            value._holds += 1


# A graph or a part of one, ready to call. It leaves its inputs unchanged, and each result is new or an input.
Runner: TypeAlias = Callable[[list[RuntimeValue]], list[RuntimeValue]]
