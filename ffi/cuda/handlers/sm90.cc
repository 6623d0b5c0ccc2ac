// The handlers for sm_90a. Where a buffer is not aligned for TMA, each falls back on the
// dequant GEMM, which reads anything.
#include "cuda/handlers/decoded.h"
#include "cuda/handlers/fp8_layer.h"
#include "cuda/sm90/mx_scales.h"

#ifndef JAXMMA_HAS_SM90A
jaxmma::HandlerList jaxmma::sm90_handlers() { return {}; }
#else

namespace jaxmma::sm90 {
namespace {

template <class Accepts>
void require_operands(Reader& reader, const Product& product, const char* complaint,
                      Accepts accepts) {
  reader.require(reader.ok() && accepts(product.lhs), "lhs", complaint);
  reader.require(reader.ok() && accepts(product.rhs), "rhs", complaint);
}

int matrices(const ProductCall& call, int side) {
  return (side ? rhs_matrices : lhs_matrices)(call.product.out, call.groups);
}

cudaError_t decode(const ProductCall& call) {
  return launch_dequant_gemm(call.product, call.stream, call.groups);
}

ffi::Error dequant_gemm(const ProductCall& call) { return to_error(decode(call)); }

bool is_block_fp8(const Operand& operand) {
  const Encoding format = operand.encoding;
  const bool blocks = operand.has_blocks(ScaleType::kFloat32, 128) &&
                      (format.block_rows == 1 || format.block_rows == 128);
  return traits(format.element).bits == 8 && (operand.has_no_blocks() || blocks);
}

void check_transposed_store(Reader& reader, const ProductCall& call, Tiling tiling) {
  const Matrices& out = call.product.out;
  const bool stores =
      out.element == Element::kFloat32 || is_aligned(out.data, int64_t{2} * out.rows);
  reader.require(!tiling.transposed || (stores && has_aligned_rows(call.product) &&
                                        (!call.groups || call.groups.k_grouped)),
                 "the result", "cannot be stored transposed");
}

ffi::Error fp8_gemm(const ProductCall& call, Tiling tiling, Result column_scales) {
  Reader reader;
  const Product& product = call.product;
  require_operands(reader, product, "must be FP8 with float32 scales", is_block_fp8);
  ColumnScales transposed_scales{};
  reader.require(tiling.width > 0 && tiling.width % 16 == 0, "the tiling", "is unknown");
  if (reader.ok() && product.rhs.scales && product.rhs.encoding.block_rows == 1) {
    transposed_scales.pitch = ceil_div(product.rhs.rows, tiling.width) * tiling.width;
    transposed_scales.data = reader.array<float>(
        "workspace", *column_scales, ffi::F32,
        {matrices(call, 1), product.rhs.scale_columns, transposed_scales.pitch});
    reader.require(is_aligned(transposed_scales.data), "workspace", "is not aligned");
  }
  check_transposed_store(reader, call, tiling);
  if (!reader.ok()) return reader.error();
  return to_error(has_aligned_rows(product) ? launch_fp8_gemm(product, call.groups, tiling,
                                                              call.stream, transposed_scales)
                                            : decode(call));
}

ffi::Error fp8_layer(const LayerCall& call, Tiling tiling) {
  Reader reader;
  check_fp8_layer(reader, call.layer);
  return reader.ok() ? to_error(launch_fp8_layer(call.layer, call.groups, tiling, call.stream))
                     : reader.error();
}

bool is_foldable(const Operand& operand) {
  return operand.has_blocks(ScaleType::kE8M0, 32) && operand.encoding.block_rows == 1 &&
         !operand.post_scale;
}

MxLayer read_mx_layer(Reader& reader, const Layer& layer, const Groups& groups, Buffer workspace) {
  for (int i = 0; i < layer.count; ++i) {
    require_operands(reader, layer.parts[i], "must be MXFP8", [](const Operand& operand) {
      return is_foldable(operand) && operand.encoding.element == Element::kE4M3;
    });
  }
  const MxLayer restated(workspace.untyped_data(), layer, groups);
  const void* data = reader.array<void>(
      "workspace", workspace, ffi::U8, {restated.bytes / MxLayer::kAlignment, MxLayer::kAlignment});
  reader.require(is_aligned(data), "workspace", "is not aligned");
  return restated;
}

ffi::Error mxfp8_gemm(const ProductCall& call, Tiling tiling, Result workspace) {
  Reader reader;
  const Layer source = Layer::of(call.product);
  const MxLayer restated = read_mx_layer(reader, source, call.groups, *workspace);
  check_transposed_store(reader, call, tiling);
  if (!reader.ok()) return reader.error();
  if (!has_aligned_rows(call.product)) return to_error(decode(call));
  const cudaError_t status = launch_mx_scales(source, restated, call.stream);
  return to_error(status == cudaSuccess ? launch_mxfp8_gemm(restated, tiling, call.stream)
                                        : status);
}

ffi::Error mxfp8_layer(const LayerCall& call, Tiling tiling) {
  Reader reader;
  const MxLayer restated = read_mx_layer(reader, call.layer, call.groups, call.workspace);
  check_fp8_layer(reader, restated.layer);
  if (!reader.ok()) return reader.error();
  const cudaError_t status = launch_mx_scales(call.layer, restated, call.stream);
  return to_error(status == cudaSuccess ? launch_mxfp8_layer(restated, tiling, call.stream)
                                        : status);
}

cudaError_t fold_and_multiply(const Fold& fold, Tiling tiling, cudaStream_t stream) {
  const Product& product = fold.product;
  if (!product.lhs.has_aligned_chunks() || !product.rhs.has_aligned_chunks()) {
    JAXMMA_TRY(launch_dequant_gemm(product, stream, fold.groups));
    return cudaMemsetAsync(fold.flagged, 0, sizeof(int32_t), stream);
  }
  auto folded = [&](const Operand& source, const Folded& target) {
    Operand operand = unscaled(source, target.data, Element::kE4M3, product.k);
    operand.post_scale = target.scales;
    operand.post_scale_rows = source.rows;
    return operand;
  };
  const Product fp8{fold.lhs.data ? folded(product.lhs, fold.lhs) : product.lhs,
                    folded(product.rhs, fold.rhs), product.out, product.k};
  JAXMMA_TRY(launch_fold(fold, stream));
  JAXMMA_TRY(launch_fp8_gemm(fp8, fold.groups, tiling, stream));
  JAXMMA_TRY(launch_guard(fold, stream));
  return launch_rescue(fold, stream);
}

ffi::Error mx_fold(const ProductCall& call, Tiling tiling, Result lhs_folded, Result rhs_folded,
                   Result row_data, Result flagged) {
  Reader reader;
  const Groups& groups = call.groups;
  Fold fold{call.product, groups, DequantTiles(call.product.out, groups), {}, {}, nullptr};
  const bool folds_lhs = !is_block_fp8(fold.product.lhs);
  reader.require(is_foldable(fold.product.rhs) && (!folds_lhs || is_foldable(fold.product.lhs)),
                 "the operands", "must have 1x32 e8m0 scales, unless lhs is block FP8");
  if (!reader.ok()) return reader.error();

  const Matrices& shape = fold.product.out;
  const int64_t length = ceil_div(fold.product.k, kChunk) * kChunk,
                lhs_rows = int64_t(shape.batch) * shape.rows;
  const int64_t rows = lhs_rows + int64_t(rhs_post_scale_matrices(shape, groups)) * shape.columns;
  auto* lhs_data =
      reader.array<uint8_t>("workspace", *lhs_folded, ffi::U8,
                            {lhs_matrices(shape, groups), shape.rows, folds_lhs ? length : 0});
  auto* rhs_data = reader.array<uint8_t>("workspace", *rhs_folded, ffi::U8,
                                         {rhs_matrices(shape, groups), shape.columns, length});
  auto* summaries =
      reader.array<RowSummary>("workspace", *row_data, ffi::F32, {rows * kFoldedRowFloats});
  fold.flagged = reader.array<int32_t>("workspace", *flagged, ffi::S32, {1 + fold.tiles.count()});
  reader.require(is_aligned(lhs_data) && is_aligned(rhs_data) && is_aligned(summaries), "workspace",
                 "is not aligned");
  if (!reader.ok()) return reader.error();
  float* scales = reinterpret_cast<float*>(summaries + rows);
  fold.lhs = {folds_lhs ? lhs_data : nullptr, summaries, scales};
  fold.rhs = {rhs_data, summaries + lhs_rows, scales + lhs_rows};
  return to_error(fold_and_multiply(fold, tiling, call.stream));
}

template <bool kMnMajor>
cudaError_t dequantize_and_multiply(const ProductCall& call, void* const* workspaces, Tiling tiling,
                                    bool promote) {
  const auto& [stream, product, groups] = call;
  Product wide = product;
  Operand* const operands[] = {&wide.lhs, &wide.rhs};
  for (int side : {0, 1}) {
    if (!workspaces[side] && !has_aligned_rows(*operands[side])) return decode(call);
  }
  for (int side : {1, 0}) {
    if (!workspaces[side]) continue;
    Operand& operand = *operands[side];
    JAXMMA_TRY(launch_decode(call, side, operand, 0, matrices(call, side), workspaces[side]));
    operand = unscaled(operand, workspaces[side], Element::kBfloat16, product.k);
  }
  return kMnMajor ? launch_mn_major_gemm(wide, groups, tiling, stream)
                  : launch_bf16_gemm(wide, groups, tiling, promote, stream);
}

template <bool kMnMajor>
ffi::Error bf16_gemm(const ProductCall& call, Tiling tiling, bool promote, Result lhs_decoded,
                     Result rhs_decoded) {
  Reader reader;
  const Product& product = call.product;
  const bool reads_lhs = is_narrow(product.lhs.encoding.element) || has_aligned_rows(product.lhs);
  reader.require(!kMnMajor || (reads_lhs && !promote), "an MN-major product",
                 "needs aligned rows, and cannot be promoted at every step");
  void* const workspaces[] = {
      read_decoded(reader, product.lhs, *lhs_decoded, matrices(call, 0), product.k),
      read_decoded(reader, product.rhs, *rhs_decoded, matrices(call, 1), product.k)};
  return reader.ok()
             ? to_error(dequantize_and_multiply<kMnMajor>(call, workspaces, tiling, promote))
             : reader.error();
}

template <class Binding>
auto tiled(Binding&& binding) {
  return std::move(binding).template Attr<Tiling>("tile");
}

template <class Binding>
auto with_two_workspaces(Binding&& binding) {
  return std::move(binding).template Ret<Buffer>().template Ret<Buffer>();
}

template <class Binding>
auto folding(Binding&& binding) {
  return with_two_workspaces(with_two_workspaces(tiled(std::move(binding))));
}

template <class Binding>
auto widening(Binding&& binding) {
  return with_two_workspaces(tiled(std::move(binding)).template Attr<bool>("promote"));
}

JAXMMA_HANDLER(kDequantGemm, Dense<dequant_gemm>{}, bind_product());
JAXMMA_HANDLER(kFp8Gemm, Dense<fp8_gemm>{}, tiled(bind_product()).Ret<Buffer>());
JAXMMA_HANDLER(kFp8Layer, Layered<fp8_layer>{}, tiled(bind_layer()));
JAXMMA_HANDLER(kFp8Hidden, Quantizing<fp8_layer>{}, tiled(bind_quantizing_layer()));
JAXMMA_HANDLER(kMxfp8Gemm, Dense<mxfp8_gemm>{}, tiled(bind_product()).Ret<Buffer>());
JAXMMA_HANDLER(kMxfp8Layer, Layered<mxfp8_layer>{}, tiled(bind_layer()));
JAXMMA_HANDLER(kMxFold, Dense<mx_fold>{}, folding(bind_product()));
JAXMMA_HANDLER(kBf16Gemm, Dense<bf16_gemm<false> >{}, widening(bind_product()));
JAXMMA_HANDLER(kGroupedDequantGemm, Grouped<dequant_gemm>{}, bind_grouped());
JAXMMA_HANDLER(kGroupedFp8Gemm, Grouped<fp8_gemm>{}, tiled(bind_grouped()).Ret<Buffer>());
JAXMMA_HANDLER(kGroupedMxfp8Gemm, Grouped<mxfp8_gemm>{}, tiled(bind_grouped()).Ret<Buffer>());
JAXMMA_HANDLER(kGroupedMxFold, Grouped<mx_fold>{}, folding(bind_grouped()));
JAXMMA_HANDLER(kGroupedBf16Gemm, Grouped<bf16_gemm<false> >{}, widening(bind_grouped()));
JAXMMA_HANDLER(kMnMajorGemm, (Grouped<bf16_gemm<true>, Table::kForMnMajor>{}),
               widening(bind_grouped()));

}  // namespace
}  // namespace jaxmma::sm90

