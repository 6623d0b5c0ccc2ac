// The pre-pass's work on the weights' scales, whose rows are too short and too oddly aligned for
// TMA. It gathers each step's into a record, and restates MX scales in terms of their
// row's largest.
#pragma once

#include "cuda/sm90/stream/problem.h"
#include "cuda/weight_only/fragments.cuh"

namespace jaxmma::sm90::stream {

// What the host works out for all rows. The pre-pass is short enough for each instruction to show.
struct ScalePlan {
  static constexpr int kHeld = 2;  // The *pieces* of 16 bytes that a lane keeps in registers.

  uint32_t lane_bits;  // The logarithm of the lanes that share a row.
  uint32_t scale_bytes;
  uint32_t step_bytes;
  uint32_t largest_merged;
  bool rescales_rows, folds;

  explicit ScalePlan(const Problem& problem)
      : lane_bits(2),
        scale_bytes(problem.product.weights.encoding.scale == ScaleType::kFloat32 ? 4 : 1),
        step_bytes(problem.step_k_blocks() *
                   k_block_scale_bytes(problem.product.weights.encoding.scale)),
        largest_merged(largest_merged_byte(problem.product.weights.encoding.element)),
        rescales_rows(problem.rescales_rows()),
        folds(problem.folds()) {
    while (lane_bits < 5 && uint32_t(kHeld << lane_bits) < problem.counts.scale_pieces) ++lane_bits;
  }

  JAXMMA_INLINE uint32_t cta_rows() const { return kArrangeThreads >> lane_bits; }

  // A thread's row in the CTA, and its first piece. Neighbours share a row only if they must find
  // its largest scale: those of different rows write whole sectors.
  __device__ uint32_t row() const {
    return rescales_rows ? threadIdx.x >> lane_bits : threadIdx.x & (cta_rows() - 1);
  }
  __device__ uint32_t first_piece() const {
    return rescales_rows ? threadIdx.x & ((1 << lane_bits) - 1)
                         : (threadIdx.x << lane_bits) / kArrangeThreads;
  }
};

class ScaleRow {
 public:
  // `first` numbers the CTA's first row, through all the weights' tiles. A CTA stays within half a
  // tile, and so within one weight.
  __device__ __forceinline__ ScaleRow(const Problem& problem, const ScalePlan& plan, uint32_t first)
      : problem_(problem),
        plan_(plan),
        tile_(first / kRows),
        local_(first % kRows + plan.row()),
        matrix_(problem.counts.matrices == 1 ? 0 : tile_ / problem.counts.row_blocks),
        top_(problem.weight_row(tile_ - matrix_ * problem.counts.row_blocks, first % kRows)),
        weights_(problem.layer.parts[top_.part].rhs),
        row_(weights_.clamp(top_.row + plan.row())),
        bytes_(weights_.scale_columns * plan.scale_bytes),
        source_(static_cast<const uint8_t*>(weights_.scales) +
                weights_.first_scale(matrix_, row_) * plan.scale_bytes) {}

  __device__ __forceinline__ void arrange() const {
    if (problem_.groups && problem_.groups.spans[matrix_].size == 0) return;
    const uint32_t lanes = 1 << plan_.lane_bits, first = plan_.first_piece();
    const uint32_t pieces = problem_.counts.scale_pieces, rest = first + kHeld * lanes;
    uint4 held[kHeld];
    if (__builtin_expect(weights_.scales && is_aligned(weights_.scales, bytes_), true)) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        const uint32_t piece = first + i * lanes;
        held[i] = 16 * piece < bytes_ ? reinterpret_cast<const uint4*>(source_)[piece] : uint4{};
      }
    } else {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) held[i] = read_unaligned(first + i * lanes);
    }

    Restatement restate;
    if (plan_.rescales_rows) {
      const float post_scale = weights_.post_scale_at(matrix_, row_);
      LargestByte largest;
#pragma unroll
      for (const uint4& piece : held) largest.add(piece);
#pragma unroll 1
      for (uint32_t piece = rest; piece < pieces; piece += lanes)
        largest.add(read_unaligned(piece));
      restate = Restatement(plan_, largest.over_lanes(lanes));
      if (first == 0)
        problem_.workspace.row_scales[tile_ * kRows + local_] =
            decode_e8m0(restate.row_byte) * post_scale;
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * lanes < pieces) write(first + i * lanes, restate(held[i]));
    }
