"""cuFFT's transforms, served by NumPy."""

import ctypes
import math
from typing import NamedTuple

import numpy as np

from on_host.driver import Array, enqueue, view
from on_host.library import Dtype, Handle, Int, Pointer, handle_of, host, serves

FORWARD = -1
TYPES = {letter: np.dtype(code) for letter, code in zip("RDCZ", "fdFD", strict=True)}


class Layout(NamedTuple):
    """How the data of a transform lies within a larger array. The distances are in elements."""

    whole: list[int]
    step: int
    distance: int  # to the next transform


class Plan(Handle):
    lengths: list[int]
    batch: int
    layouts: tuple[Layout | None, Layout | None] = None, None


@serves("cufftCreate")
def create(result: Pointer) -> None:
    host(result, np.int32)[0] = Plan().number


@serves("cufftSetAutoAllocation", "cufftSetWorkArea")
def ignore() -> None:
    pass


@serves("cufftSetStream")
def set_stream(plan: Int, stream: Pointer) -> None:
    handle_of(plan, Plan).stream = stream


@serves("cufftMakePlan1d")
def make_plan(number: Int, length: Int, kind: Int, batch: Int, work_size: Pointer) -> None:
    plan = handle_of(number, Plan)
    plan.lengths, plan.batch = [length], batch
    host(work_size, np.intp)[0] = 0


@serves("cufftMakePlanMany")
def make_plan_of_many_axes(
    number: Int, rank: Int, lengths: Pointer, source: Pointer, source_step: Int,
    source_distance: Int, target: Pointer, target_step: Int, target_distance: Int, kind: Int,
    batch: Int, work_size: Pointer,
) -> None:  # fmt: skip
    def ints(address: int) -> list[int]:
        return list((ctypes.c_int * rank).from_address(address))

    plan = handle_of(number, Plan)
    plan.lengths, plan.batch = ints(lengths), batch
    plan.layouts = (
        Layout(ints(source), source_step, source_distance) if source else None,
        Layout(ints(target), target_step, target_distance) if target else None,
    )
    host(work_size, np.intp)[0] = 0


def _serve(kind: str) -> None:
    given, made = TYPES[kind[0]], TYPES[kind[2]]

    @serves(f"cufftExec{kind}")
    def execute(number: Int, source: Pointer, target: Pointer, direction: Int) -> None:
        plan = handle_of(number, Plan)
        lengths, axes = plan.lengths, range(1, 1 + len(plan.lengths))

        def data(address: int, dtype: Dtype, layout: Layout | None) -> Array:
            halved = dtype.kind == "c" and given != made
            shape = [*lengths[:-1], lengths[-1] // 2 + 1 if halved else lengths[-1]]
            whole, step, distance = layout or (shape, 1, math.prod(shape))
            steps = (step * math.prod(whole[axis:]) for axis in axes)
            return view(address, dtype, (plan.batch, *shape), (distance, *steps))

        @enqueue(plan.stream)
        def transform() -> None:
            x, y = data(source, given, plan.layouts[0]), data(target, made, plan.layouts[1])
            if given.kind == "f":
                y[...] = np.fft.rfftn(x, axes=axes)
            elif made.kind == "f":
                values, x[...] = x.copy(), np.nan  # cuFFT may overwrite this input
                y[...] = np.fft.irfftn(values, lengths, axes, "forward")
            elif direction == FORWARD:
                y[...] = np.fft.fftn(x, axes=axes)
            else:
                y[...] = np.fft.ifftn(x, axes=axes, norm="forward")


for _kind in "C2C", "R2C", "C2R", "Z2Z", "D2Z", "Z2D":
    _serve(_kind)
