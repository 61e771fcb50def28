// Convolution of NHWC images with HWIO filters, and its two gradients, as implicit matrix products.
//
//   pass              rows                      depth                       columns
//   conv2d            output pixels             taps x input channels       output channels
//   conv2d_input_bp   input pixels of a phase   its taps x output channels  input channels
//   conv2d_filter_bp  taps x input channels     a slice of output pixels    output channels
//
// A pass only says where the entries of its matrices lie: the matrix of patches is never written.
// One main loop then serves all three. A block makes TILE_M x TILE_N of the product, and each of
// its threads keeps THREAD_M x THREAD_N of that in registers. The operands go through shared memory
// TILE_K deep, in two buffers, so the next step's loads are in flight during this step's arithmetic
// and a step needs one barrier. With PACKED, the loads are 16 bytes wide.
#include "common.cuh"

constexpr int PACK = pb::PACK<T>;

struct Axis {
  int extent, positions, size, stride, padding, dilation;
  int period;  // the least number of taps that spans a whole number of strides
};

struct Conv {
  int batch, groups;
  int inputs, outputs;  // channels of one group
  Axis down, across;
};

// ---- Matrices that are not laid out as matrices ----

// What a row, or a step in depth, adds to an entry's address and to its place in the image.
struct Place {
  long long offset;
  int y, x;
};

// An index whose entries are evenly spaced.
struct Line {
  using Cursor = long long;
  long long stride;

  __device__ Cursor seek(long long index) const { return index * stride; }
  __device__ void advance(Cursor& at, Cursor step) const { at += step; }
  __device__ Place place(Cursor at) const { return {at, 0, 0}; }
};

// An index of three digits, such as (image, row, column) or (tap row, tap column, channel). It
// advances by adding with carries, so only `seek` divides.
struct Box {
  struct Cursor {
    int high, middle, low;
  };
  int middles, lows;
  Place origin, per_high, per_middle, per_low;

  __device__ Cursor seek(long long index) const {
    // A phase can have no taps; its cursor still moves, but is never read through.
    const int middle_base = pb::greatest(middles, 1), low_base = pb::greatest(lows, 1);
    const long long rest = index / low_base, high = rest / middle_base;
    return {int(high), int(rest - high * middle_base), int(index - rest * low_base)};
  }

  __device__ void advance(Cursor& at, Cursor step) const {
    at = {at.high + step.high, at.middle + step.middle, at.low + step.low};
    if (at.low >= lows) at.low -= lows, ++at.middle;
    if (at.middle >= middles) at.middle -= middles, ++at.high;
  }

  __device__ Place place(Cursor at) const {
    return {origin.offset + at.high * per_high.offset + at.middle * per_middle.offset +
                at.low * per_low.offset,
            origin.y + at.high * per_high.y + at.middle * per_middle.y + at.low * per_low.y,
            origin.x + at.high * per_high.x + at.middle * per_middle.x + at.low * per_low.x};
  }
};

// The layout of a batch of images.
struct Images {
  int height, width;
  long long channels;

  __device__ Place move(int y, int x) const {
    return {(static_cast<long long>(y) * width + x) * channels, y, x};
  }

  // In every image, a grid of pixels that starts at (y, x) and has steps of (dy, dx).
  __device__ Box pixels(int rows, int columns, int y, int x, int dy, int dx) const {
    return {rows, columns, move(y, x), {height * channels * width, 0, 0}, move(dy, 0), move(0, dx)};
  }

  // A grid of taps with steps of (dy, dx), and `count` neighbouring channels under each.
  __device__ Box taps(int columns, int count, int dy, int dx) const {
    return {columns, count, {0, 0, 0}, move(dy, 0), move(0, dx), {1, 0, 0}};
  }
};

enum class Contiguous { SIDE, DEPTH };

// One factor of the product. Its side is the product's rows, or its columns. Entries that fall
// outside height x width are padding; the defaults suit a factor that has none.
template <class Side, class Depth, Contiguous ALONG>
struct Factor {
  using DepthCursor = typename Depth::Cursor;
  static constexpr bool DEEP = ALONG == Contiguous::DEPTH;
  const T* data;
  Side side;
  Depth depth;
  unsigned height = 1, width = 1;

  template <int N>
  __device__ pb::Pack<T, N> load(Place a, Place b, bool wanted) const {
    pb::Pack<T, N> pack = {};
    if (wanted && unsigned(a.y + b.y) < height && unsigned(a.x + b.x) < width) {
      pack = pb::load<N>(data + (a.offset + b.offset));
    }
    return pack;
  }

