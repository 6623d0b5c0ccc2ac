// Moves a warp's K blocks from weights in checkpoint order through shared memory to registers.
// Decoding keeps the instruction pipes nearly full, so away from the edges nothing is checked, and
// addresses only advance.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/weight_only/digest.h"
#include "cuda/weight_only/fragments.cuh"

namespace jaxmma {

template <class Format>
struct alignas(16) StoredKBlock {
  uint8_t data[2][kWarpRows / 2][4 * Format::kRunBytes];  // Even rows, then odd ones.
  uint8_t scales[kWarpRows]
                [8];  // The two words that hold a row's scales, which may start anywhere.
};

// Reads up to `tiles` tiles of 16 rows from `first_row`, a multiple of 16, of one of a layer's
// weights. With a gate, the even rows are the gate's and the odd ones its partner's.
template <class Format>
class KBlockReader {
  static constexpr int kRowBytes = 4 * Format::kRunBytes;
  static constexpr bool kMx = Format::kScale == ScaleType::kE8M0;
  static constexpr int kScaleSize = Format::kScale == ScaleType::kFloat32 ? 4 : 1;
  static constexpr int kScaleBytes =
      Format::kScale == ScaleType::kE4M3 ? 8 : 4;          // A row's, in a K block.
  static constexpr int kBlockRows = Format::kBlockLength;  // Unless it is one.
  static constexpr int kBlockShift = __builtin_ctz(kBlockRows);

 public:
  __device__ __forceinline__ KBlockReader(const WeightsDigest& weights, int part, int batch,
                                          uint32_t first_row, int tiles, int k_block)
      : weights_(weights),
        part_(part),
        batch_(batch),
        rows_((weights.rows[part] << halving()) - int(first_row)),
        first_in_block_((first_row >> halving()) % kBlockRows),
        // The last row's scale words could pass the end of the buffer, so it counts as an edge.
        first_edge_k_block_(rows_ > tiles * kWarpRows ? row_bytes() / kRowBytes : 0),
        k_block_(k_block) {
    const int64_t first = first_scale_byte(batch, first_row >> halving());
    const uint32_t own_row = square() ? 0 : (lane() / 2 >> halving()) * scale_row_bytes();
    scales_ = own_scales() + ((first + own_row) & ~3) + k_block * kScaleBytes +
              (kScaleSize == 4 ? 0 : lane() % 2 * 4);
    const uint32_t top = (first_row + lane() / 4 * 2) >> halving();
    data_ =
        weights.data[part] + (int64_t(batch) * weights.rows[part] + top) * row_bytes() + column();
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const uint32_t row = lane() / 4 * 2 + odd;
      const uint32_t start = uint32_t(first) + (row >> halving()) * scale_row_bytes();
      scale_starts_[odd] = row * 8 + (kMx ? start % 4 : 0);
    }
  }

  // Moves on the K block that `request` copies.
  __device__ __forceinline__ void advance(int k_blocks) {
    k_block_ += k_blocks;
    data_ += k_blocks * kRowBytes;
    scales_ += k_blocks * kScaleBytes;
  }

  __device__ int k_block() const { return k_block_; }

  // Starts the copies. Past the weights' edges a K block holds zeros.
  __device__ __forceinline__ void request(StoredKBlock<Format>& target, int tile) const {
    const uint32_t top = tile * kWarpRows;
    const uint32_t stored = top >> halving();  // The rows that each weight has above the tile.
    const uint8_t* data = data_ + uint64_t(stored) * row_bytes();
    const uint32_t scale_row = square() ? (first_in_block_ + stored) / kBlockRows : stored;
    const uint8_t* scales = scales_ + uint64_t(scale_row) * scale_row_bytes();
    __syncwarp();
    if (__builtin_expect(k_block_ < first_edge_k_block_, true)) {
      copy(target, data, [](int, int) { return true; });
      if (has_scales()) ptx::cp_async_prefetching<4>(&target.scales[0][0] + 4 * lane(), scales, 4);
    } else {
      copy(target, data, [&](int odd, int offset) {
        return int(top + lane() / 4 * 2) + odd < rows_ && column() + offset < row_bytes();
      });
      const uint8_t* end = own_scales() + first_scale_byte(batch_ + 1, 0);
      const int size = min(max(end - scales, int64_t{0}), int64_t{4});
      ptx::cp_async_prefetching<4>(&target.scales[0][0] + 4 * lane(), scales, size);
    }
  }

