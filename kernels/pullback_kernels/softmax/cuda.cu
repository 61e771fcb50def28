// Softmax, log-softmax and their gradients, along the middle axis of (outer, length, inner).
//
// Several threads share each line, reduce it, and then read it once more, mostly from cache, to
// write the result. Where the line is a row, they are neighbours and move 16 bytes at a time.
// Otherwise neighbours take neighbouring lines, and the teams of a block share the length.
#include "online.cuh"
#include "teams.cuh"

constexpr int MIN_BLOCKS = sizeof(T) == 4 ? 2 : 1;

// This thread's part of its line: N values at each of first, first + step, ... before end.
template <int N>
struct Line {
  long long first, step, end;
  int lanes;
  bool is_row;

  __device__ __forceinline__ Line(long long outer, long long length, long long inner, int lanes)
      : lanes(lanes), is_row(inner == 1) {
    if (is_row) {
      const pb::RowTeam team(outer, length, lanes);
      first = team.start + team.lane * N;
      step = lanes * N;
      end = team.start + team.length;
    } else {
      const long long line = static_cast<long long>(blockIdx.x) * lanes + threadIdx.x % lanes;
      const long long start = line / inner * length * inner + line % inner;
      first = start + threadIdx.x / lanes * inner;
      step = blockDim.x / lanes * inner;
      end = line < outer * inner ? start + length * inner : 0;
    }
  }

  template <class Op>
  __device__ __forceinline__ T reduce(T value) const {
    return is_row ? pb::block_reduce<Op>(value, lanes) : pb::across_teams<Op>(value, lanes);
  }
};

__device__ __forceinline__ T strong_multiply(T a, T b) { return a == 0 || b == 0 ? T(0) : a * b; }

template <int N>
__device__ __forceinline__ void forward(const T* __restrict__ x, T* __restrict__ y, Line<N> line) {
  Softmax own;
#pragma unroll 4
  for (long long at = line.first; at < line.end; at += line.step) own.include(pb::load<N>(x + at));
  const T peak = line.template reduce<pb::Max>(own.peak);
  const T sum = line.template reduce<pb::Sum>(own.total * exp(own.peak - peak));
  const T total = sum == 0 ? T(1) : sum;  // a line that is all masked
  const T norm = LOG ? log(total) : 1 / total;
#pragma unroll 4
  for (long long at = line.first; at < line.end; at += line.step) {
    pb::Pack<T, N> pack = pb::load<N>(x + at);
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] = LOG ? pack[i] - peak - norm : exp(pack[i] - peak) * norm;
    pb::store(y + at, pack);
  }
}

template <int N>
__device__ __forceinline__ void backward(const T* __restrict__ y, const T* __restrict__ dy,
                                         T* __restrict__ dx, Line<N> line) {
  pb::Pack<T, N> sums = {};
#pragma unroll 4
  for (long long at = line.first; at < line.end; at += line.step) {
    const pb::Pack<T, N> given = pb::load<N>(dy + at), out = LOG ? given : pb::load<N>(y + at);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += LOG ? given[i] : strong_multiply(out[i], given[i]);
  }
  const T total = line.template reduce<pb::Sum>(pb::pack_reduce<pb::Sum>(sums));
#pragma unroll 4
  for (long long at = line.first; at < line.end; at += line.step) {
    const pb::Pack<T, N> out = pb::load<N>(y + at);
    pb::Pack<T, N> pack = pb::load<N>(dy + at);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      pack[i] = LOG ? pack[i] - strong_multiply(exp(out[i]), total)
                    : strong_multiply(out[i], pack[i] - total);
    }
    pb::store(dx + at, pack);
  }
}

extern "C" __global__ void __launch_bounds__(pb::MAX_TEAM, MIN_BLOCKS)
    softmax(const T* __restrict__ x, T* __restrict__ y, long long outer, long long length,
            long long inner, int lanes, int packed) {
  if (packed) {
    forward(x, y, Line<pb::PACK<T>>(outer, length, 1, lanes));
  } else {
    forward(x, y, Line<1>(outer, length, inner, lanes));
  }
}

extern "C" __global__ void __launch_bounds__(pb::MAX_TEAM, MIN_BLOCKS)
    softmax_bp(const T* __restrict__ y, const T* __restrict__ dy, T* __restrict__ dx,
               long long outer, long long length, long long inner, int lanes, int packed) {
  if (packed) {
    backward(y, dy, dx, Line<pb::PACK<T>>(outer, length, 1, lanes));
  } else {
    backward(y, dy, dx, Line<1>(outer, length, inner, lanes));
  }
}
