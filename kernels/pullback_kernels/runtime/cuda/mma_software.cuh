// What mma.cuh declares, in plain arithmetic. cuda-sim uses the conversions. A card before sm_80
// uses all of it, and gets the same results far more slowly.
#pragma once
#if defined(PB_SIM) || defined(PB_BEFORE_SM_80)

namespace pb {

__device__ inline float from_float16(unsigned bits) {
  const unsigned sign = (bits & 0x8000) << 16, magnitude = bits & 0x7fff;
  if (magnitude >= 0x7c00) return __uint_as_float(sign | 0x7f800000 | magnitude << 13);
  if (magnitude < 0x400) return (sign ? -0x1p-24f : 0x1p-24f) * magnitude;
  return __uint_as_float(sign | (magnitude << 13) + (112 << 23));
}

// Drops the low `count` bits, rounding to nearest and ties to even.
__device__ inline unsigned shift_rounding(unsigned bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

__device__ __forceinline__ unsigned to_tf32(float value) {
  return isnan(value) ? 0x7fffe000 : (__float_as_uint(value) + 0x1000) & ~0x1fffu;
}

__device__ inline unsigned narrow(Tf32, float value) { return to_tf32(value); }

__device__ inline unsigned narrow(Bfloat16, float value) {
  return isnan(value) ? 0x7fff : shift_rounding(__float_as_uint(value), 16);
}

__device__ inline unsigned narrow(Float16, float value) {
  if (isnan(value)) return 0x7fff;
  const unsigned sign = __float_as_uint(value) >> 16 & 0x8000;
  const float magnitude = fabsf(value);
  if (magnitude < 0x1p-14f) return sign | unsigned(rintf(magnitude * 0x1p24f));
  return sign | min(shift_rounding(__float_as_uint(magnitude) - (112 << 23), 13), 0x7c00u);
}

// Value `i` of a register.
__device__ inline float widen(Tf32, unsigned bits, int) { return __uint_as_float(bits & ~0x1fffu); }
__device__ inline float widen(Bfloat16, unsigned bits, int i) {
  return __uint_as_float(bits >> 16 * i << 16);
}
__device__ inline float widen(Float16, unsigned bits, int i) {
  return from_float16(bits >> 16 * i);
}
__device__ inline int widen(Int8, unsigned bits, int i) {
  return static_cast<signed char>(bits >> 8 * i);
}

template <class Format>
__device__ __forceinline__ unsigned pack_pair(float low, float high) {
  return narrow(Format(), low) | narrow(Format(), high) << 16;
}

template <class Format>
__device__ __forceinline__ float rounded(float value) {
  return widen(Format(), narrow(Format(), value), 0);
}

#ifdef PB_BEFORE_SM_80

// The share of c[corner] that comes from one register of A and one of B in each of four lanes.
template <class Format>
__device__ __noinline__ typename Format::Total corner_sum(unsigned a, unsigned b, int corner) {
  const int lane = (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
  typename Format::Total sum = 0;
  for (int t = 0; t < 4; ++t) {
    const unsigned row = __shfl_sync(~0u, a, lane / 4 * 4 + t);
    const unsigned column = __shfl_sync(~0u, b, (lane % 4 * 2 + corner % 2) * 4 + t);
    for (int i = 0; i < Format::K / 8; ++i) {
      sum += widen(Format(), row, i) * widen(Format(), column, i);
    }
  }
  return sum;
}

template <class Format>
__device__ __forceinline__ void mma(typename Format::Total (&c)[4], const unsigned (&a)[4],
                                    unsigned b0, unsigned b1) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    c[i] += corner_sum<Format>(a[i / 2], b0, i) + corner_sum<Format>(a[2 + i / 2], b1, i);
  }
}

template <int BYTES>
__device__ __forceinline__ void copy_async(void* to, const void* from, bool inside) {
  struct alignas(BYTES) Words {
    unsigned at[BYTES / 4];
  };
  *static_cast<Words*>(to) = inside ? *static_cast<const Words*>(from) : Words{};
}

__device__ __forceinline__ void commit_copies() {}

template <int PENDING>
__device__ __forceinline__ void wait_for_copies() {}

#endif

}  // namespace pb

#endif
