// What mma.cuh declares, for the host's compiler. The layouts are those of the PTX ISA.
//
// Each lane leaves its operands on its own stack, and the warp's work is done once for all 32.
#pragma once

namespace pb_sim {

inline float from_float16(unsigned bits) {
  const unsigned sign = (bits & 0x8000) << 16, magnitude = bits & 0x7fff;
  if (magnitude >= 0x7c00) return __uint_as_float(sign | 0x7f800000 | magnitude << 13);
  if (magnitude < 0x400) return (sign ? -0x1p-24f : 0x1p-24f) * magnitude;
  return __uint_as_float(sign | (magnitude << 13) + (112 << 23));
}

// Drops the low `count` bits, rounding to nearest and ties to even.
inline unsigned shift_rounding(unsigned bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

inline unsigned narrow(pb::Tf32, float value) { return pb::to_tf32(value); }

inline unsigned narrow(pb::Bfloat16, float value) {
  return isnan(value) ? 0x7fff : shift_rounding(__float_as_uint(value), 16);
}

inline unsigned narrow(pb::Float16, float value) {
  if (isnan(value)) return 0x7fff;
  const unsigned sign = __float_as_uint(value) >> 16 & 0x8000;
  const float magnitude = fabsf(value);
  if (magnitude < 0x1p-14f) return sign | unsigned(rintf(magnitude * 0x1p24f));
  return sign | min(shift_rounding(__float_as_uint(magnitude) - (112 << 23), 13), 0x7c00u);
}

// Value `i` of a register.
inline float widen(pb::Tf32, unsigned bits, int) { return __uint_as_float(bits & ~0x1fffu); }
inline float widen(pb::Bfloat16, unsigned bits, int i) {
  return __uint_as_float(bits >> 16 * i << 16);
}
inline float widen(pb::Float16, unsigned bits, int i) { return from_float16(bits >> 16 * i); }
inline int widen(pb::Int8, unsigned bits, int i) { return static_cast<signed char>(bits >> 8 * i); }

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

template <class Format>
inline void mma(typename Format::Total (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  pb_sim::Fragments<Format> own = {{a[0], a[1], a[2], a[3]}, {b0, b1}, {c[0], c[1], c[2], c[3]}};
  pb_sim::kernel.together("mma.sync", own.multiply, &own);
  __builtin_memcpy(c, own.c, sizeof own.c);
}

inline unsigned to_tf32(float value) {
  return isnan(value) ? 0x7fffe000 : (__float_as_uint(value) + 0x1000) & ~0x1fffu;
}

template <class Format>
inline unsigned pack_pair(float low, float high) {
  return pb_sim::narrow(Format(), low) | pb_sim::narrow(Format(), high) << 16;
}

template <class Format>
inline float rounded(float value) {
  return pb_sim::widen(Format(), pb_sim::narrow(Format(), value), 0);
}

template <int N>
inline void load_matrices(unsigned (&to)[N], const void* row) {
  pb_sim::Matrices<N, false>::load(to, row);
}

template <int N>
inline void load_matrices_transposed(unsigned (&to)[N], const void* row) {
  pb_sim::Matrices<N, true>::load(to, row);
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

}  // namespace pb
