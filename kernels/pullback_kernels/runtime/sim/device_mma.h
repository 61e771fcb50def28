// What mma.cuh declares, for the host's compiler. The layouts are those of the PTX ISA.
//
// Each lane leaves its operands on its own stack, and the warp's work is done once for all 32.
#pragma once

namespace pb_sim {

template <class Format>
struct Fragments {
  using Total = typename Format::Total;
  unsigned a[4], b[2];
  Total c[4];

  __attribute__((no_sanitize("alignment", "bounds"))) static void multiply(void* const* lanes) {
    constexpr int K = Format::K, P = K / 8;
    Total a[16][K], b[8][K];
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const Fragments& own = *static_cast<Fragments*>(lanes[lane]);
      for (int half = 0; half < 2; ++half) {
        for (int i = 0; i < P; ++i) {
          const int g = lane / 4, k = half * K / 2 + lane % 4 * P + i;
          a[g][k] = widen(Format(), own.a[2 * half], i);
          a[g + 8][k] = widen(Format(), own.a[2 * half + 1], i);
          b[g][k] = widen(Format(), own.b[half], i);
        }
      }
    }
    for (int lane = 0; lane < kWarpSize; ++lane) {
      Total* c = static_cast<Fragments*>(lanes[lane])->c;
      const int g = lane / 4, column = lane % 4 * 2;
      Total sums[4] = {};
      for (int k = 0; k < K; ++k) {
        sums[0] += a[g][k] * b[column][k];
        sums[1] += a[g][k] * b[column + 1][k];
        sums[2] += a[g + 8][k] * b[column][k];
        sums[3] += a[g + 8][k] * b[column + 1][k];
      }
      for (int i = 0; i < 4; ++i) c[i] += sums[i];
    }
  }
};

template <int N, bool TRANSPOSED>
struct Matrices {
  static_assert(N == 1 || N == 2 || N == 4, "ldmatrix loads 1, 2 or 4 matrices");
  const unsigned short* row;
  unsigned* to;

  static void load(unsigned* to, const void* row) {
    if (kernel.lane < 8 * N) kernel.check_shared("ldmatrix", row, 16);
    Matrices own = {static_cast<const unsigned short*>(row), to};
    kernel.together("ldmatrix", deal, &own);
  }

  __attribute__((no_sanitize("alignment", "bounds"))) static void deal(void* const* lanes) {
    const auto of = [&](int lane) { return static_cast<Matrices*>(lanes[lane]); };
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const int g = lane / 4, pair = lane % 4 * 2;
      for (int i = 0; i < N; ++i) {
        const auto value = [&](int j) -> unsigned {
          return TRANSPOSED ? of(8 * i + j)->row[g] : of(8 * i + g)->row[j];
        };
        of(lane)->to[i] = value(pair) | value(pair + 1) << 16;
      }
    }
  }
};

}  // namespace pb_sim

namespace pb {

template <int N>
inline void load_matrices(unsigned (&to)[N], const void* row) {
  pb_sim::Matrices<N, false>::load(to, row);
}

template <int N>
inline void load_matrices_transposed(unsigned (&to)[N], const void* row) {
  pb_sim::Matrices<N, true>::load(to, row);
}

#ifndef PB_BEFORE_SM_80

template <class Format>
inline void mma(typename Format::Total (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  pb_sim::Fragments<Format> own = {{a[0], a[1], a[2], a[3]}, {b0, b1}, {c[0], c[1], c[2], c[3]}};
  pb_sim::kernel.together("mma.sync", own.multiply, &own);
  __builtin_memcpy(c, own.c, sizeof own.c);
}

template <int BYTES>
inline void copy_async(void* to, const void* from, bool inside) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16, "cp.async copies 4, 8 or 16 bytes");
  pb_sim::kernel.start_copy(to, from, BYTES, inside);
}

inline void commit_copies() { pb_sim::kernel.commit_copies(); }

template <int PENDING>
inline void wait_for_copies() {
  pb_sim::kernel.land_copies(PENDING);
}

#endif

}  // namespace pb