#pragma unroll 1
    for (uint32_t piece = rest; piece < pieces; piece += lanes)
      write(piece, restate(read_unaligned(piece)));
  }

 private:
  static constexpr uint32_t kEach = 0x01010101;
  static constexpr int kHeld = ScalePlan::kHeld;

  struct LargestByte {
    uint32_t even = 0, odd = 0;  // At the top of each half.

    __device__ __forceinline__ void add(uint4 piece) {
      odd = __vimax3_u16x2(__vimax3_u16x2(odd, piece.x, piece.y), piece.z, piece.w);
      even = __vimax3_u16x2(__vimax3_u16x2(even, piece.x << 8, piece.y << 8), piece.z << 8,
                            piece.w << 8);
    }

    __device__ __forceinline__ uint32_t over_lanes(uint32_t lanes) const {
      uint32_t top = __vmaxu2(even, odd);
      top = max(top, top << 16) >> 24;
#pragma unroll
      for (uint32_t distance = 1; distance < 32; distance *= 2) {
        if (distance < 4 || distance < lanes)
          top = max(top, __shfl_xor_sync(kWholeWarp, top, distance));
      }
      return top;
    }
  };

  __device__ __forceinline__ void write(uint32_t index, uint4 piece) const {
    uint8_t* records = problem_.workspace.weight_scales +
                       (uint64_t(tile_) * problem_.counts.scale_pieces + index) * kRows * 16;
    plan_.step_bytes == 16  ? write<uint4>(piece, records)
    : plan_.step_bytes == 8 ? write<uint2>(piece, records)
                            : write<uint32_t>(piece, records);
  }

  // Cuts a piece into the row's share of one record or of several.
  template <class Share>
  __device__ __forceinline__ void write(uint4 piece, uint8_t* records) const {
    Share shares[16 / sizeof(Share)];
    memcpy(shares, &piece, 16);
#pragma unroll
    for (int i = 0; i < 16 / sizeof(Share); ++i)
      reinterpret_cast<Share*>(records)[i * kRows + local_] = shares[i];
  }

  // Past a row's end, its bytes are zero.
  __device__ __forceinline__ uint4 read_unaligned(uint32_t piece) const {
    if (!weights_.scales) {  // The FP8 tensor cores' promotion then applies the post-scale.
      const uint32_t bits =
          to_bits(problem_.tiling.fp8 ? weights_.post_scale_at(matrix_, row_) : 1.0f);
      return {bits, bits, bits, bits};
    }
    const uint8_t* first = source_ + 16 * piece;
    const int left = bytes_ - 16 * piece, skipped = uintptr_t(first) % 4;
    if (left <= 0) return {};
    // Whole words would reach outside the array at its two ends.
    const auto* start = static_cast<const uint8_t*>(weights_.scales);
    const auto* end = start + uint64_t(problem_.counts.matrices) * weights_.scale_rows * bytes_;
    if (first - skipped < start || first - skipped + 20 > end)
      return bit_cast<uint4>(load_bytes(first, min(left, 16)));
    const uint32_t* words = reinterpret_cast<const uint32_t*>(first - skipped);
    auto word = [&](int i) {
      const uint32_t inside = __funnelshift_lc(~0u, 0, 8 * max(left - 4 * i, 0));
      return __funnelshift_r(words[i], words[i + 1], 8 * skipped) & inside;
    };
    return {word(0), word(1), word(2), word(3)};
  }

  // Takes a row's scale out of its MX scale bytes.
  //
  // For the fold, that is its largest, and the bytes become binades below it. A negative one does
  // not count: a zero block's, which has byte 0, unless it is in the first window.
  // For the 16-bit decoder, it is only the excess over what that can merge with an element's bias.
  struct Restatement {
    uint32_t row_byte = 127;
    bool folds = false;

    Restatement() = default;
    __device__ __forceinline__ Restatement(const ScalePlan& plan, uint32_t top)
        : folds(plan.folds) {
      row_byte = folds || top == 255 ? top : 127 + max(int(top - plan.largest_merged), 0);
    }

    __device__ __forceinline__ uint4 operator()(uint4 piece) const {
      auto each = [&](auto change) -> uint4 {
        return {change(piece.x), change(piece.y), change(piece.z), change(piece.w)};
      };
      if (folds) {
        const uint32_t ignored = row_byte == 255 ? ~0u : 0,
                       zero_flags = row_byte >= kWindow ? 0x80 * kEach : 0;
        return each([&](uint32_t bytes) {
          const uint32_t is_zero = ~((bytes & 0x7F * kEach) + 0x7F * kEach | bytes);
          return (row_byte * kEach - bytes) | (is_zero & zero_flags) | ignored;
        });
      }
      if (__builtin_expect(row_byte == 127, true)) return piece;
      return each([&](uint32_t bytes) { return __vsubus4(bytes, (row_byte - 127) * kEach); });
    }
  };

  const Problem& problem_;
  const ScalePlan& plan_;
  const uint32_t tile_, local_, matrix_;
  const WeightRow top_;  // The CTA's first.
  const Operand& weights_;
  const uint32_t row_, bytes_;
  const uint8_t* source_;
};

}  // namespace jaxmma::sm90::stream
