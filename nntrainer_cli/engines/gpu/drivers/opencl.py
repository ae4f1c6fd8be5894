"""The OpenCL driver, through pyopencl."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nntrainer_cli.engines.gpu.driver import BuildError, Command, Copy, Driver, NoDeviceError
from nntrainer_cli.engines.gpu.source import entry_name
from nntrainer_cli.engines.target import Device
from nntrainer_cli.system.extras import import_extra

if TYPE_CHECKING:
    import pyopencl as cl
else:
    with warnings.catch_warnings(action="ignore"):
        cl = import_extra("pyopencl", NoDeviceError)


@cache
def _get_handles() -> list[Any]:
    """pyopencl's devices, the GPUs first."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        raise NoDeviceError("no OpenCL driver was found; install that of your GPU's maker") from None
    found = [device for platform in platforms for device in platform.get_devices() if device.available]
    if not found:
        raise NoDeviceError(f"the OpenCL drivers ({', '.join(p.name for p in platforms)}) have no device")
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


def list_devices() -> list[Device]:
    return [
        Device(
            index,
            device.name.strip(),
            device.max_compute_units,
            min(device.max_work_group_size, device.max_work_item_sizes[0]),
            device.local_mem_size if device.local_mem_type == cl.device_local_mem_type.LOCAL else 0,
            device.global_mem_size,
            device.max_mem_alloc_size,
        )
        for index, device in enumerate(_get_handles())
    ]


@cache
def _get_context(number: int) -> cl.Context:
    """Runs share it, so that weights can pass from one to the next."""
    return cl.Context([_get_handles()[number]])


@cache
def _build_program(number: int, text: str) -> cl.Program:
    """The driver keeps what it builds on disk, or else pyopencl does."""
    options = ["-cl-std=CL1.2", "-w"]
    if _get_handles()[number].single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    # The warnings are the compiler's remarks, and a cache that cannot be written.
    with warnings.catch_warnings(action="ignore"):
        program: cl.Program = cl.Program(_get_context(number), text).build(options)
    return program


class _Kernel(NamedTuple):
    handle: cl.Kernel
    global_size: tuple[int]
    local_size: tuple[int]


class OpenClDriver(Driver):
    prelude = "opencl.h"
    error_type, memory_error_type = cl.Error, cl.MemoryError

    def __init__(self, device: Device) -> None:
        self._number = device.number
        self._queue = cl.CommandQueue(_get_context(device.number))

    def allocate(self, size_bytes: int) -> cl.Buffer:
        return cl.Buffer(_get_context(self._number), cl.mem_flags.READ_WRITE, size_bytes)

    def fill(self, buffer: cl.Buffer, offset_bytes: int, size_bytes: int, byte: int) -> None:
        pattern = np.full(1 if (offset_bytes | size_bytes) % 4 else 4, byte, np.uint8)
        cl.enqueue_fill_buffer(self._queue, buffer, pattern, offset_bytes, size_bytes).wait()

    def copy(self, command: Copy) -> None:
        self._enqueue(command).wait()

    def create_kernel(
        self, routine: str, text: str, values: Sequence[Any], groups: int, threads: int
    ) -> _Kernel:
        try:
            program = _build_program(self._number, text)
        except cl.Error as error:
            raise BuildError(routine, str(error)) from None
        handle = cl.Kernel(program, entry_name(routine))
        for position, value in enumerate(values):
            handle.set_arg(position, value)
        return _Kernel(handle, (groups * threads,), (threads,))

    def get_max_group_size(self, kernel: _Kernel) -> int:
        device = _get_handles()[self._number]
        return int(kernel.handle.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device))

    def record(self, commands: Sequence[Command]) -> Callable[[], None]:
        def run() -> None:
            # The list keeps the events, because dropping that of a copy waits for it.
            [self._enqueue(command) for command in commands][-1].wait()

        return run

    def _enqueue(self, command: Command) -> Any:
        if not isinstance(command, Copy):
            return cl.enqueue_nd_range_kernel(self._queue, *command.kernel)
        (buffer, offset_bytes, spec), queue = command.view, self._queue
        host = command.host[: spec.size_bytes]
        if command.to_device:
            return cl.enqueue_copy(queue, buffer, host, dst_offset=offset_bytes, is_blocking=False)
        return cl.enqueue_copy(queue, host, buffer, src_offset=offset_bytes, is_blocking=False)


DRIVER = OpenClDriver
