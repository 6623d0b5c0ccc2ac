// What the handlers share that run a layer on Hopper's FP8 GEMM.
#pragma once

#include "cuda/handlers/layer_call.h"

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxmma::sm90::Tiling, StructMember<int32_t>("width"),
                                      StructMember<int32_t>("cluster"),
                                      StructMember<bool>("transposed"));

namespace jaxmma::sm90 {

inline void check_fp8_layer(Reader& reader, const Layer& layer) {
  auto fits = [](const Operand& each, bool may_have_row_blocks) {
    const auto [element, scale, height, length] = each.encoding;
    return element == Element::kE4M3 && scale == ScaleType::kFloat32 && length == kBlockK &&
           (height == kBlockK || (may_have_row_blocks && height == 1)) && !each.post_scale &&
           is_aligned(each.data, each.row_bytes);
  };
  reader.require(layer.joint != Joint::kTerms || !layer.has_epilogue, "terms",
                 "cannot have an epilogue");
  for (int i = 0; i < layer.count; ++i) {
    reader.require(fits(layer.parts[i].lhs, true), "lhs",
                   "must be aligned e4m3 with only block scales");
    reader.require(fits(layer.parts[i].rhs, false), "rhs", "must be the same, in square blocks");
  }
}

// Like `Layered`, for a gate whose first two results are its codes and its scales in fp8_1x128.
// Its bfloat16 result is then only room to work in.
template <auto kBody>
struct Quantizing {
  template <class... Rest>
  ffi::Error operator()(cudaStream_t stream, Result codes, Result scales, Rest... rest) const {
    return run_layer<Table::kFilled>(
        [&](LayerCall call, auto... own) {
          Reader reader;
          const Matrices& out = call.layer.parts[0].out;
          reader.require(
              call.layer.gated() && out.element == Element::kBfloat16 && out.columns % 16 == 0,
              "a quantized result", "must be a gate's, in whole vectors");
          call.layer.quantized = {
              reader.array<uint8_t>("codes", *codes, ffi::U8, {out.batch, out.rows, out.columns}),
              reader.array<float>("scales", *scales, ffi::F32,
                                  {out.batch, out.rows, ceil_div(out.columns, kBlockK)})};
          reader.require(is_aligned(call.layer.quantized.codes), "codes", "are not aligned");
          return reader.ok() ? kBody(call, own...) : reader.error();
        },
        stream, rest...);
  }
};

inline auto bind_quantizing_layer() {
  return bind_layer(bind_stream().Ret<Buffer>().Ret<Buffer>());
}

}  // namespace jaxmma::sm90
