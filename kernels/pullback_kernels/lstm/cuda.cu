// One step of an LSTM, and of its gradient, after cuBLAS has made the step's product.
//
// A thread takes one hidden unit of one example, whose four gates lie `size` apart. A step is too
// small to fill the card, so more threads serve better than wider accesses.
#include "common.cuh"

__device__ __forceinline__ T sigmoid(T x) { return 1 / (1 + exp(-x)); }

// `gates` arrives holding the recurrent product. A null `active` means that every example is.
extern "C" __global__ void __launch_bounds__(THREADS)
    lstm_cell(const T* __restrict__ z, const T* __restrict__ h_before,
              const T* __restrict__ c_before, const bool* __restrict__ active, T* __restrict__ h,
              T* __restrict__ c, T* __restrict__ gates, long long units, long long size) {
  const long long at = pb::global_thread();
  if (at >= units) return;
  const long long example = at / size, gate = at + 3 * example * size;
  T now[4] = {};
  if (active && !active[example]) {
    h[at] = h_before[at];
    c[at] = c_before[at];
  } else {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const T sum = z[gate + k * size] + gates[gate + k * size];
      now[k] = k == 2 ? tanh(sum) : sigmoid(sum);
    }
    const T cell = now[1] * c_before[at] + now[0] * now[2];
    h[at] = now[3] * tanh(cell);
    c[at] = cell;
  }
#pragma unroll
  for (int k = 0; k < 4; ++k) gates[gate + k * size] = now[k];
}

// The hidden state's gradient comes back as `product`, which is null at first, or past idle steps
// in `dh_carried`. The stride of an incoming gradient is 1, or 0 if it is one number throughout.
extern "C" __global__ void __launch_bounds__(THREADS)
    lstm_cell_bp(const T* __restrict__ dhiddens, int dhiddens_stride, const T* __restrict__ dcells,
                 int dcells_stride, const T* __restrict__ dgates, int dgates_stride,
                 const T* __restrict__ product, const T* __restrict__ c_before,
                 const T* __restrict__ c, const T* __restrict__ gates,
                 const bool* __restrict__ active, T* __restrict__ dz, T* __restrict__ dh_carried,
                 T* __restrict__ dc_carried, long long units, long long size) {
  const long long at = pb::global_thread();
  if (at >= units) return;
  const long long example = at / size, gate = at + 3 * example * size;
  const T dh = dhiddens[at * dhiddens_stride] + (product ? product[at] + dh_carried[at] : T(0));
  const T dc = dcells[at * dcells_stride] + (product ? dc_carried[at] : T(0));
  const bool idle = active && !active[example];

  const T i = gates[gate], f = gates[gate + size];
  const T g = gates[gate + 2 * size], o = gates[gate + 3 * size];
  const T squashed = tanh(c[at]);
  const T dcell = dc + dh * o * (1 - squashed * squashed);
  const T dnow[4] = {dcell * g, dcell * c_before[at], dcell * i, dh * squashed};
  const T slopes[4] = {i * (1 - i), f * (1 - f), 1 - g * g, o * (1 - o)};
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const long long place = gate + k * size;
    dz[place] = idle ? T(0) : (dnow[k] + dgates[place * dgates_stride]) * slopes[k];
  }
  dh_carried[at] = idle ? dh : T(0);
  dc_carried[at] = idle ? dc : dcell * f;
}
