// The handlers of the GEMMs for sm_80 and later. The dequant GEMM takes any operands, so the
// bfloat16 one falls back on it where rows are not aligned.
#include "cuda/handlers/decoded.h"
#include "cuda/sm80/bf16_gemm.h"

namespace jaxmma::sm80 {
namespace {

ffi::Error dequant_gemm(const ProductCall& call) {
  return to_error(launch_dequant_gemm(call.product, call.stream, call.groups));
}

// What the pre-pass decodes of an operand, and what the GEMM then reads.
struct Decoding {
  Operand source;
  Operand result;
};

// Block FP8 is exact in bfloat16 without its scales, which a promoting GEMM applies to the sums.
Decoding decoding(const Operand& operand, const void* workspace, int k, bool promotes) {
  if (!workspace) return {operand, operand};
  Operand result = unscaled(operand, workspace, Element::kBfloat16, k);
  if (!promotes || !operand.has_blocks(ScaleType::kFloat32, kPromotedK)) return {operand, result};
  result.scales = operand.scales;
  result.encoding = {Element::kBfloat16, ScaleType::kFloat32, operand.encoding.block_rows,
                     kPromotedK};
  Operand elements = unscaled(operand, operand.data, operand.encoding.element, k);
  elements.row_bytes = operand.row_bytes;
  return {elements, result};
}

cudaError_t decode_and_multiply(const ProductCall& call, bool promotes, int held, void* lhs_room,
                                void* rhs_room) {
  const auto& [stream, product, groups] = call;
  const Decoding lhs = decoding(product.lhs, lhs_room, product.k, promotes);
  const Decoding rhs = decoding(product.rhs, rhs_room, product.k, promotes);
  const Product wide{lhs.result, rhs.result, product.out, product.k};
  if (!has_aligned_rows(wide)) return launch_dequant_gemm(product, stream, groups);
  if (lhs_room) {
    const int count = lhs_matrices(product.out, groups);
    JAXMMA_TRY(launch_decode(call, false, lhs.source, 0, count, lhs_room));
  }
  const int matrices = rhs_matrices(product.out, groups);
  for (int first = 0, count; first < matrices; first += count) {
    count = rhs_room ? std::min(held, matrices - first) : matrices;
    if (rhs_room) JAXMMA_TRY(launch_decode(call, true, rhs.source, first, count, rhs_room));
    JAXMMA_TRY(launch_bf16_gemm({wide, groups, promotes, first, first + count}, stream));
  }
  return cudaSuccess;
}

// The workspace of rhs has room for `held` matrices, which take turns in it.
ffi::Error bf16_gemm(const ProductCall& call, bool promotes, int32_t held, Result lhs_decoded,
                     Result rhs_decoded) {
  Reader reader;
  const auto& [stream, product, groups] = call;
  reader.require(!groups || groups.height == kBf16TileRows, "an M tile", "must have 128 rows");
  reader.require(held > 0 && held <= rhs_matrices(product.out, groups), "workspace",
                 "must hold some of the matrices");
  void* lhs_room =
      read_decoded(reader, product.lhs, *lhs_decoded, lhs_matrices(product.out, groups), product.k);
  void* rhs_room = read_decoded(reader, product.rhs, *rhs_decoded, held, product.k);
  return reader.ok() ? to_error(decode_and_multiply(call, promotes, held, lhs_room, rhs_room))
                     : reader.error();
}

template <class Binding>
auto widening(Binding&& binding) {
  return std::move(binding)
      .template Attr<bool>("promote")
      .template Attr<int32_t>("held")
      .template Ret<Buffer>()
      .template Ret<Buffer>();
}

JAXMMA_HANDLER(kDequantGemm, Dense<dequant_gemm>{}, bind_product());
JAXMMA_HANDLER(kGroupedDequantGemm, Grouped<dequant_gemm>{}, bind_grouped());
JAXMMA_HANDLER(kBf16Gemm, Dense<bf16_gemm>{}, widening(bind_product()));
JAXMMA_HANDLER(kGroupedBf16Gemm, Grouped<bf16_gemm>{}, widening(bind_grouped()));

}  // namespace
}  // namespace jaxmma::sm80

jaxmma::HandlerList jaxmma::sm80_handlers() {
  return {{"jaxmma_sm80_dequant_gemm", sm80::kDequantGemm},
          {"jaxmma_sm80_dequant_gemm_grouped", sm80::kGroupedDequantGemm},
          {"jaxmma_sm80_bf16", sm80::kBf16Gemm},
          {"jaxmma_sm80_bf16_grouped", sm80::kGroupedBf16Gemm}};
}
