"""What all drivers share: the arguments of kernels, the stop code, and the errors that users see."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from nntrainer_cli.engines.gpu.devices import API_NAMES, import_driver
from nntrainer_cli.engines.gpu.driver import BuildError, Command, Copy, DeviceView, Driver, KernelLaunch
from nntrainer_cli.engines.gpu.source import ELEMENTS, program_text
from nntrainer_cli.engines.memory_pool import host_bytes
from nntrainer_cli.engines.target import Device
from nntrainer_cli.errors import BudgetError, RunError
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.tensor import Spec

_STOP_CODE = Spec((1,), np.int32)
#: By engine, the process that first used its API.
_OWNER_PIDS: dict[str, int] = {}


def _get_c_type(value: object) -> str:
    if isinstance(value, DeviceView):
        return ELEMENTS[np.dtype(value.spec.dtype).name] + " *"
    if isinstance(value, int):
        return "int"
    return "float *" if value is None else "float"


def create_program(prelude: str, routine: str, arguments: Mapping[str, Any]) -> tuple[str, list[Any]]:
    """Return the text of a launch's program and the values of its parameters. A tensor is a `DeviceView`."""
    macros, types, values = [], [], list[Any]()
    for name, value in arguments.items():
        if name.isupper():
            macros.append((name, value))
        elif name != "groups":
            types.append((name, _get_c_type(value)))
            if isinstance(value, DeviceView):
                values += [value.buffer, np.uint64(value.offset_bytes)]
            elif value is None:
                values += [None, np.uint64(0)]
            else:
                values.append(np.uint32(value % 2**32) if isinstance(value, int) else np.float32(value))
    return program_text(prelude, routine, tuple(macros), tuple(types)), values


class Queue:
    """Whatever runs on the device has finished when the call returns, so queues need no order among them."""

    def __init__(self, engine: str, device: Device) -> None:
        self._engine, self._device = engine, device
        self._errors: list[type[Exception]] = []
        self._driver_type: type[Driver] = import_driver(engine).DRIVER
        self._driver = self._call(self._driver_type, device)
        self._stopped = DeviceView(self.allocate(_STOP_CODE.size_bytes), 0, _STOP_CODE)
        self._fetch_stop_code = Copy(self._stopped, host_bytes(_STOP_CODE.size_bytes), to_device=False)
        self._stop_code = self._fetch_stop_code.host.view(_STOP_CODE.dtype)

    def _call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Call the driver, and translate its errors."""
        if _OWNER_PIDS.setdefault(self._engine, pid := os.getpid()) != pid:
            api = API_NAMES[self._engine]
            raise RunError(f"the {api} driver does not survive a fork; start the process with `spawn`")
        try:
            return function(*arguments)
        except BuildError as error:
            routine, log = error.args
            lines = log.splitlines() or ["no log"]
            reason = next((line for line in lines if "error" in line.lower()), lines[0]).strip()
            raise RunError(
                f"the driver of '{self._device.name}' cannot build the kernel {routine} ({reason}); try a newer "
                "driver, or --engine native"
            ) from None
        except self._driver_type.memory_error_type:
            raise BudgetError(
                f"the device '{self._device.name}' has too little free memory; close what else uses it, or give a "
                "--memory-budget or a smaller --batch-size"
            ) from None
        except self._driver_type.error_type as error:
            raise RunError(f"the device '{self._device.name}' failed: {str(error).splitlines()[0]}") from None

    def allocate(self, size_bytes: int) -> Any:
        """Zeros. Drivers take memory at its first use, so a shortage shows here."""
        buffer = self._call(self._driver.allocate, size_bytes)
        self.fill(buffer, 0, size_bytes, 0)
        return buffer

    def fill(self, buffer: Any, offset_bytes: int, size_bytes: int, byte: int) -> None:
        self._call(self._driver.fill, buffer, offset_bytes, size_bytes, byte)

    def copy(self, command: Copy) -> None:
        self._call(self._driver.copy, command)

    def prepare(self, launch: Launch, views: Sequence[Any]) -> KernelLaunch:
        """`views` has a `DeviceView` for each operand of a call."""
        arguments = launch.arguments_over(views)
        text, values = create_program(self._driver.prelude, launch.routine, arguments)
        if launch.error not in self._errors:
            self._errors.append(launch.error)
        values += [self._stopped.buffer, np.int32(self._errors.index(launch.error) + 1)]
        grid = arguments["groups"], arguments["THREADS"]
        kernel = self._call(self._driver.create_kernel, launch.routine, text, values, *grid)
        return KernelLaunch(kernel, views)

    def get_max_group_size(self, launch: KernelLaunch) -> int:
        return int(self._call(self._driver.get_max_group_size, launch.kernel))

    def record(self, commands: Sequence[Command]) -> Callable[[], None]:
        """Return a function that runs `commands`, and raises the error of the launch that stopped them, if any."""
        return partial(self._run, self._call(self._driver.record, [*commands, self._fetch_stop_code]))

    def _run(self, recording: Callable[[], None]) -> None:
        self._call(recording)
        if code := self._stop_code.item():
            self.fill(self._stopped.buffer, 0, _STOP_CODE.size_bytes, 0)
            raise self._errors[code - 1]


class Commands:
    """Bound commands, which `Engine.chain` joins so that the host synchronizes once. Recorded at the first call."""

    __slots__ = ("_recording", "commands", "queue")

    def __init__(self, queue: Queue, commands: Sequence[Command]) -> None:
        self.queue, self.commands = queue, commands
        self._recording: Callable[[], None] | None = None

    def record(self) -> Callable[[], None]:
        if self._recording is None:
            match self.commands:
                case [Copy() as command]:
                    self._recording = partial(self.queue.copy, command)
                case commands:
                    self._recording = self.queue.record(commands)
        return self._recording

    def __call__(self) -> None:
        self.record()()
