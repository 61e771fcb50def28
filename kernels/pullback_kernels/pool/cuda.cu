// Max and average pooling of NHWC images, and their gradients.
//
// All are bound by memory. A thread makes N neighbouring channels of one output pixel, 16 bytes
// where the channels allow it, and neighbouring threads take neighbouring channels, then pixels.
// Windows that overlap meet in the cache, so there is no shared tile.
#include "common.cuh"

// Divides a number below 2^63 by a multiplication. With so little else to compute, real divisions
// would take longer than the memory traffic.
struct Divisor {
  long long value;
  unsigned long long multiplier;
  long long shift;

  __device__ __forceinline__ long long quotient(long long n) const {
    return (__umul64hi(n, multiplier) + n) >> shift;
  }

  // Takes the last digit off `n`, in this base.
  __device__ __forceinline__ long long pop(long long& n) const {
    const long long whole = n;
    n = quotient(whole);
    return whole - n * value;
  }
};

struct Span {
  int begin, end;
};

struct Axis {
  Divisor extent, positions, stride;
  long long size, padding;

  // The pixels in the window at a position.
  __device__ __forceinline__ Span pixels(long long position) const {
    const long long first = position * stride.value - padding;
    return {int(pb::greatest(first, 0)), int(pb::least(first + size, extent.value))};
  }

  // How many pixels the window at a position counts towards an average.
  __device__ __forceinline__ int counted(long long position, bool with_padding) const {
    const Span span = pixels(position);
    return with_padding ? int(size) : span.end - span.begin;
  }

  // The positions whose windows hold a pixel.
  __device__ __forceinline__ Span windows(long long pixel) const {
    const long long padded = pixel + padding;
    return {padded < size ? 0 : int(stride.quotient(padded - size) + 1),
            int(pb::least(stride.quotient(padded) + 1, positions.value))};
  }
};

struct Pool {
  Axis down, across;
  Divisor channels;
};

template <int N>
__device__ __forceinline__ void find_maxima(const T* x, T* y, long long* argmax, long long size,
                                            const Pool& pool) {
  const long long output = pb::global_thread() * N;
  if (output >= size) return;
  long long rest = output;
  const long long channel = pool.channels.pop(rest);
  const Span columns = pool.across.pixels(pool.across.positions.pop(rest));
  const Span rows = pool.down.pixels(pool.down.positions.pop(rest));
  const long long channels = pool.channels.value, pitch = pool.across.extent.value * channels;
  const T* image = x + rest * pool.down.extent.value * pitch;

  const long long corner = rows.begin * pitch + columns.begin * channels + channel;
  pb::Pack<T, N> best;
  pb::Pack<long long, N> where;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    best[i] = -pb::infinity<T>();
    where[i] = corner + i;
  }
  for (int row = rows.begin; row < rows.end; ++row) {
    long long at = corner + (row - rows.begin) * pitch;
#pragma unroll 2
    for (int column = columns.begin; column < columns.end; ++column, at += channels) {
      const pb::Pack<T, N> pixel = pb::load<N>(image + at);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        // The first NaN wins, or else the first of equal maxima.
        if (!(pixel[i] <= best[i]) && best[i] == best[i]) {
          best[i] = pixel[i];
          where[i] = at + i;
        }
      }
    }
  }
  pb::store(y + output, best);
  pb::store(argmax + output, where);
}

// A gather: each pixel asks the windows that hold it whether it won them. So there are no atomics,
// dx needs no clearing, and an argmax is only ever compared.
template <int N>
__device__ __forceinline__ void gather_wins(const T* dy, const long long* argmax, T* dx,
                                            long long size, const Pool& pool) {
  const long long output = pb::global_thread() * N;
  if (output >= size) return;
  long long rest = output;
  const long long channel = pool.channels.pop(rest);
  const Span columns = pool.across.windows(pool.across.extent.pop(rest));
  const Span rows = pool.down.windows(pool.down.extent.pop(rest));
  const long long channels = pool.channels.value, pitch = pool.across.positions.value * channels;
  const long long self =
      output - rest * pool.down.extent.value * pool.across.extent.value * channels;

  pb::Pack<T, N> total = {};
  for (int row = rows.begin; row < rows.end; ++row) {
    long long at =
        (rest * pool.down.positions.value + row) * pitch + columns.begin * channels + channel;
#pragma unroll 1
    for (int column = columns.begin; column < columns.end; ++column, at += channels) {
      const pb::Pack<long long, N> winner = pb::load<N>(argmax + at);
      const pb::Pack<T, N> gradient = pb::load<N>(dy + at);
#pragma unroll
      for (int i = 0; i < N; ++i) total[i] += winner[i] == self + i ? gradient[i] : T(0);
    }
  }
  pb::store(dx + output, total);
}