  // The copies must have landed.
  __device__ __forceinline__ void take(const StoredKBlock<Format>& source, int k_block,
                                       Run<Format> (&runs)[2]) const {
    using Piece = std::conditional_t<Format::kRunBytes == 24, uint2, uint4>;
    constexpr int kPiece = sizeof(Piece);
    // Past the end of a row lie the next one's scales, which could be NaN.
    const uint32_t own = lane() % 4 * kScaleBytes / 4,
                   index = k_block * kScaleBytes + own < scale_row_bytes() ? own : 0;
    __syncwarp();
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
#pragma unroll
      for (int offset = 0; offset < Format::kRunBytes; offset += kPiece) {
        const Piece piece = *reinterpret_cast<const Piece*>(&source.data[odd][0][0] +
                                                            lane() * Format::kRunBytes + offset);
        memcpy(runs[odd].words + offset / 4, &piece, kPiece);
      }
      const uint8_t* scales = &source.scales[0][0] + scale_starts_[odd];
      if constexpr (kMx) {
        runs[odd].scale = scales[index];
      } else if constexpr (Format::kScale == ScaleType::kE4M3) {
        runs[odd].scale = *reinterpret_cast<const uint16_t*>(scales + index);
      } else {
        runs[odd].scale = has_scales() ? *reinterpret_cast<const uint32_t*>(scales) : to_bits(1.0f);
      }
    }
  }

 private:
  __device__ static uint32_t lane() { return threadIdx.x % 32; }
  __device__ int halving() const { return weights_.halving; }
  __device__ uint32_t row_bytes() const { return weights_.row_bytes; }
  __device__ uint32_t scale_row_bytes() const { return weights_.scale_row_bytes; }
  __device__ bool square() const { return !kMx && weights_.square; }

  // Those of the weight whose scales this lane copies: two lanes take each row.
  __device__ const uint8_t* own_scales() const {
    return weights_.scales[halving() ? lane() / 2 % 2 : part_];
  }

  __device__ int64_t first_scale_byte(int batch, uint32_t row) const {
    const uint32_t shift = square() ? kBlockShift : 0;
    const uint32_t scale_rows = ((weights_.rows[part_] - 1) >> shift) + 1;
    return (int64_t(batch) * scale_rows + (row >> shift)) * scale_row_bytes();
  }

  __device__ uint32_t column() const { return k_block_ * kRowBytes + lane() % 4 * 16; }
  __device__ bool has_scales() const { return kScaleSize == 1 || scale_row_bytes() != 0; }

  template <class Inside>
  __device__ __forceinline__ void copy(StoredKBlock<Format>& target, const uint8_t* data,
                                       Inside inside) const {
    // A quad's two rows are 8, 12 or 16 pieces of 16 bytes.
#pragma unroll
    for (int first = 0; first < 2 * kRowBytes; first += 64) {
      const int own = lane() % 4 * 16;
      const int odd = first + 48 < kRowBytes ? 0
                      : first >= kRowBytes   ? 1
                                             : first + own >= kRowBytes;
      const int offset = first - odd * kRowBytes;
      ptx::cp_async_prefetching<16>(&target.data[odd][lane() / 4][own + offset],
                                    data + odd * weights_.to_odd_row + offset,
                                    inside(odd, offset) ? 16 : 0);
    }
  }

  const WeightsDigest& weights_;
  const int part_, batch_, rows_;
  const uint32_t first_in_block_;
  const int first_edge_k_block_;
  int k_block_;
  const uint8_t *data_, *scales_;
  uint32_t scale_starts_[2];
};

}  // namespace jaxmma
