// CUTLASS's grouped GEMMs take a list with one GEMM for each group. A kernel writes it, so that the
// sizes stay on the device. Block FP8 and bfloat16 have only such GEMMs: each matrix of a batch is
// a group.
#pragma once

#include "cuda/sm100/problem.h"

namespace jaxmma::sm100 {

JAXMMA_INLINE int count_groups(const Product& product, const Groups& groups) {
  return groups ? groups.count : product.out.batch;
}

// All of one group's output, as a tile.
JAXMMA_INLINE Tile whole_group(const Product& product, const Groups& groups, int index) {
  if (!groups) return Tile::dense(product, {index, 0, 0});
  return Tile::in_m_tile(product, groups.k_grouped, groups.spans[index], 0, 0);
}

// One group's share of a piece, as a GEMM with a batch of one. Without a share it has no rows, and
// CUTLASS skips it. It never has no K: the tensor memory would then not be cleared.
JAXMMA_INLINE Gemm gemm_of_group(const Gemm& whole, const Groups& groups, Piece piece, int index) {
  const Product& product = whole.destination.product;
  const Tile group = whole_group(product, groups, index);
  const uint32_t piece_start = piece.start, piece_end = piece_start + piece.k;
  const uint32_t start = std::max(group.first_k, piece_start);
  const uint32_t end = std::min(group.end_k, piece_end);

  Gemm gemm = whole;
  Destination& destination = gemm.destination;
  Matrices& out = destination.product.out;
  out.batch = 1;
  out.rows = start < end ? group.end_row - group.row : 0;
  if (out.rows == 0) return gemm;
  if (groups.k_grouped) gemm.k = end - start;

  const int skipped = start - piece_start, column = skipped / block_length(whole.kind);
  auto advance = [&](Prepared& prepared, const Operand& operand, int matrix, int row, int tile) {
    prepared.data += (int64_t(matrix) * operand.rows + row) * prepared.row_bytes +
                     skipped / 8 * element_bits(whole.kind);
    if (has_float_scales(whole.kind)) {
      prepared.scales += (operand.first_scale(matrix, row) + column) * int(sizeof(float));
    } else if (has_tiled_scales(whole.kind)) {
      prepared.scales += ScaleTiles(whole.kind, operand.rows, whole.k)
                             .offset(matrix, tile * ScaleTiles::kRows, column);
    }
  };
  advance(gemm.lhs, product.lhs, group.lhs_matrix, group.row,
          divides_rows(groups) ? first_scale_tile(index, group.row) : 0);
  advance(gemm.rhs, product.rhs, group.rhs_matrix, 0, 0);

  Operand &lhs = destination.product.lhs, &rhs = destination.product.rhs;
  if (lhs.post_scale) lhs.post_scale = lhs.post_scale_address(group.batch, group.row);
  if (rhs.post_scale) rhs.post_scale = rhs.post_scale_address(group.group, 0);
  lhs.rows = out.rows;  // Its post-scales may end with the group.
  out.data = static_cast<uint8_t*>(out.data) +
             (int64_t(group.batch) * product.out.rows + group.row) * out.row_bytes();
  destination.first = start == group.first_k;
  destination.last = end == group.end_k;
  if (destination.first && destination.last) destination.partial = nullptr;
  if (destination.partial) {
    const int64_t matrix = groups.k_grouped ? group.first_k / kLongestPiece : group.batch;
    destination.partial += (matrix * product.out.rows + group.row) * partial_columns(out.columns);
  }
  return gemm;
}

// A workspace holds each CTA's tensor maps, then the list, then the same as CUTLASS's arrays.
struct GemmList {
  static constexpr int kMapBytes = 128 * 1024, kBytesPerGroup = 512, kAlignment = 128;

  Gemm whole;
  int count;
  uint8_t* workspace;

  static int64_t bytes(int count) { return kMapBytes + int64_t(count) * kBytesPerGroup; }

  JAXMMA_INLINE Gemm* gemms() const { return reinterpret_cast<Gemm*>(workspace + kMapBytes); }
};

}  // namespace jaxmma::sm100
