"""Tensors to and from other libraries and processes: DLPack, pickling and copies."""

from typing import Any

from pullback.core import convert
from pullback.core.interpreter import top
from pullback.core.tensor import Operand, Tensor
from pullback.core.variable import Variable
from pullback.devices import CPU
from pullback.ops.creation import DeviceLike, asarray, identity_op

_DLPACK_HOST = (1, 0)


def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A tensor that shares the memory of x where it can, unless `copy` is True.

    Changing x later then changes the tensor, at the caller's risk.
    """
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"from_dlpack: a {type(x).__name__} has no __dlpack__ method")
    if not copy:
        try:
            # Host memory stays on the host, whatever the default device.
            home = CPU if x.__dlpack_device__() == _DLPACK_HOST and type(x) is not Tensor else None
            return asarray(x, device=device or home, copy=False)
        except ValueError:
            if copy is False:
                raise
    return asarray(x, device=device, copy=copy)


def dlpack_device(x: Operand, /) -> tuple[int, int]:
    if x.device in ("cpu", "cuda-sim"):
        return _DLPACK_HOST
    return top().concrete(x._tensor(), None)._data.__dlpack_device__()


def dlpack(
    x: Operand,
    /,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """A capsule over the memory of x. CuPy makes the consumer's stream wait for ours."""
    data = top().concrete(x._tensor(), "DLPack export")._data
    if x.device == "cuda-sim":
        if copy is False:
            raise BufferError("__dlpack__: the memory of cuda-sim cannot be shared")
        data = x.device.to_host(data)
    elif x.device is CPU and copy is None and min(data.strides, default=0) < 0:
        data = data.copy()  # PyTorch aborts on a negative stride
    elif x.device is CPU and copy is None and not (max_version or data.flags.writeable):
        data = data.copy()  # the old protocol cannot say "read only"
    with x.device.active():
        return data.__dlpack__(
            stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
        )


def pickled(x: Operand) -> tuple[Any, ...]:
    """Values travel by way of the host, and arrive under a new id."""
    if isinstance(x, Variable):
        return type(x), (x.numpy(), str(x.device), x.name)
    return convert.asarray, (x._to_host("pickling"), None, str(x.device))


def copied(x: Operand, memo: Any = None) -> Operand:
    """A variable's copy is a new variable. Gradients pass through a tensor's."""
    return type(x)(x, name=x.name) if isinstance(x, Variable) else identity_op(x)