  // The places of first, first + step and so on. Those past `last` repeat an earlier one: their
  // results are dropped, so the main loop need not test for them.
  template <int N>
  __device__ void locate(Place (&places)[N], long long first, int step, long long last) const {
    auto at = side.seek(pb::least(first, last));
    const auto stride = side.seek(step);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i > 0 && first + i * step <= last) side.advance(at, stride);
      places[i] = side.place(at);
    }
  }
};

// out[row, column] = bias[column] + the sum over begin <= k < end of a[row, k] * b[column, k]
template <class A, class B, class Rows>
struct Product {
  A a;
  B b;
  long long rows;
  int columns;
  long long begin, end;
  T* out;
  Rows out_rows;
  const T* bias;

  __device__ long long row_offset(long long row) const {
    return out_rows.place(out_rows.seek(row)).offset;
  }
};

// ---- The three passes. Each gives the product of one group and one slice. ----

__device__ __forceinline__ Images input_of(const Conv& c) {
  return {c.down.extent, c.across.extent, static_cast<long long>(c.groups) * c.inputs};
}

__device__ __forceinline__ Images output_of(const Conv& c) {
  return {c.down.positions, c.across.positions, static_cast<long long>(c.groups) * c.outputs};
}

// Where each window starts in the input, and where its taps lie from there.
struct Patches {
  Box windows, taps;
  long long window_count, tap_count;

  __device__ explicit Patches(const Conv& c)
      : windows(input_of(c).pixels(c.down.positions, c.across.positions, -c.down.padding,
                                   -c.across.padding, c.down.stride, c.across.stride)),
        taps(input_of(c).taps(c.across.size, c.inputs, c.down.dilation, c.across.dilation)),
        window_count(static_cast<long long>(c.batch) * c.down.positions * c.across.positions),
        tap_count(static_cast<long long>(c.down.size) * c.across.size * c.inputs) {}
};

__device__ __forceinline__ auto forward(const T* x, const T* w, const T* bias, T* y, const Conv& c,
                                        int group) {
  using A = Factor<Box, Box, Contiguous::DEPTH>;
  using B = Factor<Line, Line, Contiguous::SIDE>;
  const Patches patches(c);
  const Line by_pixel{output_of(c).channels};
  const int first = group * c.outputs;
  const A a{x + group * c.inputs, patches.windows, patches.taps, unsigned(c.down.extent),
            unsigned(c.across.extent)};
  const B b{w + first, Line{1}, by_pixel};
  return Product<A, B, Line>{a,         b,        patches.window_count,
                             c.outputs, 0,        patches.tap_count,
                             y + first, by_pixel, bias ? bias + first : nullptr};
}

// The pixels first, first + stride and so on all lie under the same few taps. Taking each such
// phase as a dense convolution of its own spends no work on the zeros between strides.
struct Phase {
  int pixels;
  int first_tap, taps;  // the taps are `period` apart
  int position;         // of the window that has the first tap on the first pixel
  int shift;            // of that position, from one tap to the next

  __device__ Phase(const Axis& axis, int first) {
    const int padded = first + axis.padding, candidates = pb::least(axis.period, axis.size);
    first_tap = 0;
    while (first_tap < candidates && (padded - first_tap * axis.dilation) % axis.stride)
      ++first_tap;
    pixels = (axis.extent - first - 1) / axis.stride + 1;
    taps = first_tap < candidates ? (axis.size - first_tap - 1) / axis.period + 1 : 0;
    position = (padded - first_tap * axis.dilation) / axis.stride;
    shift = -(axis.dilation / (axis.stride / axis.period));
  }
};

__device__ __forceinline__ auto input_gradient(const T* dy, const T* w, T* dx, const Conv& c,
                                               int group, int phase) {
  using A = Factor<Box, Box, Contiguous::DEPTH>;
  using B = Factor<Line, Box, Contiguous::DEPTH>;
  const int phases_across = pb::least(c.across.stride, c.across.extent);
  const int y = phase / phases_across, x = phase % phases_across;
  const Phase down(c.down, y), across(c.across, x);
  const Images output = output_of(c);
  const A a{dy + group * c.outputs,
            output.pixels(down.pixels, across.pixels, down.position, across.position, 1, 1),
            output.taps(across.taps, c.outputs, down.shift, across.shift), unsigned(output.height),
            unsigned(output.width)};

  const long long per_tap = c.inputs * output.channels, per_tap_row = c.across.size * per_tap;
  const Box weights{across.taps,
                    c.outputs,
                    {down.first_tap * per_tap_row + across.first_tap * per_tap, 0, 0},
                    {c.down.period * per_tap_row, 0, 0},
                    {c.across.period * per_tap, 0, 0},
                    {1, 0, 0}};
  const B b{w + group * c.outputs, Line{output.channels}, weights};

  const Box pixels =
      input_of(c).pixels(down.pixels, across.pixels, y, x, c.down.stride, c.across.stride);
  const long long rows = static_cast<long long>(c.batch) * down.pixels * across.pixels;
  const long long depth = static_cast<long long>(down.taps) * across.taps * c.outputs;
  return Product<A, B, Box>{a, b, rows, c.inputs, 0, depth, dx + group * c.inputs, pixels, nullptr};
}

