// The device's side of runtime/faults.py.
#pragma once

namespace pb {

// Records a fault, unless the flag holds one already. `flag` and `code` come from `Check.arm`.
__device__ inline void report(long long* flag, long long code, long long value, long long limit) {
  if (atomicCAS(reinterpret_cast<unsigned long long*>(flag), 0ull,
                static_cast<unsigned long long>(code)) == 0ull) {
    flag[1] = value;
    flag[2] = limit;
  }
}

}  // namespace pb
