// What NVRTC provides with no #include, beyond what cuda-sim's device.h has.
#pragma once

#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define __CUDACC_VER_MAJOR__ 13
#define NULL 0

#include "device.h"

namespace std {
using ::ptrdiff_t;
using ::size_t;

template <class Item>
class initializer_list {
  const Item* items_;
  size_t size_;
  constexpr initializer_list(const Item* items, size_t size) : items_(items), size_(size) {}

 public:
  constexpr initializer_list() : items_(nullptr), size_(0) {}
  constexpr size_t size() const { return size_; }
  constexpr const Item* begin() const { return items_; }
  constexpr const Item* end() const { return items_ + size_; }
};
}  // namespace std

inline void* operator new(size_t, void* place) noexcept { return place; }

PB_SIM_UNARY(logb)
PB_SIM_UNARY(j0)
PB_SIM_UNARY(j1)

#define ON_HOST_REAL(Type)                                           \
  inline Type sinpi(Type x) { return sin(x * 3.14159265358979324); } \
  inline Type cospi(Type x) { return cos(x * 3.14159265358979324); } \
  inline Type scalbn(Type x, int n) { return ldexp(x, n); }
ON_HOST_REAL(float)
ON_HOST_REAL(double)

inline float modf(float x, float* whole) { return modff(x, whole); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
