// CUDA's vector types, with CUDA's alignment so that a misaligned access is caught.
#pragma once

#include "interface.h"

#define PB_SIM_VECTORS(name, Type)                                                       \
  struct alignas(2 * sizeof(Type)) name##2 { Type x, y; };                               \
  struct alignas(sizeof(Type) < 4 ? 4 * sizeof(Type) : 16) name##4 { Type x, y, z, w; }; \
  inline name##2 make_##name##2(Type x, Type y) { return {x, y}; }                       \
  inline name##4 make_##name##4(Type x, Type y, Type z, Type w) { return {x, y, z, w}; }

PB_SIM_VECTORS(char, signed char)
PB_SIM_VECTORS(uchar, unsigned char)
PB_SIM_VECTORS(short, short)
PB_SIM_VECTORS(ushort, unsigned short)
PB_SIM_VECTORS(int, int)
PB_SIM_VECTORS(uint, unsigned)
PB_SIM_VECTORS(longlong, long long)
PB_SIM_VECTORS(ulonglong, unsigned long long)
PB_SIM_VECTORS(float, float)
PB_SIM_VECTORS(double, double)

struct int3 {
  int x, y, z;
};
struct float3 {
  float x, y, z;
};
struct double3 {
  double x, y, z;
};
inline int3 make_int3(int x, int y, int z) { return {x, y, z}; }
inline uint3 make_uint3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }
inline float3 make_float3(float x, float y, float z) { return {x, y, z}; }
inline double3 make_double3(double x, double y, double z) { return {x, y, z}; }
