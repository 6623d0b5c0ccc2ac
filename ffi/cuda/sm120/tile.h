// Where a block of the GEMM keeps its operands, and which thread moves what. For host and device.
//
// A block computes 128 x 128 outputs in steps of 128 of K. Each of its eight warps takes four
// pieces of lhs (16 rows each) by four of rhs (8 rows each), one instruction's slice of K at a
// time.
#pragma once

#include "common/views.h"
#include "cuda/ptx/narrow_layouts.h"

namespace jaxmma::sm120 {

constexpr int kTile = 128;
constexpr int kStep = 128;
constexpr int kThreads = 256;
constexpr int kPieces = 4;
constexpr int kSharedLimit = 99 * 1024;

enum Side { kLhs, kRhs };

JAXMMA_INLINE constexpr int piece_rows(Side side) { return side == kLhs ? 16 : 8; }

// The first of a warp's rows in the tile.
JAXMMA_INLINE constexpr int warp_row(Side side, int warp) {
  return (side == kLhs ? warp % 2 : warp / 2) * kPieces * piece_rows(side);
}

// Scales

// A row's scales move in words: four bytes, or one float32. This many cover a step.
JAXMMA_INLINE constexpr int scale_words_per_step(ScaleType scale) {
  return scale == ScaleType::kE4M3 ? 2 : 1;
}

// The place of a row's word among the tile's 128. The same row of a warp's four pieces is adjacent,
// so that one load fetches all four.
JAXMMA_INLINE constexpr int scale_slot(Side side, int row) {
  const int piece = piece_rows(side), in_warp = row % (kPieces * piece);
  return row - in_warp + in_warp % piece * kPieces + in_warp / piece;
}

// The row of a piece whose scales a lane hands to the instruction.
JAXMMA_INLINE constexpr int scale_row(Side side, int lane) {
  return lane / 4 + (side == kLhs ? lane % 2 * 8 : 0);
}

// Elements

// A row of a step is a run of 16-byte units, each of which is a row of a matrix for `ldmatrix`:
//
//   FP8         8 units of 16 elements
//   FP6         8 units of 16 elements in 12 bytes, and 4 unused
//   FP4         8 units of 16 elements in 8 bytes, and 8 unused
//   FP4 x FP4   4 units of 32 elements, under kind::mxf4nvf4
template <class Mma>
struct StepLayout {
  static constexpr int kSlices = kStep / Mma::instruction().k();
  static constexpr int kUnits = 2 * kSlices;
  static constexpr int kRowBytes = 16 * kUnits;
  static constexpr int kScaleWords = scale_words_per_step(Mma::instruction().scale);
  static constexpr int kSlicesPerWord = kSlices / kScaleWords;

  // Swizzled, so that the same unit of eight successive rows covers all banks.
  JAXMMA_INLINE static constexpr int offset(int row, int unit) {
    return row * kRowBytes + 16 * (unit ^ (row % 8 * kUnits / 8));
  }

  // What a lane points `ldmatrix` at, to load one piece of lhs or two of rhs from row `first` on.
  JAXMMA_INLINE static constexpr int matrix_offset(Side side, int first, int slice, int lane) {
    const int matrix = lane / 8;
    const int lower = side == kLhs ? matrix % 2 : matrix / 2;
    const int right = side == kLhs ? matrix / 2 : matrix % 2;
    return first * kRowBytes + offset(lower * 8 + lane % 8, 2 * slice + right);
  }

  JAXMMA_INLINE static constexpr int byte_selector(int slice) {
    return slice % kSlicesPerWord * Mma::instruction().scales_per_row();
  }
};

// How the block copies a step of an operand. Neighbouring threads read neighbouring bytes.
template <class Mma, Side kSide>
struct CopyPlan {
  using Layout = StepLayout<Mma>;
  static constexpr Element kElement =
      kSide == kLhs ? Mma::instruction().lhs : Mma::instruction().rhs;
  static constexpr int kStepBytes = kStep * traits(kElement).bits / 8;
  static constexpr int kUnitBytes = kStepBytes / Layout::kUnits;
  static constexpr int kBytes = kUnitBytes == 12 ? 4 : kUnitBytes;  // In one copy.
  static constexpr int kCopiesPerRow = kUnitBytes / kBytes;         // By one thread.
  static constexpr int kRowsPerPass = kThreads / Layout::kUnits;
  static constexpr int kPasses = kTile / kRowsPerPass;

  JAXMMA_INLINE static constexpr int row(int thread, int pass) {
    return pass * kRowsPerPass + thread / Layout::kUnits;
  }

  // From the start of the step in that row.
  JAXMMA_INLINE static constexpr int source(int thread, int copy) {
    return (copy * Layout::kUnits + thread % Layout::kUnits) * kBytes;
  }

  JAXMMA_INLINE static constexpr int target(int thread, int pass, int copy) {
    const int byte = source(thread, copy);
    return pass * kRowsPerPass * Layout::kRowBytes +
           Layout::offset(row(thread, 0), byte / kUnitBytes) + byte % kUnitBytes;
  }
};

// One step of both operands in shared memory.
template <class Mma>
struct alignas(128) Stage {
  uint8_t elements[2][kTile * StepLayout<Mma>::kRowBytes];
  uint32_t scales[StepLayout<Mma>::kScaleWords][2][kTile];
};

template <class Mma>
constexpr int kStages = kSharedLimit / sizeof(Stage<Mma>);

}  // namespace jaxmma::sm120
