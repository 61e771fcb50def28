"""Each step is one cuBLAS product and one kernel of cuda.cu."""

from pathlib import Path

from pullback_kernels.lstm.reference import order
from pullback_kernels.matmul.cuda import matmul
from pullback_kernels.runtime.arrays import Array, namespace
from pullback_kernels.runtime.cuda import CudaKernel, strided
from pullback_kernels.runtime.cuda.common import THREADS, ceil_div

SOURCE = Path(__file__).with_name("cuda.cu")
FORWARD = CudaKernel(SOURCE, "lstm_cell", THREADS=THREADS)
BACKWARD = CudaKernel(SOURCE, "lstm_cell_bp", THREADS=THREADS)


def lstm(
    z: Array, wh: Array, h: Array, c: Array, *rest: Array, reverse: bool, precision: str = "full"
) -> None:
    *mask, hiddens, cells, gates = rest
    cell = FORWARD[ceil_div(h.size, THREADS), THREADS]
    for t in order(len(z), reverse):
        new_h, new_c, now = hiddens[t], cells[t], gates[t]
        matmul(h, wh, now, precision=precision)
        cell(z[t], h, c, mask[0][t] if mask else None, new_h, new_c, now, h.size, h.shape[1])
        h, c = new_h, new_c


def lstm_bp(
    dhiddens: Array,
    dcells: Array,
    dgates: Array,
    *rest: Array,
    reverse: bool,
    precision: str = "full",
) -> None:
    *saved, dz, dh0, dc0 = rest
    xp = namespace(dz)
    wh, cells, gates, c0, *mask = map(xp.ascontiguousarray, saved)
    incoming = [_with_stride(gradient) for gradient in (dhiddens, dcells, dgates)]
    cell = BACKWARD[ceil_div(c0.size, THREADS), THREADS]
    product, transposed = xp.empty(c0.shape, c0.dtype), wh.T
    times = order(len(dz), reverse)
    for t in times[::-1]:
        cell(
            *(word for array, stride in incoming for word in (strided(array[t]), stride)),
            None if t == times[-1] else product,
            c0 if t == times[0] else cells[t - times.step],
            *(cells[t], gates[t], mask[0][t] if mask else None),
            *(dz[t], dh0, dc0, c0.size, c0.shape[1]),
        )
        matmul(dz[t], transposed, product, precision=precision)
    dh0 += product


def _with_stride(gradient: Array) -> tuple[Array, int]:
    """The gradient of an unused output is a broadcast zero, which is read where it lies."""
    if any(gradient.strides):
        return namespace(gradient).ascontiguousarray(gradient), 1
    return gradient, 0
