// Reads a tile of a mixture's rows from their tokens. A thread takes one vector in each of 8 rows.
#pragma once

#include "cuda/common/floats.cuh"
#include "cuda/common/routing.h"
#include "cuda/common/tile_order.h"

namespace jaxmma {

struct CopiedTile {
  static constexpr int kThreads = 256, kVectors = 16, kRowsPerThread = 8;
  static constexpr int kRows = kThreads / kVectors * kRowsPerThread;

  // The CTA's tile, as numbered row by row. CTAs go down one band of tiles, and then the next.
  __device__ static uint32_t number(uint32_t down, uint32_t across, uint32_t band) {
    const TilePlace transposed = place_in_bands(across, down, band, blockIdx.x);
    return transposed.across * across + transposed.down;
  }

  __device__ static uint32_t own_row() { return threadIdx.x / kVectors * kRowsPerThread; }
  __device__ static uint32_t own_vector() { return threadIdx.x % kVectors; }

  // Gives zeros from `end_row` on, and past the last vector.
  __device__ __forceinline__ static void load(const Copies& copies, uint32_t first_row,
                                              uint32_t end_row, uint32_t first_vector,
                                              uint4 (&rows)[kRowsPerThread]) {
    const uint32_t top = first_row + own_row(), vector = first_vector + own_vector();
    // The threads of a row share the work of finding the tokens.
    const uint32_t row = top + threadIdx.x % kRowsPerThread;
    const uint32_t choice =
        row < end_row ? min(uint32_t(copies.choices[row]), uint32_t(copies.rows - 1)) : 0;
    const float factor = copies.factors && row < end_row ? copies.factors[choice] : 1;
    const uint32_t token = choice / copies.top_k;
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      const int64_t source = __shfl_sync(kWholeWarp, token, i, kRowsPerThread);
      rows[i] = top + i < end_row && vector < uint32_t(copies.vectors)
                    ? __ldg(copies.tokens + source * copies.vectors + vector)
                    : uint4{};
    }
    if (!copies.factors) return;
    const bool inside = vector < uint32_t(copies.vectors);  // A factor may not be finite.
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      const float own = __shfl_sync(kWholeWarp, factor, i, kRowsPerThread);
      float values[kPerVector<bfloat16>];
      unpack_vector<bfloat16>(rows[i], values);
#pragma unroll
      for (float& value : values) value *= inside ? own : 1;
      rows[i] = pack_vector<bfloat16>(values);
    }
  }
};

}  // namespace jaxmma
