// Softmax cross-entropy and its gradient.
//
// A team of `lanes` threads takes each row: one thread for a few classes, up to a block for a
// vocabulary. The maximum and the sum of exponentials come from a single read, the sum being
// rescaled whenever the maximum rises. The gradient reads the row once more, mostly from cache.
#include "common.cuh"
#include "faults.cuh"

constexpr int MIN_BLOCKS = sizeof(T) == 4 ? 2 : 1;

// softmax(x) = exp(x - peak) / total, over the logits met so far.
struct Softmax {
  T peak = pb::LOWEST<T>;  // finite, or meeting only masked classes would give -inf - (-inf)
  T total = 0;

  template <int N>
  __device__ void operator()(pb::Pack<T, N> pack, long long) {
    const T higher = pb::Max::combine(peak, pb::pack_reduce<pb::Max>(pack));
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] = exp(pack[i] - higher);
    total = total * exp(peak - higher) + pb::pack_reduce<pb::Sum>(pack);
    peak = higher;
  }
};

__device__ __forceinline__ Softmax softmax_of(const T* logits, const pb::RowTeam& team) {
  Softmax own;
  team.sweep(logits, own);
  const T peak = pb::block_reduce<pb::Max>(own.peak, team.lanes);
  const T rescaled = own.total * exp(own.peak - peak);
  return {peak, pb::block_reduce<pb::Sum>(rescaled, team.lanes)};
}

// Writes (softmax - one_hot) * dy, or 0 where dy is 0, whatever the logits.
struct GradientWriter {
  T* row;
  bool aligned_like_logits;
  long long label;
  T peak, share, dy;

  template <int N>
  __device__ void operator()(pb::Pack<T, N> pack, long long at) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const T slope = exp(pack[i] - peak) * share - T(at + i == label);
      pack[i] = dy == 0 ? T(0) : slope * dy;
    }
    if (aligned_like_logits) {
      pb::store(row + at, pack);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) row[at + i] = pack[i];
    }
  }
};

extern "C" __global__ void __launch_bounds__(pb::MAX_TEAM, MIN_BLOCKS)
    cross_entropy(const T* __restrict__ logits, const long long* __restrict__ labels,
                  T* __restrict__ losses, long long rows, long long classes, int lanes,
                  long long* flag, long long code) {
  const pb::RowTeam team(rows, classes, lanes);
  const Softmax softmax = softmax_of(logits, team);
  if (!team.leads) return;
  const long long label = labels[team.row];
  if (0 <= label && label < classes) {
    losses[team.row] = log(softmax.total) - (logits[team.start + label] - softmax.peak);
  } else {
    pb::report(flag, code, label, classes);
    losses[team.row] = pb::not_a_number<T>();
  }
}

extern "C" __global__ void __launch_bounds__(pb::MAX_TEAM, MIN_BLOCKS)
    cross_entropy_bp(const T* __restrict__ logits, const long long* __restrict__ labels,
                     const T* __restrict__ dy, T* __restrict__ dlogits, long long rows,
                     long long classes, int lanes) {
  const pb::RowTeam team(rows, classes, lanes);
  const Softmax softmax = softmax_of(logits, team);
  const bool aligned = pb::gap_to_aligned(logits) == pb::gap_to_aligned(dlogits);
  const GradientWriter writer{dlogits + team.start, aligned,           labels[team.row],
                              softmax.peak,         1 / softmax.total, dy[team.row]};
  team.sweep(logits, writer);
}