jaxmma::HandlerList jaxmma::sm90_handlers() {
  return {{"jaxmma_sm90_dequant_gemm", sm90::kDequantGemm},
          {"jaxmma_sm90_fp8", sm90::kFp8Gemm},
          {"jaxmma_sm90_fp8_layer", sm90::kFp8Layer},
          {"jaxmma_sm90_fp8_hidden", sm90::kFp8Hidden},
          {"jaxmma_sm90_mxfp8", sm90::kMxfp8Gemm},
          {"jaxmma_sm90_mxfp8_layer", sm90::kMxfp8Layer},
          {"jaxmma_sm90_mx_fold", sm90::kMxFold},
          {"jaxmma_sm90_bf16", sm90::kBf16Gemm},
          {"jaxmma_sm90_dequant_gemm_grouped", sm90::kGroupedDequantGemm},
          {"jaxmma_sm90_fp8_grouped", sm90::kGroupedFp8Gemm},
          {"jaxmma_sm90_mxfp8_grouped", sm90::kGroupedMxfp8Gemm},
          {"jaxmma_sm90_mx_fold_grouped", sm90::kGroupedMxFold},
          {"jaxmma_sm90_bf16_grouped", sm90::kGroupedBf16Gemm},
          {"jaxmma_sm90_bf16_mn_major_grouped", sm90::kMnMajorGemm}};
}

#endif  // JAXMMA_HAS_SM90A
