// Runs a layer of MXFP4 weights on the FP8 GEMM. A first pass shifts the block scales into the
// elements, under one scale for each 128 x 128 tile. That is exact unless a tile's blocks lie too
// far apart. The pass then sets a flag, and the streaming kernel runs in the GEMM's place.
//
// An expert has too few rows to repay that copy of its weights. So for experts the pass reads only
// the scales, and the GEMM folds each stage in shared memory.
// jaxmma/_src/backends/cuda/fold_layer.py sizes the workspace in the same way.
#pragma once

#include "cuda/sm90/stream/problem.h"

namespace jaxmma::sm90 {

constexpr Tiling kFoldingTile{kGatedWidth, 1, false};  // The only one for experts.

constexpr int kZeros = -1;  // In place of the scale byte of a block that any scale suits.

JAXMMA_INLINE bool has_magnitude(uint32_t codes) { return codes & 0x77777777; }

JAXMMA_INLINE int counted_byte(int byte, bool nonzero) {
  return nonzero || byte == 255 ? byte : kZeros;
}

// The binades by which a block lies below `top`, the largest scale byte of its tile.
JAXMMA_INLINE int fold_depth(int top, int byte) { return byte == kZeros ? 0 : top - byte; }

JAXMMA_INLINE float folded_scale(int top) { return decode_e8m0(top) * (1 / stream::kFoldGain); }

// For each part, [matrices, tiles down, tiles along K, kTileDepthWords]. A word is a lane's: it has
// the depths of one of the four blocks of K, for every eighth of kFoldRows rows.
struct TileDepths {
  uint32_t* parts[kMostParts];
};
constexpr int kFoldRows = 64;
constexpr int kTileDepthWords = kBlockK / kFoldRows * 32;

// The layer with its weights as the pass leaves them, in a workspace. Experts stay packed.
struct FoldedLayer {
  Layer layer;
  uint32_t* inexact;
  TileDepths depths{};
  int64_t bytes = 0;

  FoldedLayer(void* start, const Layer& source, const Groups& groups) : layer(source) {
    auto take = [&](int64_t size) {
      const int64_t offset = bytes;
      bytes += ceil_div(size, stream::kPartAlignment) * stream::kPartAlignment;
      return static_cast<uint8_t*>(start) + offset;
    };
    inexact = reinterpret_cast<uint32_t*>(take(sizeof(uint32_t)));
    layer.condition = {inexact, false};
    for (int i = 0; i < layer.count; ++i) {
      Operand& weights = layer.parts[i].rhs;
      const int64_t batch = rhs_matrices(layer.parts[i].out, groups);
      weights.encoding = {Element::kE4M3, ScaleType::kFloat32, kBlockK, kBlockK};
      weights.scale_rows = ceil_div(weights.rows, kBlockK);
      weights.scale_columns = ceil_div(layer.parts[i].k, kBlockK);
      const int64_t tiles = batch * weights.scale_rows * weights.scale_columns;
      if (groups) {
        depths.parts[i] =
            reinterpret_cast<uint32_t*>(take(tiles * kTileDepthWords * sizeof(uint32_t)));
      } else {
        weights.row_bytes = int64_t(weights.scale_columns) * kBlockK;
        weights.data = take(batch * weights.rows * weights.row_bytes);
      }
      weights.scales = take(tiles * sizeof(float));
    }
  }
};

// `exact` is the same layer, with MXFP4 weights that have no post-scale.
cudaError_t launch_folded_layer(const FoldedLayer& folded, Tiling tiling, stream::Problem exact,
                                cudaStream_t stream);

// Its pass and its GEMM, for experts.
cudaError_t launch_folding_gemm(const FoldedLayer& folded, const Layer& source,
                                const Groups& groups, cudaStream_t stream);

}  // namespace jaxmma::sm90
