// From a thread's sums to the output: earlier pieces of K, the row and tensor scales, one rounding.
#pragma once

#include "cuda/common/floats.cuh"
#include "cuda/epilogue/direct_store.cuh"
#include "cuda/epilogue/finish.cuh"
#include "cuda/epilogue/post_scales.cuh"
#include "cuda/sm100/problem.h"

namespace jaxmma::sm100 {

// Some neighbouring columns of one row of the output, from a multiple of kGroup.
template <int kCount>
struct RowSums {
  static_assert(kCount % kGroup == 0);

  Origin origin;
  float values[kCount];

  __device__ __forceinline__ void finish(const Destination& destination) {
    const Matrices& out = destination.product.out;
    if (origin.row >= uint32_t(out.rows) || origin.column >= uint32_t(out.columns)) return;
    const int room = out.columns - origin.column;
    if (destination.partial) {
      const Matrices partial{destination.partial, Element::kFloat32, out.batch, out.rows,
                             int(partial_columns(out.columns))};
      if (!destination.first) add(start<float>(partial), room);
      if (!destination.last) return store_vectors(start<float>(partial), room);
    }
    scale(destination.product);
    with_wide_type(out.element, [&](auto value) {
      auto* target = start<decltype(value)>(out);
      is_aligned(out.data, out.row_bytes()) ? store_vectors(target, room)
                                            : store_singly(target, room);
    });
  }

 private:
  template <class T>
  __device__ __forceinline__ T* start(const Matrices& matrices) const {
    return matrices.row<T>(origin.batch, origin.row) + origin.column;
  }

  __device__ __forceinline__ void add(const float* source, int room) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      float earlier[4] = {};
      if (i < room) unpack_vector<float>(*reinterpret_cast<const uint4*>(source + i), earlier);
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i + j] += earlier[j];
    }
  }

  __device__ __forceinline__ void scale(const Product& product) {
    const Operand &lhs = product.lhs, &rhs = product.rhs;
    if (!lhs.post_scale && !rhs.post_scale) return;
    const float row = lhs.post_scale_at(origin.batch, origin.row);
    if (rhs.post_scale && rhs.post_scale_rows != 1) {
      const float* columns = rhs.post_scale + int64_t(origin.batch) * rhs.rows + origin.column;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (origin.column + i >= uint32_t(rhs.rows)) break;
        values[i] = finish_sum(values[i], row, columns[i]);
      }
    } else {
      const float column = rhs.post_scale_at(origin.batch, 0);
#pragma unroll
      for (float& value : values) value = finish_sum(value, row, column);
    }
  }

  template <class T>
  __device__ __forceinline__ void store_vectors(T* target, int room) const {
#pragma unroll
    for (int i = 0; i < kCount; i += kPerVector<T>) {
      if (i < room) *reinterpret_cast<uint4*>(target + i) = pack_vector<T>(values + i);
    }
  }

  template <class T>
  __device__ __forceinline__ void store_singly(T* target, int room) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < room) target[i] = T(values[i]);
    }
  }
};

// A square of the output that a warp holds as `mma.sync` would. Its K is one piece.
using WarpSums = Accumulators<2, 32>;

__device__ __forceinline__ void finish_square(WarpSums& sums, const Destination& destination,
                                              Origin origin) {
  PostScales<WarpSums> post_scales;
  post_scales.load(destination.product, origin);
  post_scales.apply(destination.product, sums);
  store_directly(sums, destination.product.out, origin);
}

}  // namespace jaxmma::sm100
