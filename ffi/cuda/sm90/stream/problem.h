// The streaming product: what its pre-pass leaves for its main kernel, and where.
// jaxmma/_src/backends/cuda/stream.py sizes the workspace in the same way.
//
// The weights are wgmma's register operand, and are read as they are stored. The pre-pass arranges
// all else in records, one for each step of a tile, which the main kernel copies whole.
#pragma once

#include "cuda/common/launchers.h"

namespace jaxmma::sm90::stream {

constexpr int kRows = 128;  // Of the weights, in a tile.
constexpr int kTeamWarps = kRows / 16;
constexpr int kMostConsumerWarps = 2 * kTeamWarps;
constexpr int kMostCtas = 132;
constexpr int kArrangeThreads = 256;  // In a CTA of the pre-pass.
constexpr int kRunsPerBlock = 4;      // A K block's runs of 32, which are also its MX blocks.

// The tokens in a tile, for each kind of tensor core.
using Fp8Widths = Widths<16, 32, 64, 96, 128>;
using Bf16Widths = Widths<16, 32, 64, 128, 192>;
using Bf16WidthsForFp4 = Widths<16, 32, 64, 128, 192, 256>;  // Only then do three stages fit.

struct Tiling {
  int32_t width;
  int32_t splits;  // The most CTAs for each tile of the last, incomplete wave.
  bool fp8;        // Whether the FP8 tensor cores multiply.
};

// MXFP4 becomes e4m3 by a shift of its exponents. That is exact for a *window* of this many
// binades of block scales, and makes the elements under the largest of them this much larger.
constexpr int kWindow = 12;
constexpr float kFoldGain = 64;

// The bytes of a row's scales for a K block: eight in NVFP4, and otherwise four. For the fold, a
// byte says how many binades its block lies below the row's largest.
JAXMMA_INLINE constexpr int k_block_scale_bytes(ScaleType scale) {
  return scale == ScaleType::kE4M3 ? 8 : 4;
}

// On the FP8 tensor cores, a token has a float32 scale for each K block. It is *wide* there if its
// MX blocks lie too far apart to share one, and the scale is then minus zero.
constexpr uint32_t kWide = 0x80000000;

// A lane's accumulators are for two neighbouring tokens of each eight. It reads four scales at
// once.
JAXMMA_INLINE constexpr int scale_slot(int token) {
  return token / 16 * 16 + token % 8 / 2 * 4 + token % 16 / 8 * 2 + token % 2;
}

// The K blocks in a stage of the ring: two where that gives TMA rows of 128 bytes, and fits.
JAXMMA_INLINE constexpr int stage_k_blocks(Element weights, bool fp8, int width) {
  return traits(weights).bits == 4 && (fp8 || width <= 64) ? 2 : 1;
}

// The sums of a narrow tile's split K need no flag. The pre-pass fills their places with a NaN
// that no arithmetic gives, and the CTA that finishes them waits until that is gone.
constexpr int kWidestUnflagged = 32;
constexpr uint32_t kAbsent = 0xFFFFFFFF;

// The product's sizes, in tiles and records.
struct Counts {
  uint32_t matrices;     // Of the weights.
  BlockNumbers numbers;  // Of the blocks of rows, through the layer's weights.
  uint32_t row_blocks;
  uint32_t token_blocks;  // In each matrix of the batch, or the most M tiles.
  uint32_t k_blocks;      // An even number.
  uint32_t scale_pieces;  // Of 16 bytes, in each row's scales.
  uint32_t ctas;          // The most that the main kernel may have.

