// Stores finished sums straight from registers.
#pragma once

#include "common/views.h"
#include "cuda/common/accumulators.cuh"

namespace jaxmma {

template <class T>
__device__ __forceinline__ void store_pair(T* target, float first, float second) {
  if constexpr (std::is_same_v<T, float>) {
    *reinterpret_cast<float2*>(target) = {first, second};
  } else {
    *reinterpret_cast<uint32_t*>(target) = pack_pair<T>(first, second);
  }
}

// Takes any output type and any alignment.
template <class Sums>
__device__ __forceinline__ void store_directly(const Sums& sums, const Matrices& out, Origin origin,
                                               uint32_t end_row) {
  with_wide_type(out.element, [&](auto value) {
    using T = decltype(value);
    const int room = int(out.columns - origin.column) - Sums::column(0);
    const bool pairs = is_aligned(out.data, out.columns * sizeof(T), 2 * sizeof(T));
#pragma unroll
    for (int j = 0; j < 2 * Sums::kBands; ++j) {
      const uint32_t row = origin.row + Sums::row(j / 2, j * 2);
      if (row >= end_row) continue;
      T* target = out.row<T>(origin.batch, row) + origin.column + Sums::column(0);
      const float* source = sums.values[j / 2] + j % 2 * 2;
      if (pairs) {
#pragma unroll
        for (int i = 0; i < Sums::kWidth; i += 8) {
          if (i < room) store_pair(target + i, source[i / 2], source[i / 2 + 1]);
        }
      } else {
#pragma unroll
        for (int i = 0; i < Sums::kWidth; i += 8) {
          if (i < room) target[i] = T(source[i / 2]);
          if (i + 1 < room) target[i + 1] = T(source[i / 2 + 1]);
        }
      }
    }
  });
}

// For a float32 result whose axes are swapped. The eight lanes that share a column fill a sector.
template <class Sums>
__device__ __forceinline__ void store_transposed(const Sums& sums, const Matrices& out,
                                                 Origin origin) {
  const int rows = int(out.rows - origin.row), columns = int(out.columns - origin.column);
  float* corner = static_cast<float*>(out.data) +
                  (int64_t(origin.batch) * out.columns + origin.column) * out.rows + origin.row;
#pragma unroll
  for (int i = 0; i < Sums::kPerBand; ++i) {
    if (Sums::row(0, i) < rows && Sums::column(i) < columns)
      corner[int64_t(Sums::column(i)) * out.rows + Sums::row(0, i)] = sums.values[0][i];
  }
}

template <class Sums>
__device__ __forceinline__ void store_directly(const Sums& sums, const Matrices& out,
                                               Origin origin) {
  store_directly(sums, out, origin, out.rows);
}

}  // namespace jaxmma