template <int N>
__device__ __forceinline__ void find_means(const T* x, T* y, long long size, const Pool& pool,
                                           bool with_padding) {
  const long long output = pb::global_thread() * N;
  if (output >= size) return;
  long long rest = output;
  const long long channel = pool.channels.pop(rest);
  const long long across = pool.across.positions.pop(rest), down = pool.down.positions.pop(rest);
  const Span columns = pool.across.pixels(across), rows = pool.down.pixels(down);
  const long long channels = pool.channels.value, pitch = pool.across.extent.value * channels;
  const T* image = x + rest * pool.down.extent.value * pitch + channel;

  pb::Pack<T, N> total = {};
  for (int row = rows.begin; row < rows.end; ++row) {
    pb::Pack<T, N> line = {};  // a sum of sums rounds less in a large window
#pragma unroll 2
    for (int column = columns.begin; column < columns.end; ++column) {
      const pb::Pack<T, N> pixel = pb::load<N>(image + row * pitch + column * channels);
#pragma unroll
      for (int i = 0; i < N; ++i) line[i] += pixel[i];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) total[i] += line[i];
  }
  const T count =
      T(pool.down.counted(down, with_padding)) * T(pool.across.counted(across, with_padding));
#pragma unroll
  for (int i = 0; i < N; ++i) total[i] /= count;
  pb::store(y + output, total);
}

// A gather too: each pixel takes its share of the windows that hold it.
template <int N>
__device__ __forceinline__ void gather_shares(const T* dy, T* dx, long long size, const Pool& pool,
                                              bool with_padding) {
  const long long output = pb::global_thread() * N;
  if (output >= size) return;
  long long rest = output;
  const long long channel = pool.channels.pop(rest);
  const Span columns = pool.across.windows(pool.across.extent.pop(rest));
  const Span rows = pool.down.windows(pool.down.extent.pop(rest));
  const long long channels = pool.channels.value, pitch = pool.across.positions.value * channels;
  const T* image = dy + rest * pool.down.positions.value * pitch + channel;

  pb::Pack<T, N> total = {};
  for (int row = rows.begin; row < rows.end; ++row) {
    const T height = pool.down.counted(row, with_padding);
#pragma unroll 1
    for (int column = columns.begin; column < columns.end; ++column) {
      const pb::Pack<T, N> gradient = pb::load<N>(image + row * pitch + column * channels);
      const T share = 1 / (height * pool.across.counted(column, with_padding));
#pragma unroll
      for (int i = 0; i < N; ++i) total[i] += gradient[i] * share;
    }
  }
  pb::store(dx + output, total);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    max_pool2d(const T* __restrict__ x, T* __restrict__ y, long long* __restrict__ argmax,
               long long size, Pool pool, int packed) {
  if (packed) {
    find_maxima<pb::PACK<T>>(x, y, argmax, size, pool);
  } else {
    find_maxima<1>(x, y, argmax, size, pool);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    max_pool2d_bp(const T* __restrict__ dy, const long long* __restrict__ argmax,
                  T* __restrict__ dx, long long size, Pool pool, int packed) {
  if (packed) {
    gather_wins<pb::PACK<T>>(dy, argmax, dx, size, pool);
  } else {
    gather_wins<1>(dy, argmax, dx, size, pool);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    avg_pool2d(const T* __restrict__ x, T* __restrict__ y, long long size, Pool pool, int packed,
               int with_padding) {
  if (packed) {
    find_means<pb::PACK<T>>(x, y, size, pool, with_padding);
  } else {
    find_means<1>(x, y, size, pool, with_padding);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    avg_pool2d_bp(const T* __restrict__ dy, T* __restrict__ dx, long long size, Pool pool,
                  int packed, int with_padding) {
  if (packed) {
    gather_shares<pb::PACK<T>>(dy, dx, size, pool, with_padding);
  } else {
    gather_shares<1>(dy, dx, size, pool, with_padding);
  }
}
