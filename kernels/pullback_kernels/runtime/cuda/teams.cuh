// A block seen as teams of `lanes` neighbouring threads, a power of two. `block_reduce` combines
// within each team; this combines the threads that have the same place in different teams.
#pragma once
#include "common.cuh"

namespace pb {

// Tells every thread the results for its lane. The whole block, of up to BLOCK, must call it.
template <class Op, int BLOCK = MAX_TEAM, class V, int N>
__device__ __forceinline__ Pack<V, N> across_teams(Pack<V, N> pack, int lanes) {
  __shared__ Pack<V, N> of_thread[BLOCK];
  for (int distance = WARP / 2; distance >= lanes; distance /= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      pack[i] = Op::combine(pack[i], __shfl_xor_sync(0xffffffffu, pack[i], distance));
    }
  }
  const int span = greatest(lanes, WARP), threads = blockDim.x;
  if (span == threads) return pack;
  of_thread[threadIdx.x] = pack;
  __syncthreads();
  int other = threadIdx.x & (span - 1);
  pack = of_thread[other];
#pragma unroll 1
  while ((other += span) < threads) {
    const Pack<V, N> more = of_thread[other];
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] = Op::combine(pack[i], more[i]);
  }
  __syncthreads();  // the next call reuses the array
  return pack;
}

}  // namespace pb
