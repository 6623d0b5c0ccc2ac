// Quantizes a staged tile: finds its blocks' scales, and rounds and stores its elements.
#pragma once

#include "cuda/quantize/block_scales.cuh"
#include "cuda/quantize/shared_scales.cuh"
#include "cuda/quantize/staged_tile.cuh"

namespace jaxmma {

// The largest magnitude of the square block that holds this thread's chunks. A block that is higher
// than a warp's rows is shared by the whole CTA, or else each of its warps reads all of it.
template <int kSize, class Read>
__device__ __forceinline__ float square_maximum(Read read, float* per_warp) {
  constexpr int kWarps = kSize == kStagedSize ? 1 : kSize / kStagedWarpRows;  // Whose rows to read.
  const int first = -int(threadIdx.x / 32 % kWarps) * kChunksPerThread;
  float largest = 0;
#pragma unroll 1
  for (int i = first; i < first + kWarps * kChunksPerThread; ++i) {
    float values[kChunk];
    read(i, values);
    largest = max_or_nan(largest, largest_magnitude(values));
  }
  if constexpr (kSize == kStagedSize) return cta_maximum<kStagedThreads>(largest, per_warp);
  return max_over_lanes<8, 32>(max_over_lanes<1, kSize / kChunk>(largest));
}

template <class T>
struct QuantizeStorage {
  StagedTile<T> tile;
  float per_warp[2][kStagedThreads / 32];  // For each axis.
};

template <class Format, bool kMayBeStochastic = true, class Read>
__device__ __forceinline__ void quantize_chunks(const Quantization& q, const StagedPlace& place,
                                                int rows, Read read, float* per_warp,
                                                float tensor_scale) {
  constexpr Element kElement = Format::kElement;
  constexpr int kLength = Format::kBlockLength, kBytes = kChunkBytes<kElement>;
  const bool whole_axis = Format::kMaySpanAxis && q.format.block_length == kWholeAxis;
  const bool square = Format::kMayBeSquare && q.format.block_rows > 1;
  const bool one_scale = whole_axis && q.format.block_rows == kWholeAxis;
  constexpr bool kMayShare = kElement == Element::kE4M3 && Format::kRule == ScaleRule::kMx &&
                             kLength == kLanesPerBlock * kChunk;
  const Sharing sharing = kMayShare ? q.sharing : Sharing::kNone;
  const float common_largest = square ? square_maximum<kLength>(read, per_warp)
                               : sharing == Sharing::kTiles ? shared_in_tile(read, per_warp)
                                                            : -1;

  const int k = place.k();
  const int64_t offset = int64_t(k / kChunk) * kBytes;
  const int bytes = int(min(q.row_bytes - offset, int64_t{kBytes}));
  const bool aligned = is_aligned(q.data, whole_axis ? q.row_bytes : 0);
  const bool first_of_block = whole_axis ? k == 0 : k % kLength == 0;

  // A thread's rows are four apart. In a square block they share a scale, which the first stores.
  const int first_row = place.row(0), scale_row = one_scale ? 0
                                                  : square  ? first_row / kLength
                                                            : first_row;
  const bool shares_scale = one_scale || square;
  bool stores_scale = first_of_block && first_row == (square ? scale_row * kLength : scale_row);
  int64_t scale_index = (int64_t(place.batch) * q.scale_rows + scale_row) * q.scale_columns +
                        (whole_axis ? 0 : k / kLength);
  const int scale_stride = shares_scale ? 0 : 4 * q.scale_columns;
  uint8_t* data = q.data + (int64_t(place.batch) * rows + first_row) * q.row_bytes + offset;
  const int end = bytes > 0 ? rows : 0;

#pragma unroll 1
  for (int i = 0; i < kChunksPerThread; ++i, data += 4 * q.row_bytes, scale_index += scale_stride) {
    const int row = first_row + 4 * i;
    float values[kChunk];
    read(i, values);
    float largest = common_largest;
    if (!square && largest < 0) {
      largest = max_over_lanes<1, kLength / kChunk>(largest_magnitude(values));
      if (sharing != Sharing::kNone) largest = shared_in_run(largest);
    }
    if (row >= end) continue;
    if (whole_axis) largest = from_bits(q.amax[scale_index]);

    bool below_seven = false;
    auto scale =
        apply_scale<kElement, Format::kRule>(values, largest, tensor_scale, q, below_seven);
    Chunk chunk;
    if (kMayBeStochastic && q.seed) {
      const RowNoise noise(q.seed + 2 * int64_t(place.batch), row);
      chunk = pack_chunk<kElement>(
          [&](int j) { return encode(kElement, values[j], noise(k / 2 + j / 2, j % 2)); });
    } else {
      chunk = encode_chunk<kElement>(values, below_seven);
    }
    if (!(largest < from_bits(kInfinityBits))) chunk = {};

    if (aligned) {
      store_chunk<kElement>(data, chunk);
    } else {
      store_bytes(data, chunk, bytes);
    }
    if (stores_scale) static_cast<decltype(scale)*>(q.scales)[scale_index] = scale;
    stores_scale &= !shares_scale;
  }
}

// The tensor scale, or the magnitude that it comes from.
__device__ __forceinline__ float load_tensor_statistic(const Quantization& q, int batch) {
  if (!q.has_tensor_scale) return 1;
  return q.amax ? from_bits(q.amax[batch]) : q.given_tensor_scale[batch];
}

// The matrix or group that a tile belongs to.
struct Owner {
  int matrix;  // Selects the tensor scale.
  int rows;    // Where its rows end.
};

// `read(i, values)` gives the thread's chunk in row `place.local_row(i)`.
template <class Read>
__device__ __forceinline__ void quantize_tile(const Quantization& q, const StagedPlace& place,
                                              Owner owner, Read read, float* per_warp,
                                              float tensor_statistic) {
  with_format(q.tag, [&](auto format) {
    using Format = decltype(format);
    float tensor_scale = 1;
    if constexpr (Format::kHasTensorScale) {
      tensor_scale = q.amax ? nvfp4_tensor_scale(tensor_statistic) : tensor_statistic;
      if (place.row(0) == 0 && place.k() == 0) q.tensor_scale[owner.matrix] = tensor_scale;
    }
    quantize_chunks<Format>(q, place, owner.rows, read, per_warp, tensor_scale);
  });
}

}  // namespace jaxmma
