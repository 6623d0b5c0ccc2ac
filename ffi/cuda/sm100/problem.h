// How a product becomes calls of a GEMM. jaxmma/_src/backends/cuda/sm100.py sizes
// the workspace by the same rules.
#pragma once

#include <algorithm>
#include <optional>

#include "cuda/common/launchers.h"

namespace jaxmma::sm100 {

// The tensor-core instruction. kMxfp8 takes e4m3 and e5m2, and narrower elements once widened.
// The two kinds of block FP8 have float32 scales, which the instruction does not apply: CUTLASS's
// main loop does. kBfloat16 has no block scales.
enum class Kind { kMxfp8, kMxfp4, kNvfp4, kBlockFp8, kRowBlockFp8, kBfloat16 };

JAXMMA_INLINE constexpr bool has_float_scales(Kind kind) {
  return kind == Kind::kBlockFp8 || kind == Kind::kRowBlockFp8;
}

JAXMMA_INLINE constexpr bool has_tiled_scales(Kind kind) {
  return !has_float_scales(kind) && kind != Kind::kBfloat16;
}

constexpr int kSquareBlock = 128;

// The blocks of lhs are always one row high.
JAXMMA_INLINE constexpr int rhs_block_rows(Kind kind) {
  return kind == Kind::kBlockFp8 ? kSquareBlock : 1;
}

JAXMMA_INLINE constexpr ScaleType scale_type(Kind kind) {
  if (kind == Kind::kBfloat16) return ScaleType::kNone;
  if (has_float_scales(kind)) return ScaleType::kFloat32;
  return kind == Kind::kNvfp4 ? ScaleType::kE4M3 : ScaleType::kE8M0;
}

// The length of K under one scale.
JAXMMA_INLINE constexpr int block_length(Kind kind) {
  return has_float_scales(kind) ? kSquareBlock : kind == Kind::kNvfp4 ? 16 : 32;
}

JAXMMA_INLINE constexpr int element_bits(Kind kind) {
  return kind == Kind::kBfloat16 ? 16 : kind == Kind::kMxfp4 || kind == Kind::kNvfp4 ? 4 : 8;
}

// The instruction for a product, if there is one. An operand without block scales gets ones.
// Groups have no MXFP4 GEMM.
inline std::optional<Kind> kind_of(const Product& product, const Groups& groups) {
  const Operand &a = product.lhs, &b = product.rhs;
  const bool fp4 = a.encoding.element == Element::kE2M1 && b.encoding.element == Element::kE2M1;
  auto fits = [](const Operand& operand, Kind kind) {
    return operand.has_blocks(scale_type(kind), block_length(kind));
  };
  const Kind mx = fp4 && !groups ? Kind::kMxfp4 : Kind::kMxfp8;
  if ((a.has_no_blocks() || fits(a, mx)) && (b.has_no_blocks() || fits(b, mx))) return mx;
  if (fp4 && fits(a, Kind::kNvfp4) && fits(b, Kind::kNvfp4)) return Kind::kNvfp4;
  auto is_block_fp8 = [&](const Operand& operand, int block_rows) {
    return fits(operand, Kind::kBlockFp8) && operand.encoding.block_rows == block_rows &&
           traits(operand.encoding.element).bits == 8;
  };
  for (Kind kind : {Kind::kBlockFp8, Kind::kRowBlockFp8}) {
    if (is_block_fp8(a, 1) && is_block_fp8(b, rhs_block_rows(kind))) return kind;
  }
  auto is_bfloat16 = [](const Operand& operand) {
    return operand.encoding.element == Element::kBfloat16 && !operand.scales &&
           operand.row_bytes % 16 == 0;
  };
  if (is_bfloat16(a) && is_bfloat16(b)) return Kind::kBfloat16;
  return {};
}

// Scales lie in tiles of 128 rows by 4 columns, row by row through the batch. In a tile, 16 bytes
// hold the four columns of rows r, r + 32, r + 64 and r + 96.
struct ScaleTiles {
  static constexpr int kRows = 128, kColumns = 4, kBytes = kRows * kColumns;

  int down;
  int across;

  JAXMMA_INLINE ScaleTiles(Kind kind, int64_t rows, int k)
      : down(ceil_div(rows, kRows)), across(ceil_div(k, block_length(kind) * kColumns)) {}

  JAXMMA_INLINE int64_t bytes(int batch) const { return int64_t(batch) * down * across * kBytes; }