  Counts() = default;
  Counts(const WeightProduct& product, const Layer& layer, const Groups& groups, Tiling tiling)
      : matrices(groups ? groups.count : product.batch),
        numbers(BlockNumbers::of_rows(layer, kRows)),
        row_blocks(numbers.count()),
        token_blocks(groups ? groups.capacity : ceil_div(product.activations.rows, tiling.width)),
        k_blocks(2 * ceil_div(product.k, 2 * kBlockK)),
        scale_pieces(ceil_div(k_blocks * k_block_scale_bytes(product.weights.encoding.scale), 16)),
        ctas(std::min<int64_t>(
            std::min<int64_t>(int64_t(product.batch) * row_blocks * token_blocks, kMostCtas) *
                tiling.splits,
            kMostCtas)) {}
};

constexpr int kPartAlignment = 128;

struct Workspace {
  uint4* tokens;           // [batch, token blocks, K blocks]: swizzled tiles, in the runs' order
  float* token_scales;     // The same, of [width], in the order of `scale_slot`.
  float* run_scales;       // The same, of [runs, width]: a wide token's own scales.
  uint8_t* weight_scales;  // [matrices, row blocks, steps, kRows, a step's bytes]
  float* row_scales;       // [matrices, row blocks, kRows]: what was taken out of MX scales.
  float4* shared_sums;     // [CTAs, a tile]: a split's sums, for the CTA that finishes them.
  float4* own_sums;        // [CTAs, a tile]: promoted sums, where K is long.
  uint32_t* ready;         // [CTAs, warps]: whether its shared sums are there.
  uint32_t* amax;          // [batch, tokens]: for the quantizer's first pass.
  float* tensor_scales;    // [batch]
  int64_t bytes = 0;

  Workspace() = default;
  Workspace(void* start, const WeightProduct& product, Counts counts, Tiling tiling) {
    auto take = [&](auto*& part, int64_t size) {
      part = reinterpret_cast<std::decay_t<decltype(part)>>(uintptr_t(start) + bytes);
      bytes += ceil_div(size, kPartAlignment) * kPartAlignment;
    };
    const int64_t records =
        int64_t(product.batch) * counts.token_blocks * tiling.width * counts.k_blocks;
    const int64_t weight_blocks = int64_t(counts.matrices) * counts.row_blocks;
    const int64_t sums = int64_t(counts.ctas) * kRows * tiling.width * sizeof(float);
    take(tokens, records * kBlockK * (tiling.fp8 ? 1 : 2));
    take(token_scales, records * sizeof(float));
    take(run_scales, records * kRunsPerBlock * sizeof(float));
    take(weight_scales, weight_blocks * counts.scale_pieces * kRows * 16);
    take(row_scales, weight_blocks * kRows * sizeof(float));
    take(shared_sums, tiling.splits > 1 ? sums : 0);
    take(own_sums, !tiling.fp8 && product.k > kLongestUnpromotedK ? sums : 0);
    take(ready, counts.ctas * kMostConsumerWarps * sizeof(uint32_t));
    take(amax, int64_t(product.batch) * product.activations.rows * sizeof(uint32_t));
    take(tensor_scales, product.batch * sizeof(float));
  }
};

// A row of one of the layer's weights.
struct WeightRow {
  int part;
  uint32_t row;
};

struct Problem {
  WeightProduct product;  // With the first of the layer's weights and results.
  Groups groups;
  Quantization pending;  // How to quantize plain activations first, if it has an input.
  Tiling tiling;
  Counts counts;
  Workspace workspace;
  int rotation;  // The length of the groups of K by which plain activations are rotated, or 0.
  Layer layer;   // Its parts are siblings or a gate.

  // With a gate, the upper half of a tile holds its rows, and the lower half its partner's.
  JAXMMA_INLINE WeightRow weight_row(uint32_t row_block, uint32_t local) const {
    constexpr uint32_t kHalf = kRows / 2;
    if (layer.gated()) return {int(local / kHalf), row_block * kHalf + local % kHalf};
    const auto [part, block] = counts.numbers.find(row_block);
    return {part, block * kRows + local};
  }
  JAXMMA_INLINE bool quantizes() const { return pending.input.data; }
  // Whether the pre-pass takes a power of two out of each row's scales, for the epilogue.
  JAXMMA_INLINE bool rescales_rows() const {
    return product.weights.encoding.scale == ScaleType::kE8M0;
  }
  JAXMMA_INLINE int step_k_blocks() const {
    return stage_k_blocks(product.weights.encoding.element, tiling.fp8, tiling.width);
  }
  JAXMMA_INLINE bool has_mx_tokens() const {
    return (quantizes() ? pending.format : product.activations.encoding).scale == ScaleType::kE8M0;
  }
  JAXMMA_INLINE bool folds() const {
    return tiling.fp8 && product.weights.encoding.element == Element::kE2M1;
  }
};

// The weights' rows must be 16-byte aligned. M tiles are as high as the tiling is wide.
cudaError_t launch(const Problem& problem, cudaStream_t stream);

}  // namespace jaxmma::sm90::stream
