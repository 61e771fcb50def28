"""A fault on a device is kept there, and raised by the next read on the host."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pullback import devices
from pullback_kernels.runtime import faults, sim
from pullback_kernels.runtime.cuda import CudaKernel

BAD_ROW = faults.Check("take: row {value} is out of range for {limit} rows")
BAD_LABEL = faults.Check("loss: label {value} of {limit}")
CHECK_LABELS = CudaKernel(
    """#include "faults.cuh"
    extern "C" __global__ void check(const int* labels, long long* flag, long long code) {
      if (labels[threadIdx.x] >= 10) pb::report(flag, code, labels[threadIdx.x], 10);
    }""",
    "check",
)


def test_numpy_raises_at_once():
    indices = np.array([[0, -3], [2, 1]])
    assert BAD_ROW.clamp(indices, -3, 3) is indices
    assert BAD_ROW.clamp(indices[:0], 0, 0).size == 0
    with pytest.raises(IndexError, match=r"^take: row -3 is out of range for 3 rows$"):
        BAD_ROW.clamp(indices, 0, 3)
    with pytest.raises(IndexError, match="row 2 is out of range for 2 rows"):
        BAD_ROW.clamp(indices, -3, 2)
    assert faults.pending(indices) is None


def test_a_device_clips_and_reports_the_first_fault_once(gpu_xp):
    indices, transfers = gpu_xp.asarray([[1, 7], [-9, 2]], "int8"), sim.transfers
    clipped = BAD_ROW.clamp(indices, -3, 3)
    BAD_LABEL.clamp(indices, 0, 1)
    assert sim.transfers == transfers
    assert clipped.dtype == indices.dtype and clipped.tolist() == [[1, 2], [-3, 2]]
    assert faults.pending(indices).shape == () and faults.pending(indices) != 0
    assert faults.pending(np.zeros(1)) is None
    faults.raise_pending(np.zeros(1))

    with pytest.raises(IndexError, match="row 7 is out of range for 3 rows"):
        faults.raise_pending(indices)
    assert faults.pending(indices) is None
    BAD_ROW.clamp(indices, -200, 200)
    assert faults.pending(indices) == 0
    faults.raise_pending(indices)


def test_nothing_is_read_when_nothing_is_armed(gpu_xp):
    x = gpu_xp.zeros(1)
    faults.raise_pending(x)
    transfers = sim.transfers
    faults.raise_pending(x)
    assert sim.transfers == transfers and faults.pending(x) is None


def test_a_read_by_another_thread_before_the_launch_does_not_lose_the_fault(gpu_xp):
    labels = gpu_xp.asarray([3, 12], "int32")
    flag_and_code = BAD_LABEL.arm(labels)
    with ThreadPoolExecutor(1) as other:
        other.submit(faults.raise_pending, labels).result()
    CHECK_LABELS[1, 2](labels, *flag_and_code)
    assert faults.pending(labels) is not None
    with pytest.raises(IndexError, match="label 12"):
        faults.raise_pending(labels)


def test_the_fault_of_a_thread_that_has_ended_is_raised_once(gpu_xp):
    labels = gpu_xp.asarray([3, 12])

    def clamp():
        with devices.holding(labels).active():
            BAD_LABEL.clamp(labels, 0, 10)

    with ThreadPoolExecutor(1) as other:
        other.submit(clamp).result()
    with pytest.raises(IndexError, match="label 12"):
        faults.raise_pending(labels)
    assert faults.pending(labels) is None


def test_a_kernel_reports(gpu_xp):
    for labels in ([1, 2], [3, 12], [40, 5]):
        labels = gpu_xp.asarray(labels, "int32")
        CHECK_LABELS[1, 2](labels, *BAD_LABEL.arm(labels))
    with pytest.raises(IndexError, match=r"^loss: label 12 of 10$"):
        faults.raise_pending(labels)