// The filter is small and the depth is long, so the depth is cut into slices, each with its own
// copy of dw. The launcher adds the copies up in a fixed order, where atomics would not.
__device__ __forceinline__ auto filter_gradient(const T* x, const T* dy, T* dw, const Conv& c,
                                                long long slice_depth, int group, int slice) {
  using A = Factor<Box, Box, Contiguous::SIDE>;
  using B = Factor<Line, Line, Contiguous::SIDE>;
  const Patches patches(c);
  const Line by_pixel{output_of(c).channels};
  const A a{x + group * c.inputs, patches.taps, patches.windows, unsigned(c.down.extent),
            unsigned(c.across.extent)};
  const B b{dy + group * c.outputs, Line{1}, by_pixel};
  const long long begin = slice * slice_depth;
  const long long end = pb::least(begin + slice_depth, patches.window_count);
  T* const copy = dw + by_pixel.seek(slice * patches.tap_count) + group * c.outputs;
  return Product<A, B, Line>{a,   b,    patches.tap_count, c.outputs, begin,
                             end, copy, by_pixel,          nullptr};
}

#ifndef THIN_GROUPS

// ---- The tiled product ----

// Widths are given in packs, so that doubles take no more registers than floats.
constexpr int TILE_N = TILE_PACKS * PACK, THREAD_N = THREAD_PACKS * PACK;
constexpr int THREADS_M = TILE_M / THREAD_M, THREADS_N = TILE_N / THREAD_N;
constexpr int THREADS = THREADS_M * THREADS_N;
constexpr long long NO_ROW = -1;
constexpr int BANK_ROW = 128 / sizeof(T);  // the values that span all banks of shared memory once

// Several blocks share a multiprocessor, so one computes while another waits. Loads of single
// values need more addresses than that leaves registers for.
constexpr int MIN_BLOCKS = PACKED && sizeof(T) == 4 ? BUSY_THREADS / THREADS : 1;

// Brings SIDE x TILE_K of a factor into shared memory as tile[k][side], through registers. A thread
// keeps one k and a few places on the side; neighbouring threads follow the contiguous direction.
template <class F, int SIDE>
struct Loader {
  static constexpr int WIDTH = PACKED ? PACK : 1;
  static constexpr int SIDE_WIDTH = F::DEEP ? 1 : WIDTH, DEPTH_WIDTH = F::DEEP ? WIDTH : 1;
  static constexpr int DEPTH_THREADS = TILE_K / DEPTH_WIDTH;
  static constexpr int SIDE_THREADS = pb::least(THREADS / DEPTH_THREADS, SIDE / SIDE_WIDTH);
  static constexpr int RUN = SIDE_THREADS * SIDE_WIDTH, LOADS = SIDE / RUN;
  // A warp writes to several k at once; the padding puts them in different banks.
  static constexpr int PITCH = SIDE + (F::DEEP ? PACK : LOADS > 1 ? RUN % BANK_ROW : 0);
  using Tile = T[TILE_K][PITCH];

  const F& factor;
  const bool active;  // a narrow tile has fewer packs than the block has threads
  const int k, side;
  const typename F::DepthCursor step;
  typename F::DepthCursor at;
  Place places[LOADS];
  pb::Pack<T, WIDTH> packs[LOADS];

  __device__ Loader(const F& factor, long long first, long long count, long long begin)
      : factor(factor),
        active(SIDE_THREADS * DEPTH_THREADS == THREADS ||
               threadIdx.x < SIDE_THREADS * DEPTH_THREADS),
        k((F::DEEP ? threadIdx.x % DEPTH_THREADS : threadIdx.x / SIDE_THREADS) * DEPTH_WIDTH),
        side((F::DEEP ? threadIdx.x / DEPTH_THREADS : threadIdx.x % SIDE_THREADS) * SIDE_WIDTH),
        step(factor.depth.seek(TILE_K)),
        at(factor.depth.seek(begin + k)) {
    factor.locate(places, first + side, RUN, count - SIDE_WIDTH);
  }

