// A block seen as teams of `lanes` neighbouring threads, a power of two. `block_reduce` combines
// within each team; this combines the threads that have the same place in different teams.
#pragma once
#include "common.cuh"

namespace pb {

// Tells every thread the result for its lane. The whole block must call it.
template <class Op, class V>
__device__ __forceinline__ V across_teams(V value, int lanes) {
  __shared__ V of_thread[MAX_TEAM];
  for (int distance = WARP / 2; distance >= lanes; distance /= 2) {
    value = Op::combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
  }
  const int span = greatest(lanes, WARP), threads = blockDim.x;
  if (span == threads) return value;
  of_thread[threadIdx.x] = value;
  __syncthreads();
  int other = threadIdx.x & (span - 1);
  value = of_thread[other];
#pragma unroll 1
  while ((other += span) < threads) value = Op::combine(value, of_thread[other]);
  __syncthreads();  // the next call reuses the array
  return value;
}

}  // namespace pb
