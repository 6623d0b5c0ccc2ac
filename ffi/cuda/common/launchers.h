// The launchers that handlers call. Each enqueues work on a stream, and does nothing else.
#pragma once

#include <cuda_runtime_api.h>

#include <utility>

#include "common/views.h"
#include "cuda/common/groups.h"
#include "cuda/common/layer.h"

#define JAXMMA_TRY(call)                                                         \
  do {                                                                           \
    if (const cudaError_t status = (call); status != cudaSuccess) return status; \
  } while (false)

namespace jaxmma {

// What a launcher's dispatch returns for a format or an element type that it has no code for.
inline cudaError_t invalid_format() { return cudaErrorInvalidValue; }

cudaError_t launch_clear(uint32_t* amax, int64_t count, cudaStream_t stream);
cudaError_t launch_amax(const Quantization& quantization, cudaStream_t stream);
cudaError_t launch_quantize(const Quantization& quantization, cudaStream_t stream);

// With groups, each is quantized as a matrix of its own, and spread along the columns' K.
cudaError_t launch_quantize_both_axes(const BothAxes& both, const Groups& groups,
                                      cudaStream_t stream);

// The same for a hidden layer, or for its two gradients. Their input is the gate, whose rows are
// whole vectors, and their formats have no tensor scale.
cudaError_t launch_quantize_hidden(const BothAxes (&outputs)[2], Hidden hidden,
                                   const Groups& groups, cudaStream_t stream);

// With `spans`, it skips the matrices of empty groups.
cudaError_t launch_dequantize(const Dequantization& dequantization, cudaStream_t stream,
                              const MTile* spans = nullptr);

// Fills the groups' table, and zeroes the outputs that belong to no M tile.
cudaError_t launch_tile_table(const Groups& groups, const Matrices& out, cudaStream_t stream);

// The same for groups that divide K with no gaps between them.
cudaError_t launch_unpadded_table(const Groups& groups, const Matrices& out, cudaStream_t stream);

// Tensor cores truncate as they accumulate. Past this K, even 16-bit sums need promotion.
constexpr int kLongestUnpromotedK = 16384;

// The weight-only kernels take K in K blocks of this length.
constexpr int kBlockK = 128;

// They keep offsets within a CTA's rows in 32 bits.
constexpr int kLongestWeightOnlyK = 1 << 20;

// Whether they can decode a format. A K block of a row must have four e8m0 scales of its own, eight
// e4m3 scales or one float32 scale.
constexpr bool is_weight_format(const Format& format) {
  switch (format.scale) {
    case ScaleType::kE8M0:
      return format.block_length == kBlockK / 4 && format.block_rows == 1;
    case ScaleType::kE4M3:
      return format.block_length == kBlockK / 8 && format.element == Element::kE2M1;
    case ScaleType::kFloat32:
      return (format.block_length == kBlockK || format.block_length == kWholeAxis) &&
             format.element == Element::kE4M3;
    default:
      return false;
  }
}

constexpr uint32_t kWeightFormats = formats_where(is_weight_format);

constexpr bool has_weight_format(Encoding encoding) {
  return kWeightFormats >> find_operand_format(encoding) & 1;
}

// Whether kernels can rotate activations in groups of this length.
constexpr bool is_rotation(int size) { return size == kChunk || size == 2 * kChunk; }

namespace sm80 {

// The dequant GEMMs take any operands at any alignment, and M tiles of any height.
cudaError_t launch_dequant_gemm(const Product& product, cudaStream_t stream,
                                const Groups& groups = {});

// The weights and the results are those of the layer, whose parts are siblings or a gate. A
// `rotation` other than 0 applies to the activations, which are then bfloat16.
cudaError_t launch_weight_only(const WeightProduct& product, const Layer& layer, int rotation,
                               cudaStream_t stream);

// A CTA takes one M tile, of up to kFewTokens rows, and its `warps` split K. This fills
// the groups' table, if it needs one.
constexpr int kFewTokens = 16;
cudaError_t launch_grouped_weight_only(const WeightProduct& product, const Layer& layer,
                                       const Groups& groups, int warps, cudaStream_t stream);

}  // namespace sm80

namespace sm90 {

cudaError_t launch_dequant_gemm(const Product& product, cudaStream_t stream, const Groups& groups);

// The columns in a CTA's tile, and the number of CTAs that share loads.
struct Tiling {
  int32_t width;
  int32_t cluster;
  // Whether the result is stored with its axes swapped. 16-bit rows must be whole vectors.
  // Only the FP8 GEMM for an rhs with square blocks can, and not where groups divide the rows.
  bool transposed;
};

constexpr int kTileRows = 128;

// The widths that are compiled. With column scales, only three stages would fit at 256.
template <int... kWidths>
using Widths = std::integer_sequence<int, kWidths...>;
template <bool kColumnScales>
using DenseWidths =
    std::conditional_t<kColumnScales, Widths<64, 128, 192>, Widths<64, 128, 192, 256>>;
template <bool kColumnScales>
using GroupedWidths = std::conditional_t<kColumnScales, Widths<128, 192>, Widths<128, 256>>;
constexpr int kGatedWidth = 256;  // Each of its halves is as wide as a block of scales.
using LayerWidths = Widths<128, kGatedWidth>;
using MxWidths = Widths<64, 128, 256>;

// The scales of an rhs with blocks of one row, as [matrices, steps, pitch].
struct ColumnScales {
  float* data;
  uint32_t pitch;  // The rows of rhs, in whole tiles.