  // Starts the next step's loads. `left` is the depth that remains; zeros follow it.
  __device__ void fetch(long long left) {
    const Place depth = factor.depth.place(at);
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      packs[i] = factor.template load<WIDTH>(places[i], depth, active && k < left);
    }
    factor.depth.advance(at, step);
  }

  __device__ void deposit(Tile& tile) const {
    if (!active) return;
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      if constexpr (F::DEEP) {
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) tile[k + j][side + i * RUN] = packs[i][j];
      } else {
        pb::store(&tile[k][side + i * RUN], packs[i]);
      }
    }
  }
};

// A thread's part of the block's tile: all of the arithmetic, and the write. Its rows and columns
// come in packs that interleave with its neighbours', and a warp is 8 threads wide, so that each
// read of a tile takes one pass over the banks and each write fills a line of the cache.
struct Accumulator {
  static constexpr int WARP_N = pb::least(THREADS_N, 8);
  static constexpr int PACKS_M = THREAD_M / PACK, PACKS_N = THREAD_PACKS;

  const int m = threadIdx.x / WARP_N % THREADS_M;
  const int n = threadIdx.x / (WARP_N * THREADS_M) * WARP_N + threadIdx.x % WARP_N;
  pb::Pack<T> sums[THREAD_M][PACKS_N] = {};

  __device__ int row(int pack) const { return (pack * THREADS_M + m) * PACK; }
  __device__ int column(int pack) const { return (pack * THREADS_N + n) * PACK; }

  template <class TileA, class TileB>
  __device__ void add_product(const TileA& tile_a, const TileB& tile_b) {
#pragma unroll
    for (int k = 0; k < TILE_K; ++k) {
      pb::Pack<T> a[PACKS_M], b[PACKS_N];
#pragma unroll
      for (int i = 0; i < PACKS_M; ++i) a[i] = pb::load<PACK>(&tile_a[k][row(i)]);
#pragma unroll
      for (int j = 0; j < PACKS_N; ++j) b[j] = pb::load<PACK>(&tile_b[k][column(j)]);
#pragma unroll
      for (int i = 0; i < THREAD_M; ++i) {
#pragma unroll
        for (int j = 0; j < THREAD_N; ++j) {
          sums[i][j / PACK][j % PACK] += a[i / PACK][i % PACK] * b[j / PACK][j % PACK];
        }
      }
    }
  }

  template <class P>
  __device__ void add_bias(const P& product, int first_column) {
#pragma unroll
    for (int j = 0; j < THREAD_N; ++j) {
      const int at = first_column + column(j / PACK) + j % PACK;
      const T bias = at < product.columns ? product.bias[at] : T(0);
#pragma unroll
      for (int i = 0; i < THREAD_M; ++i) sums[i][j / PACK][j % PACK] += bias;
    }
  }

  template <class P>
  __device__ void write(const P& product, const long long* row_offsets, int first_column) const {
    const bool whole_packs = product.columns % PACK == 0;
#pragma unroll
    for (int i = 0; i < THREAD_M; ++i) {
      const long long offset = row_offsets[row(i / PACK) + i % PACK];
      if (offset == NO_ROW) return;
      T* const out = product.out + offset;
#pragma unroll
      for (int j = 0; j < PACKS_N; ++j) {
        const int at = first_column + column(j);
        if (whole_packs) {
          if (at < product.columns) pb::store(out + at, sums[i][j]);
        } else {
#pragma unroll
          for (int e = 0; e < PACK; ++e) {
            if (at + e < product.columns) out[at + e] = sums[i][j][e];
          }
        }
      }
    }
  }
};

