"""Recurrent cells."""

from typing import Any

from nntrainer_cli.engines.gpu.lowerings.axis import permuted
from nntrainer_cli.engines.gpu.lowerings.elementwise import dropout_arguments, get_noise_arguments
from nntrainer_cli.engines.gpu.routines import for_each, group_size, implements, power_of_two
from nntrainer_cli.engines.registry import temporary
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.recurrent import Delay, Recurrence, RecurrenceGradient, Zoneout
from nntrainer_cli.ops.recurrent_cells import EarlyResetGruCell, GruCell, LstmCell, RnnCell
from nntrainer_cli.ops.tensor import Tensor

_CELLS = {"RNN": RnnCell, "LSTM": LstmCell, "GRU": GruCell, "EARLY_RESET": EarlyResetGruCell}


def _sweep(
    device: Device, routine: str, kernel: Recurrence | RecurrenceGradient, units: int, tensors: dict[str, Any]
) -> Launch | None:
    cell, (samples, steps, width) = kernel.cell, tensors["sums"].shape
    if "softmax" in (cell.hidden, cell.gate):
        return None
    maximum = 512 if device.local_bytes and device.group_threads >= 1024 else 256
    threads = group_size(device, min(maximum, max(32, power_of_two(width))))
    return Launch(
        f"recurrent.{routine}",
        groups=samples,
        THREADS=threads,
        units=units,
        **{name: type(cell) is kind for name, kind in _CELLS.items()},
        GATE=f"{cell.gate}_value",
        GATE_DERIVATIVE=f"{cell.gate}_derivative_at_input",
        HIDDEN=f"{cell.hidden}_value",
        HIDDEN_DERIVATIVE=f"{cell.hidden}_derivative_at_input",
        WHOLE=units % 4 == 0,
        steps=steps,
        reverse=kernel.reverse,
        **tensors | dropout_arguments(kernel.dropout, samples * steps * units, tensors["step"]),
    )


@implements(Recurrence)
def _forward(device: Device, kernel: Recurrence, *given: Any) -> Launch | None:
    tensors = named("given w bias h0 c0 step h inner sums", given)
    units, width = tensors["w"].shape
    work = temporary(tensors["h"].shape[0], width + 2 * units)
    return _sweep(device, "forward", kernel, units, tensors | {"work": work})


@implements(RecurrenceGradient)
def _backward(device: Device, kernel: RecurrenceGradient, *given: Any) -> list[Launch] | None:
    tensors = named("dh dc sums inner w before c0 step da extra dh0 dc0", given)
    units, width = tensors["w"].shape
    transposed, work = temporary(width, units), temporary(tensors["da"].shape[0], 3 * units)
    turning = permuted(device, (1, 0), tensors["w"], transposed)
    sweep = _sweep(device, "backward", kernel, units, tensors | {"w": transposed, "work": work})
    return [turning, sweep] if turning and sweep else None


@implements(Delay)
def _delay(device: Device, kernel: Delay, h: Tensor, h0: Tensor | None, y: Tensor) -> Launch:
    sizes = named("samples steps units", h.shape)
    return for_each(
        device, h.size // h.shape[1], "delay.delay", reverse=kernel.reverse, h=h, h0=h0, y=y, **sizes
    )


@implements(Zoneout)
def _lower_zoneout(device: Device, kernel: Zoneout, *tensors: Any) -> Launch:
    arguments, (step, y) = named("current previous masks step y", tensors), tensors[3:]
    arguments |= get_noise_arguments(kernel.noise, y.size, step, kernel.rate)
    sizes = {"count": y.size, "width": y.shape[-1], "row": kernel.row}
    return for_each(device, y.size, "elementwise.zoneout", **sizes, **arguments)
