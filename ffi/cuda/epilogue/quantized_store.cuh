// Stores a warp's 16 rows of a hidden layer in fp8_1x128. A quad of lanes holds a whole block.
#pragma once

#include "cuda/common/accumulators.cuh"
#include "cuda/common/launchers.h"
#include "cuda/common/transpose_words.cuh"
#include "cuda/quantize/block_scales.cuh"

namespace jaxmma {

using BlockSums = Accumulators<1, kBlockK>;

// Gives the codes and scales that the quantizer gives for the result in bfloat16. Sums past its
// last column must be zeros, and its rows whole chunks.
__device__ __forceinline__ void store_quantized(const BlockSums& sums, const Layer& layer,
                                                Origin origin, uint32_t end_row) {
  constexpr int kChunks = BlockSums::kPerBand / 2 / kChunk;  // A lane's, in each of its rows.
  const Matrices& out = layer.parts[0].out;
  const uint32_t lane = threadIdx.x % 4, columns = out.columns;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float values[kChunks * kChunk];
    __nv_bfloat162 tops{};
#pragma unroll
    for (int i = 0; i < kChunks * kChunk; i += 2) {
      const float* pair = sums.values[0] + 2 * i + 2 * half;
      const uint32_t rounded = pack_pair<bfloat16>(pair[0], pair[1]);
      const float2 wide = unpack_pair(rounded, true);
      values[i] = wide.x, values[i + 1] = wide.y;
      tops = __hmax2_nan(tops, __habs2(bit_cast<__nv_bfloat162>(rounded)));
    }
    const float largest = max_over_lanes<1, 4>(max_or_nan(float(tops.x), float(tops.y)));

    const uint32_t row = origin.row + BlockSums::row(0, 2 * half);
    const int64_t place = int64_t(origin.batch) * out.rows + row;
    const bool inside = row < end_row;
    float scale;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      bool unused;
      scale =
          apply_scale<Element::kE4M3, ScaleRule::kFp8>(values + i * kChunk, largest, 1, {}, unused);
      const Chunk codes = encode_chunk<Element::kE4M3>(values + i * kChunk);
      // A word has two columns of one group of eight, and the same two of the next.
      const uint4 w =
          transpose_words<1>(largest < from_bits(kInfinityBits) ? bit_cast<uint4>(codes) : uint4{});
      const uint32_t column = origin.column + (4 * i + lane) * kChunk;
      if (inside && column < columns) {
        *reinterpret_cast<uint4*>(layer.quantized.codes + place * columns + column) = {
            __byte_perm(w.x, w.y, 0x5410), __byte_perm(w.z, w.w, 0x5410),
            __byte_perm(w.x, w.y, 0x7632), __byte_perm(w.z, w.w, 0x7632)};
      }
    }
    if (inside && lane == 0)
      layer.quantized.scales[place * ceil_div(columns, kBlockK) + origin.column / kBlockK] = scale;
  }
}

}  // namespace jaxmma