// Blocks count through tiles of columns, groups, tiles of rows and slices, in that order, so those
// that run together read the same pixels.
template <class Describe>
__device__ __forceinline__ void multiply(int groups, long long rows, int columns,
                                         Describe describe) {
  const unsigned column_tiles = pb::ceil_div(columns, TILE_N);
  const unsigned row_tiles = pb::ceil_div(rows, TILE_M);
  const unsigned band = blockIdx.x / column_tiles / groups;
  const auto product = describe(blockIdx.x / column_tiles % groups, band / row_tiles);
  const long long first_row = static_cast<long long>(band % row_tiles) * TILE_M;
  const int first_column = blockIdx.x % column_tiles * TILE_N;
  if (first_row >= product.rows) return;  // some phases have fewer pixels than the first

  // Found once for the block, and kept out of the registers that the main loop needs.
  __shared__ long long row_offsets[TILE_M];
#pragma unroll 1
  for (int i = threadIdx.x; i < TILE_M; i += THREADS) {
    row_offsets[i] = first_row + i < product.rows ? product.row_offset(first_row + i) : NO_ROW;
  }

  using LoaderA = Loader<decltype(product.a), TILE_M>;
  using LoaderB = Loader<decltype(product.b), TILE_N>;
  __shared__ __align__(16) typename LoaderA::Tile tiles_a[2];
  __shared__ __align__(16) typename LoaderB::Tile tiles_b[2];
  LoaderA a(product.a, first_row, product.rows, product.begin);
  LoaderB b(product.b, first_column, product.columns, product.begin);
  Accumulator accumulator;

  long long left = product.end - product.begin;
  a.fetch(left);
  b.fetch(left);
  int buffer = 0;
#pragma unroll 1
  do {  // once even with no depth, for the barrier that `row_offsets` needs
    a.deposit(tiles_a[buffer]);
    b.deposit(tiles_b[buffer]);
    // Before the barrier, or the compiler saves registers by putting the loads off until late.
    left -= TILE_K;
    a.fetch(left);
    b.fetch(left);
    __syncthreads();
    accumulator.add_product(tiles_a[buffer], tiles_b[buffer]);
    buffer ^= 1;
  } while (left > 0);
  if (product.bias) accumulator.add_bias(product, first_column);
  accumulator.write(product, row_offsets, first_column);
}

#else

// ---- The product for thin groups ----

constexpr int MIN_BLOCKS = 1;

// A depthwise group has a column or two: nothing to reuse from a tile, and nothing contiguous. So
// here neighbouring threads take neighbouring groups, which are contiguous, and each makes THREAD_M
// rows of one column straight from global memory.
template <class Describe>
__device__ __forceinline__ void multiply(int groups, long long rows, int columns,
                                         Describe describe) {
  const int channels = groups * columns;
  const long long threads = pb::ceil_div(rows, THREAD_M) * channels;
  const unsigned blocks = pb::ceil_div(threads, THREADS);  // of one slice
  const long long thread = static_cast<long long>(blockIdx.x % blocks) * THREADS + threadIdx.x;
  const long long first_row = thread / channels * THREAD_M;
  const int channel = thread % channels, column = channel % columns;
  const auto product = describe(channel / columns, blockIdx.x / blocks);
  if (first_row >= product.rows) return;

  const auto& a = product.a;
  const auto& b = product.b;
  Place rows_a[THREAD_M];
  a.locate(rows_a, first_row, 1, product.rows - 1);
  const Place column_b = b.side.place(b.side.seek(column));
  const auto step_a = a.depth.seek(1);
  const auto step_b = b.depth.seek(1);
  auto at_a = a.depth.seek(product.begin);
  auto at_b = b.depth.seek(product.begin);
  T sums[THREAD_M] = {};
#pragma unroll 2
  for (long long k = product.begin; k < product.end; ++k) {
    const T weight = b.template load<1>(column_b, b.depth.place(at_b), true)[0];
#pragma unroll
    for (int i = 0; i < THREAD_M; ++i) {
      sums[i] += a.template load<1>(rows_a[i], a.depth.place(at_a), true)[0] * weight;
    }
    a.depth.advance(at_a, step_a);
    b.depth.advance(at_b, step_b);
  }
  const T bias = product.bias ? product.bias[column] : T(0);
#pragma unroll
  for (int i = 0; i < THREAD_M; ++i) {
    if (first_row + i >= product.rows) return;
    product.out[product.row_offset(first_row + i) + column] = sums[i] + bias;
  }
}

#endif

// `rows` is the most that any slice has. The pointers are not __restrict__ on purpose: that would
// let the main loop's loads sink below its barrier.

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    conv2d(const T* x, const T* w, const T* bias, T* y, Conv conv, long long rows) {
  multiply(conv.groups, rows, conv.outputs,
           [&](int group, int) { return forward(x, w, bias, y, conv, group); });
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    conv2d_input_bp(const T* dy, const T* w, T* dx, Conv conv, long long rows) {
  multiply(conv.groups, rows, conv.inputs,
           [&](int group, int phase) { return input_gradient(dy, w, dx, conv, group, phase); });
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    conv2d_filter_bp(const T* x, const T* dy, T* dw, Conv conv, long long rows,
                     long long slice_depth) {
  multiply(conv.groups, rows, conv.outputs, [&](int group, int slice) {
    return filter_gradient(x, dy, dw, conv, slice_depth, group, slice);
  });
}
