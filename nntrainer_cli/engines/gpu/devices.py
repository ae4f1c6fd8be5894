"""The devices of this machine, and the choice of one."""

import importlib
from types import ModuleType

from nntrainer_cli.config.values import format_size
from nntrainer_cli.engines.target import Device
from nntrainer_cli.errors import InputError

#: By engine, the preferred one first.
API_NAMES = {"opencl": "OpenCL"}


def import_driver(engine: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.drivers.{engine}")


def list_devices(engine: str) -> list[Device]:
    """Raises NoDeviceError if there are none."""
    return list(import_driver(engine).list_devices())


def format_device(device: Device) -> str:
    return f"{device.number}: {device.name} ({format_size(device.memory_bytes)})"


def find_device(engine: str, name: str | None) -> Device:
    """By its number, its name or a part of that, in any letter case. Without a name, the first."""
    found, api = list_devices(engine), API_NAMES[engine]
    if name is None:
        return found[0]
    requested = name.strip().casefold()
    matches = [device for device in found if requested in (str(device.number), device.name.casefold())]
    if not (matches or (requested.isdecimal() and len(requested) < 3)):
        matches = [device for device in found if requested in device.name.casefold()]
    if len(matches) != 1:
        problem = f"{len(matches)} {api} devices match" if matches else f"no {api} device matches"
        choices = "; ".join(map(format_device, matches or found))
        raise InputError(f"{problem} '{name}'; give the number or the name of one of these: {choices}")
    return matches[0]