  JAXMMA_INLINE int64_t offset(int batch, uint32_t row, int column) const {
    const int64_t tile = (int64_t(batch) * down + row / kRows) * across + column / kColumns;
    return tile * kBytes + row % 32 * 16 + row % kRows / 32 * kColumns + column % kColumns;
  }
};

JAXMMA_INLINE bool divides_rows(const Groups& groups) { return groups && !groups.k_grouped; }

// Where groups divide the rows, each one's scales start a row of tiles. This leaves room for all
// the groups before it, whatever their sizes.
JAXMMA_INLINE int64_t first_scale_tile(int group, uint32_t first_row) {
  return int64_t(group) + first_row / ScaleTiles::kRows;
}

// TMA needs rows of a multiple of 16 bytes.
inline int padded_row_bytes(Kind kind, int k) { return ceil_div(k * element_bits(kind), 128) * 16; }

inline bool is_read_in_place(Kind kind, const Operand& operand) {
  return traits(operand.encoding.element).bits == element_bits(kind) && operand.row_bytes % 16 == 0;
}

// The accumulators truncate, so a longer K is multiplied in pieces, which are added in float32.
constexpr int kLongestPiece = kLongestUnpromotedK;

// Block FP8 is promoted as it goes, and is one piece. The bits in a row must fit an int.
constexpr int kLongestBlockFp8 = 1 << 27;

inline int longest_piece(Kind kind) {
  return has_float_scales(kind) ? kLongestBlockFp8 : kLongestPiece;
}

// The epilogue moves this many columns at a time.
constexpr int kGroup = 8;

JAXMMA_INLINE int64_t partial_columns(int columns) { return ceil_div(columns, kGroup) * kGroup; }

// Room for one piece of an operand.
struct Workspace {
  uint8_t* data;    // [batch, rows, padded_row_bytes], or null if the operand is read in place
  uint8_t* scales;  // [batch, down, across, 512], if the kind `has_tiled_scales`
};

struct Problem {
  Product product;
  Groups groups;
  Kind kind;
  Workspace lhs;
  Workspace rhs;
  float* partial;  // [partial_matrices, M, partial_columns], or null if K is one piece
  uint8_t* list;   // A GemmList's workspace, if it `is_listed`
};

// Whether it takes a grouped GEMM.
inline bool is_listed(const Problem& problem) {
  return problem.groups || !has_tiled_scales(problem.kind);
}

// The elements from `start` to `start + k` of each row.
struct Piece {
  int start;
  int k;
};

inline Piece piece_at(const Problem& problem, int start) {
  return {start, std::min(problem.product.k - start, longest_piece(problem.kind))};
}

// Where groups divide K, at most one starts in a piece and goes on past it. It keeps its sums in
// that piece's matrix.
inline int partial_matrices(const Problem& problem) {
  const int cuts = (problem.product.k - 1) / longest_piece(problem.kind);
  return problem.groups.k_grouped || cuts == 0 ? cuts : problem.product.out.batch;
}

// The room for each operand's scales.
inline ScaleTiles lhs_scale_tiles(const Problem& problem) {
  const Groups& groups = problem.groups;
  const int64_t rows = divides_rows(groups)
                           ? first_scale_tile(groups.count, groups.rows) * ScaleTiles::kRows
                           : problem.product.lhs.rows;
  return {problem.kind, rows, piece_at(problem, 0).k};
}

inline ScaleTiles rhs_scale_tiles(const Problem& problem) {
  return {problem.kind, problem.product.rhs.rows, piece_at(problem, 0).k};
}

// Whether the batch and the tiles along N fit a grid's axes, and the scales CUTLASS's strides.
inline bool fits_the_gemm(const Problem& problem) {
  const auto& [lhs, rhs, out, k] = problem.product;
  constexpr int64_t kLimit = int64_t{1} << 31;
  const int matrices = rhs_matrices(out, problem.groups);
  if (std::max(out.batch, matrices) > 0xFFFF || ceil_div(out.columns, 256) > 0xFFFF) return false;
  if (has_float_scales(problem.kind)) {
    const int64_t rows = std::max(lhs.scale_rows, rhs.scale_rows);
    return k <= kLongestBlockFp8 && rows * lhs.scale_columns < kLimit;
  }
  if (!has_tiled_scales(problem.kind)) return true;
  return lhs_scale_tiles(problem).bytes(lhs_matrices(out, problem.groups)) < kLimit &&
         rhs_scale_tiles(problem).bytes(matrices) < kLimit;
}

// A piece of an operand as the tensor cores read it.
struct Prepared {
  const uint8_t* data;    // [batch, rows, row_bytes]
  const uint8_t* scales;  // In ScaleTiles, or for block FP8 as they are stored
  int64_t row_bytes;
  int scale_pitch;  // The tiles across, or the float32 scales in a row.
  Element element;
};

// Where a piece's sums go.
struct Destination {
  Product product;
  float* partial;
  bool first;
  bool last;
};

struct Gemm {
  Kind kind;
  Prepared lhs;
  Prepared rhs;
  int k;  // With the zeros that pad a row.
  Destination destination;
};

inline Gemm gemm_for(const Problem& problem, Piece piece) {
  const Product& product = problem.product;
  const int bits = element_bits(problem.kind), row_bytes = padded_row_bytes(problem.kind, piece.k);
  auto prepared = [&](const Operand& operand, Workspace workspace) -> Prepared {
    const Element stored = operand.encoding.element;
    const Element element = traits(stored).bits == bits ? stored : Element::kE4M3;
    Prepared result{operand.data + piece.start / 8 * int64_t(bits), workspace.scales,
                    operand.row_bytes, ScaleTiles(problem.kind, 1, piece.k).across, element};
    if (workspace.data) {
      result.data = workspace.data;
      result.row_bytes = row_bytes;
    }
    if (has_float_scales(problem.kind)) {
      result.scales = static_cast<const uint8_t*>(operand.scales);
      result.scale_pitch = operand.scale_columns;
    }
    return result;
  };
  return {problem.kind,
          prepared(product.lhs, problem.lhs),
          prepared(product.rhs, problem.rhs),
          row_bytes * 8 / bits,
          {product, problem.partial, piece.start == 0, piece.start + piece.k == product.k}};
}

}  // namespace jaxmma::sm100
