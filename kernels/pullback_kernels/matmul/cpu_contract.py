"""Runs the plan of a contraction.

For each block of depth, a job packs its part of B into panels in its thread's scratch, where they
stay in the second-level cache, and sweeps tiles over its rows. Tasks share nothing, so a whole
product or convolution is one launch with no barrier.
"""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from pullback_kernels.elementwise.cpu_epilogue import Epilogue
from pullback_kernels.matmul.contraction import MOST_DEPTH, MOST_ROWS, Job, Plan
from pullback_kernels.reduce import cpu as reduce
from pullback_kernels.runtime.cpu import host, simd
from pullback_kernels.runtime.cpu.jit import helper
from pullback_kernels.runtime.cpu.kernel import specialized
from pullback_kernels.runtime.cpu.launches import workspace
from pullback_kernels.runtime.cpu.pointers import address_of, gather, load, prefetch, recast, store
from pullback_kernels.runtime.cpu.pool import call_address

ROW_AXES = len(Job._fields)
DEPTH_AXES = ROW_AXES + 9
JOB_WORDS = DEPTH_AXES + 9
DEPTH_TABLE = MOST_DEPTH + 32


def contract(
    plan: Plan,
    a: NDArray[Any],
    b: NDArray[Any],
    bias: NDArray[Any] | None,
    c: NDArray[Any],
    then: Epilogue | None = None,
) -> None:
    out = c if plan.partials == 1 else workspace((plan.partials, c.size), c.dtype)
    inside = then is not None and plan.partials == 1 and len(plan.jobs) == len(plan.starts) - 1
    _contract(host.lanes(c.itemsize))(
        len(plan.starts) - 1,
        *(plan.jobs, plan.starts, plan.batches, plan.column_stride),
        *(a, b, int(bias is not None), c if bias is None else bias, out),
        *(then.native() if then and inside else (0, [])),
    )
    if out is not c:
        reduce.sum(out, c, axes=(0,), keepdims=False)
    if then and not inside:
        then.run_alone()


@helper
def _finish(epilogue: int, words: Any, start: int, offsets: Any, rows: int, columns: int) -> None:
    """Runs the epilogue on these rows of C, with one call for each run of adjoining rows."""
    first = offsets[0]
    for row in range(rows):
        end = offsets[row] + columns
        if row + 1 == rows or offsets[row + 1] != end:
            call_address(epilogue, start + first, start + end, words)
            first = offsets[row + 1]


@helper
def _list_offsets(axes: Any, first: int, count: int, in_a: Any, in_other: Any) -> None:
    """The offsets of `count` points of three nested axes, from the `first` on."""
    middle, inner = axes[3], axes[6]
    if count <= 0:
        return
    i, j, k = first // inner // middle, first // inner % middle, first % inner
    for point in range(count):
        in_a[point] = i * axes[1] + j * axes[4] + k * axes[7]
        in_other[point] = i * axes[2] + j * axes[5] + k * axes[8]
        k += 1
        if k == inner:
            j, k = j + 1, 0
            if j == middle:
                i, j = i + 1, 0


@simd.primitive
def _copy_transposed(source: Any, source_step: Any, target: Any, step: Any, lanes: int) -> None:
    rows = [load(source + source_step * i, lanes) for i in range(lanes)]
    for i, row in enumerate(simd.transposed(rows)):
        store(target + step * i, row)


@specialized
def _contract(lanes: int) -> Callable[..., None]:
    @helper
    def pack(
        b: Any, offsets: Any, depth: int, stride: int, columns: int, width: int, panel: Any
    ) -> None:
        """Copies (depth, columns) of B into a panel `width` wide, filled up with zeros."""
        if stride == 1:
            for k in range(depth):
                for j in range(0, width, lanes):
                    store(panel + k * width + j, load(b + offsets[k] + j, lanes, columns - j))
            return
        for j in range(0, width, lanes):
            k = 0
            while k < depth:
                source, target = b + offsets[k] + j * stride, panel + k * width + j
                square = j + lanes <= columns and k + lanes <= depth
                if square and offsets[k + lanes - 1] - offsets[k] == lanes - 1:
                    _copy_transposed(source, stride, target, width, lanes)
                    k += lanes
                else:
                    store(target, gather(source, stride, lanes, columns - j))
                    k += 1

    def contract(
        task: int,
        scratch: Any,
        jobs: Any,
        starts: Any,
        batches: Any,
        stride: int,
        a: Any,
        b: Any,
        has_bias: int,
        bias: Any,
        c: Any,
        epilogue: int,
        words: Any,
    ) -> None:
        a_rows = recast(scratch, jobs)
        c_rows = a_rows + MOST_ROWS
        a_depths = c_rows + MOST_ROWS
        b_depths = a_depths + DEPTH_TABLE
        bias_rows = b_depths + DEPTH_TABLE
        panels = recast(bias_rows + 16, b)
        for i in range(16):
            bias_rows[i] = 0

        for number in range(starts[task], starts[task + 1]):
            w = jobs + number * JOB_WORDS
            job = Job(
                w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8],
                w[9], w[10], w[11], w[12], w[13], w[14], w[15], w[16], w[17],
            )  # fmt: skip
            rows, width = job.end_row - job.first_row, job.tile_columns
            _list_offsets(w + ROW_AXES, job.first_row, rows, a_rows, c_rows)
            streams = rows if w[DEPTH_AXES + 7] == 1 else 0  # rows that lie along the depth
            first = job.first_depth
            while True:  # at least once, since an empty sum is still written
                depth = min(job.depth_block, job.end_depth - first)
                _list_offsets(w + DEPTH_AXES, first, depth, a_depths, b_depths)
                adds = job.adds != 0 or first > job.first_depth
                for batch in range(job.first_batch, job.end_batch):
                    shifts = batches + 4 * batch
                    left = a + job.a + shifts[0]
                    right = b + job.b + shifts[1] + job.first_column * stride
                    out = c + job.c + shifts[2] + job.first_column
                    if not job.unpacked_step:
                        for j in range(0, job.columns, width):
                            panel = panels + j * depth
                            source = right + j * stride
                            pack(source, b_depths, depth, stride, job.columns - j, width, panel)
                    for i in range(0, rows, job.tile_rows):
                        tile = job.tile if i + job.tile_rows <= rows else job.last_tile
                        # The hardware cannot foresee where the next tile's rows begin and end.
                        for row in range(i + job.tile_rows, min(i + 2 * job.tile_rows, streams)):
                            for line in range(0, 2 * lanes, lanes):
                                prefetch(left + a_rows[row] + a_depths[0] + line, 2)
                                prefetch(left + (a_rows[row] + a_depths[depth - 1] - line), 2)
                        for j in range(0, job.columns, width):
                            panel, step = panels + j * depth, width
                            if job.unpacked_step:
                                panel, step = right + b_depths[0] + j, job.unpacked_step
                            start, start_rows = 0, bias_rows
                            if adds:
                                start, start_rows = address_of(out + j), c_rows + i
                            elif has_bias:
                                start = address_of(bias + (shifts[3] + job.first_column + j))
                            call_address(
                                tile, left, a_rows + i, a_depths, depth, panel, step,
                                out + j, c_rows + i, job.columns - j, start, start_rows,
                            )  # fmt: skip
                        if epilogue and first + depth == job.end_depth:
                            place = job.c + shifts[2] + job.first_column
                            height = min(job.tile_rows, rows - i)
                            _finish(epilogue, words, place, c_rows + i, height, job.columns)
                first += job.depth_block
                if first >= job.end_depth:
                    break

    return contract
