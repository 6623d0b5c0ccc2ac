// The pre-pass of the bfloat16 GEMMs, which decodes narrow operands into a workspace.
#pragma once

#include "cuda/handlers/product_call.h"

namespace jaxmma {

inline bool has_aligned_rows(const Operand& operand) {
  return is_aligned(operand.data, operand.row_bytes);
}

inline bool has_aligned_rows(const Product& product) {
  return has_aligned_rows(product.lhs) && has_aligned_rows(product.rhs);
}

// The operand that a pre-pass leaves: `element`s with no block scales, in rows of whole chunks.
inline Operand unscaled(const Operand& source, const void* data, Element element, int k) {
  Operand operand = source;
  operand.data = static_cast<const uint8_t*>(data);
  operand.scales = nullptr;
  operand.encoding = {element, ScaleType::kNone, 1, 1};
  operand.row_bytes = ceil_div(k, kChunk) * kChunk * traits(element).bits / 8;
  return operand;
}

// Room for some matrices of an operand in bfloat16, or null if it is bfloat16 already.
inline void* read_decoded(Reader& reader, const Operand& operand, Buffer buffer, int matrices,
                          int k) {
  if (operand.encoding.element == Element::kBfloat16 && !operand.scales) return nullptr;
  reader.require(operand.has_known_blocks(), "an operand", "must be bfloat16 or in a known format");
  const int length = reader.dimension("k", ceil_div(k, kChunk) * kChunk);
  void* data = reader.array<void>("workspace", buffer, ffi::BF16, {matrices, operand.rows, length});
  reader.require(is_aligned(data), "workspace", "is not aligned");
  return data;
}

// Decodes `count` matrices of one side from `first` on, but no expert without rows. The
// post-scales are left to multiply the sums.
inline cudaError_t launch_decode(const ProductCall& call, bool is_rhs, Operand source, int first,
                                 int count, void* workspace) {
  const int scale_bytes = source.encoding.scale == ScaleType::kFloat32 ? 4 : 1;
  if (source.scales) {
    source.scales =
        static_cast<const uint8_t*>(source.scales) + source.first_scale(first, 0) * scale_bytes;
  }
  source.data = source.row(first, 0);
  source.post_scale = nullptr;
  const Matrices target{workspace, Element::kBfloat16, count, source.rows,
                        int(ceil_div(call.product.k, kChunk) * kChunk)};
  const bool experts = is_rhs && call.groups && !call.groups.k_grouped;
  return launch_dequantize({source, target, false}, call.stream,
                           experts ? call.groups.spans + first : nullptr);
}

}  // namespace jaxmma
