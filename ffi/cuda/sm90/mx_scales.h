// The scales of MXFP8 operands, as the FP8 GEMM reads them. A step of K whose blocks share a scale
// in each row of lhs, and in each band of 128 rows of rhs, is multiplied as block FP8. Any other is
// a mixed step, which is exact too, but slower.
// jaxmma/_src/backends/cuda/mxfp8.py sizes the workspace in the same way.
#pragma once

#include "cuda/common/launchers.h"

namespace jaxmma::sm90 {

// What differs among a band's scales in one step. The rows of lhs are free to.
enum Mixing : uint32_t { kRhsRows = 1, kRhsBlocks = 2, kLhsBlocks = 4 };

// Whether the four scale bytes of a run differ.
JAXMMA_INLINE bool has_mixed_blocks(uint32_t run) { return run != (run & 0xFF) * 0x01010101; }

struct MxScales {
  static constexpr int kStepsPerWord = 4;

  uint32_t* runs;   // [matrices, steps, bands * kBlockK]: the four scale bytes of each row
  uint8_t* mixing;  // [matrices, bands, words * kStepsPerWord]
  uint32_t matrices;
  uint32_t bands;
  uint32_t steps;

  JAXMMA_INLINE uint32_t words() const { return (steps + kStepsPerWord - 1) / kStepsPerWord; }
  JAXMMA_INLINE uint32_t rows() const { return bands * kBlockK; }

  JAXMMA_INLINE uint32_t* runs_at(int matrix, uint32_t step) const {
    return runs + (int64_t(matrix) * steps + step) * rows();
  }
  JAXMMA_INLINE uint8_t* mixing_at(int matrix, uint32_t band) const {
    return mixing + (int64_t(matrix) * bands + band) * words() * kStepsPerWord;
  }
};

struct MxLayerScales {
  MxScales of[kMostParts][2];  // Those of lhs, then of rhs.
};

// A layer restated as block FP8, with all of its scales in a workspace.
class MxLayer {
 public:
  static constexpr int kAlignment = 128;

  Layer layer;
  Groups groups;
  MxLayerScales scales{};
  int64_t bytes = 0;

  MxLayer(void* workspace, const Layer& source, const Groups& groups)
      : layer(source), groups(groups), workspace_(static_cast<uint8_t*>(workspace)) {
    for (int i = 0; i < layer.count; ++i) {
      Product& part = layer.parts[i];
      if (has_own_lhs(i)) {
        scales.of[i][0] = restate(part.lhs, lhs_matrices(part.out, groups), part.k, 1);
      } else {
        part.lhs = layer.parts[0].lhs, scales.of[i][0] = scales.of[0][0];
      }
      scales.of[i][1] = restate(part.rhs, rhs_matrices(part.out, groups), part.k, kBlockK);
    }
  }

  bool has_own_lhs(int part) const { return part == 0 || layer.joint == Joint::kTerms; }

 private:
  template <class T>
  T* take(int64_t count) {
    const int64_t offset = bytes;
    bytes += ceil_div(count * int64_t{sizeof(T)}, kAlignment) * kAlignment;
    return reinterpret_cast<T*>(workspace_ + offset);
  }

  MxScales restate(Operand& operand, int64_t matrices, int k, int block_rows) {
    MxScales own{nullptr, nullptr, uint32_t(matrices), uint32_t(ceil_div(operand.rows, kBlockK)),
                 uint32_t(ceil_div(k, kBlockK))};
    operand.encoding = {Element::kE4M3, ScaleType::kFloat32, block_rows, kBlockK};
    operand.scale_rows = ceil_div(operand.rows, block_rows);
    operand.scale_columns = own.steps;
    operand.scales = take<float>(matrices * operand.scale_rows * own.steps);
    own.runs = take<uint32_t>(matrices * own.steps * own.rows());
    own.mixing = take<uint8_t>(matrices * own.bands * own.words() * MxScales::kStepsPerWord);
    return own;
  }

  uint8_t* workspace_;
};

// Fills the workspace of `target` from the scales of `source`.
cudaError_t launch_mx_scales(const Layer& source, const MxLayer& target, cudaStream_t stream);

// These need the workspace filled, and take what their block FP8 counterparts do.
cudaError_t launch_mxfp8_gemm(const MxLayer& product, Tiling tiling, cudaStream_t stream);
cudaError_t launch_mxfp8_layer(const MxLayer& layer, Tiling tiling, cudaStream_t stream);

}  // namespace jaxmma::sm90
