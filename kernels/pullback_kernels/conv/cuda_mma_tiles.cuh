// A factor's way to the tensor cores: from global memory into a tile, and from there to fragments.
//
// Everything moves in chunks of 16 bytes. A tile is 128 bytes deep and lies in shared memory as the
// factor does in global memory, so `cp.async` can fill it. The chunks of each row are permuted by
// an exclusive or, so that neither the copies nor the loads of fragments meet in a bank.
#pragma once
#include "cuda_passes.cuh"
#include "mma.cuh"

constexpr int CHUNK_BYTES = 16, CHUNK = CHUNK_BYTES / sizeof(Element);
constexpr int BANK_CHUNKS = 8;  // span all banks of shared memory once
constexpr int TILE_K = BANK_CHUNKS * CHUNK, STEPS = TILE_K / FORMAT::K;
constexpr bool IS_TF32 = sizeof(Element) == 4;

template <bool DEEP, int SIDE>
struct Swizzle {
  static constexpr int CHUNKS = DEEP ? BANK_CHUNKS : SIDE / CHUNK;  // in a row
  static constexpr int ROW_BYTES = CHUNKS * CHUNK_BYTES, BYTES = SIDE * TILE_K * sizeof(Element);
  // `ldmatrix` cannot transpose 32-bit values, so each lane loads its own: 4 rows of 2 chunks.
  static constexpr bool BY_VALUE = IS_TF32 && !DEEP;
  static constexpr int PERIOD = BY_VALUE ? 4 : 8;  // in rows

  static __device__ int offset(int row, int chunk) {
    const int twist = row % PERIOD * pb::least(CHUNKS, BANK_CHUNKS) / PERIOD;
    return row * ROW_BYTES + (chunk ^ twist) * CHUNK_BYTES;
  }
};

// The places on a tile's side. Those past the factor's end lie outside every image.
template <class Side, int SIDE>
struct SidePlaces;

constexpr int OUTSIDE = -(1 << 30);

template <int SIDE>
struct SidePlaces<Line, SIDE> {
  long long first, stride;
  int count;

  __device__ SidePlaces(const Line& side, long long first, long long end)
      : first(first), stride(side.stride), count(pb::least(end - first, SIDE)) {}
  __device__ Place operator[](int i) const {
    return {(first + i) * stride, i < count ? 0 : OUTSIDE, 0};
  }
};

// These take divisions to find and too many registers to keep. They are ready after a barrier.
template <int SIDE>
struct SidePlaces<Box, SIDE> {
  const Place* places;

  __device__ SidePlaces(const Box& side, long long first, long long end) {
    __shared__ __align__(16) Place table[SIDE];
#pragma unroll 1
    for (int i = threadIdx.x; i < SIDE; i += THREADS) {
      table[i] = first + i < end ? side.place(side.seek(first + i)) : Place{0, OUTSIDE, 0};
    }
    places = table;
  }
  __device__ Place operator[](int i) const { return places[i]; }
};

// Copies one tile after another. A thread keeps to one chunk of every RUN-th row, and neighbouring
// threads follow the row, so a warp asks for whole lines of the cache.
template <class F, int SIDE>
struct Copier {
  using Layout = Swizzle<F::DEEP, SIDE>;
  static constexpr int RUN = THREADS / Layout::CHUNKS;
  static constexpr int COPIES = Layout::BYTES / CHUNK_BYTES / THREADS;
  static_assert(RUN % Layout::PERIOD == 0, "all of a thread's rows are twisted alike");

  const F& factor;
  const int row, along, offset;
  const SidePlaces<decltype(F::side), SIDE> sides;
  const typename F::DepthCursor step;
  typename F::DepthCursor at;

  __device__ Copier(const F& factor, long long first, long long end, long long begin)
      : factor(factor),
        row(threadIdx.x / Layout::CHUNKS),
        along(threadIdx.x % Layout::CHUNKS * CHUNK),
        offset(Layout::offset(row, along / CHUNK)),
        sides(factor.side, first, end),
        step(factor.depth.seek(F::DEEP ? TILE_K : RUN)),
        at(factor.depth.seek(begin + (F::DEEP ? along : row))) {}

  // Starts the copies. The tile is `depth` deep, and zeros follow that.
  __device__ void start(unsigned char* tile, int depth) {
    const Place kept = F::DEEP ? factor.depth.place(at) : sides[along];
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const Place moving = F::DEEP ? sides[row + i * RUN] : factor.depth.place(at);
      const bool inside = (F::DEEP ? along : row + i * RUN) < depth && factor.holds(kept, moving);
      pb::copy_async<CHUNK_BYTES>(tile + offset + i * RUN * Layout::ROW_BYTES,
                                  factor.data + (kept.offset + moving.offset), inside);
      if (!F::DEEP || i == COPIES - 1) factor.depth.advance(at, step);
    }
  }
};

// Loads a warp's WIDTH x FORMAT::K of a tile, in blocks of 16 x FORMAT::K. A block is four
// registers, for the halves of its side and of its depth. `mma` takes a block of the LEFT factor
// whole, with the side counting first, and one of the right factor as two pairs.
template <bool DEEP, int SIDE, int WIDTH, bool LEFT>
struct Reader {
  using Layout = Swizzle<DEEP, SIDE>;
  static constexpr int BLOCKS = WIDTH / 16;
  using Fragments = unsigned[BLOCKS][4];

  int origin;  // of this lane's part of the first block

  static __device__ int half_of_side(int quarter) { return LEFT ? quarter % 2 : quarter / 2; }
  static __device__ int half_of_depth(int quarter) { return LEFT ? quarter / 2 : quarter % 2; }

  __device__ explicit Reader(int first) {
    const int lane = threadIdx.x % pb::WARP;
    const int side = first + 8 * half_of_side(lane / 8), half = half_of_depth(lane / 8);
    if constexpr (DEEP) {
      origin = Layout::offset(side + lane % 8, half);
    } else if constexpr (Layout::BY_VALUE) {
      const int own = first + lane / 4;
      origin = Layout::offset(lane % 4, own / CHUNK) + own % CHUNK * sizeof(Element);
    } else {
      origin = Layout::offset(8 * half + lane % 8, side / CHUNK);
    }
  }

  __device__ const unsigned char* at(const unsigned char* tile, int rows, int values) const {
    return tile + (origin ^ int(values * sizeof(Element))) + rows * Layout::ROW_BYTES;
  }

  __device__ void load(Fragments& fragments, const unsigned char* tile, int step) const {
    const int k = step * FORMAT::K;
#pragma unroll
    for (int i = 0; i < BLOCKS; ++i) {
      if constexpr (DEEP) {
        pb::load_matrices(fragments[i], at(tile, 16 * i, k));
      } else if constexpr (Layout::BY_VALUE) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const auto value = at(tile, k + 4 * half_of_depth(j), 16 * i + 8 * half_of_side(j));
          fragments[i][j] = *reinterpret_cast<const unsigned*>(value);
        }
      } else {
        pb::load_matrices_transposed(fragments[i], at(tile, k, 16 * i));
      }
    }
  }

  // The 16-bit formats were rounded before the launch, since that halves what is copied.
  static __device__ void round(Fragments& fragments) {
    if constexpr (IS_TF32) {
#pragma unroll
      for (int i = 0; i < 4 * BLOCKS; ++i) {
        fragments[i / 4][i % 4] = pb::to_tf32(__uint_as_float(fragments[i / 4][i % 4]));
      }
    }
  }
};
