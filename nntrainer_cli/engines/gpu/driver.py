"""The interface between the engine and a GPU API, and the commands that pass through it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import Array, Spec


class NoDeviceError(InputError):
    """There is no library, no driver or no device at all."""


class BuildError(Exception):
    """The arguments are the routine and the compiler's log."""


class DeviceView(NamedTuple):
    """The location of a tensor on the device."""

    #: From `Driver.allocate`.
    buffer: Any
    offset_bytes: int
    spec: Spec


class KernelLaunch(NamedTuple):
    """The views also keep their buffers alive."""

    #: From `Driver.create_kernel`.
    kernel: Any
    views: Sequence[DeviceView]


class Copy(NamedTuple):
    """A transfer between a tensor and the first bytes of `host`, which is a whole mapping from `host_bytes`."""

    view: DeviceView
    host: Array
    to_device: bool


type Command = KernelLaunch | Copy


class Driver(ABC):
    """An in-order queue on one device. Whatever runs on the device has finished when the call returns."""

    #: The file in kernels/ that defines the kernels' dialect for this API's compiler.
    prelude: str
    #: What the methods raise, besides `BuildError`, and its subclass for a device that is out of memory.
    error_type: type[Exception]
    memory_error_type: type[Exception]

    @abstractmethod
    def allocate(self, size_bytes: int) -> Any:
        """Return an uninitialized buffer, which is freed with its last reference."""

    @abstractmethod
    def fill(self, buffer: Any, offset_bytes: int, size_bytes: int, byte: int) -> None: ...

    @abstractmethod
    def copy(self, command: Copy) -> None: ...

    @abstractmethod
    def create_kernel(self, routine: str, text: str, values: Sequence[Any], groups: int, threads: int) -> Any:
        """Build the program `text` and set its arguments to `values`: NumPy scalars, buffers, and None for null."""

    @abstractmethod
    def get_max_group_size(self, kernel: Any) -> int:
        """It is below the device's maximum if the kernel needs many registers."""

    @abstractmethod
    def record(self, commands: Sequence[Command]) -> Callable[[], None]:
        """Return a function that has the effect of `commands` in their order, and synchronizes once."""