  JAXMMA_INLINE float* step(const Operand& rhs, int matrix, int index) const {
    return data + (int64_t(matrix) * rhs.scale_columns + index) * pitch;
  }
};

cudaError_t launch_column_scales(const Product& product, const Groups& groups,
                                 ColumnScales transposed_scales, cudaStream_t stream);

// These need 16-byte aligned rows. FP8 block scales are float32; bfloat16 operands have none.
// M tiles are as high as a cluster's tiles. With `promote`, 16-bit sums are promoted at every step.
cudaError_t launch_fp8_gemm(const Product& product, const Groups& groups, Tiling tiling,
                            cudaStream_t stream, ColumnScales transposed_scales = {});
cudaError_t launch_bf16_gemm(const Product& product, const Groups& groups, Tiling tiling,
                             bool promote, cudaStream_t stream);

// A grouped product of bfloat16, whose rhs is [matrices, K, row_bytes]. If the groups divide K, so
// is lhs, and the table is that of `launch_unpadded_table`.
cudaError_t launch_mn_major_gemm(const Product& product, const Groups& groups, Tiling tiling,
                                 cudaStream_t stream);

// The operands are e4m3 with no post-scales, and the blocks of rhs are square. The results have
// 16 bits, in rows of whole vectors. Groups divide the rows.
cudaError_t launch_fp8_layer(const Layer& layer, const Groups& groups, Tiling tiling,
                             cudaStream_t stream);

// A folded row and what folding dropped from it, in units of the row's scale.
struct alignas(16) RowSummary {
  float norm;
  float sum;
  float dropped_norm;
  float dropped_sum;
};

// A row's summary and its scale.
constexpr int kFoldedRowFloats = sizeof(RowSummary) / sizeof(float) + 1;

// An MX operand as e4m3 elements with one scale a row or, if groups divide K, one for each
// group in a row.
struct Folded {
  uint8_t* data;          // [batch, rows, K in whole chunks]
  RowSummary* summaries;  // [batch or groups, rows]
  float* scales;          // [batch or groups, rows]
};

struct Fold {
  Product product;
  Groups groups;
  DequantTiles tiles;
  Folded lhs;  // It has no data if lhs is block FP8, which needs no folding.
  Folded rhs;
  int32_t* flagged;  // A count, then the numbers of that many dequant tiles.
};

// Folds the MX operands, and empties `flagged`.
cudaError_t launch_fold(const Fold& fold, cudaStream_t stream);

// Lists in `flagged` the tiles of the finished product where the fold lost too much.
cudaError_t launch_guard(const Fold& fold, cudaStream_t stream);

// Computes the flagged tiles again, exactly.
cudaError_t launch_rescue(const Fold& fold, cudaStream_t stream);

}  // namespace sm90
}  // namespace jaxmma
