"""Where tensors live: memory and transfers for `cpu`, `cuda` and `cuda-sim`."""

import re

from pullback.devices.base import Device
from pullback.devices.cpu import Cpu
from pullback.errors import DeviceError
from pullback_kernels.runtime.locks import once

__all__ = ["CPU", "Device", "find"]

CPU = Cpu("cpu")


def find(device: str | Device) -> Device:
    """The device of this name. One that is not there is an error, never another device."""
    if isinstance(device, Device):
        return device
    if not isinstance(device, str) or not re.fullmatch(r"cpu|cuda-sim|cuda(:\d+)?", device):
        raise DeviceError(f'unknown device {device!r}: use "cpu", "cuda", "cuda:1" or "cuda-sim"')
    if device == "cpu":
        return CPU
    return _simulator() if device == "cuda-sim" else _gpu(int(device[5:] or 0))


@once
def _simulator() -> Device:
    from pullback.devices.cuda import Simulator

    return Simulator("cuda-sim")


@once
def _gpu(index: int) -> Device:
    from pullback.devices.cuda import Gpu

    return Gpu(f"cuda:{index}" if index else "cuda")
