// The handlers of the streaming kernel. Where the weights are not aligned for TMA, those for
// simple products fall back on the dequant GEMM, which reads anything.
#include <algorithm>

#include "common/conversions.h"
#include "cuda/handlers/fp8_layer.h"
#include "cuda/handlers/weight_product.h"
#include "cuda/sm90/tile_fold.h"

#ifndef JAXMMA_HAS_SM90A
jaxmma::HandlerList jaxmma::stream_handlers() { return {}; }
#else

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxmma::sm90::stream::Tiling, StructMember<int32_t>("width"),
                                      StructMember<int32_t>("splits"), StructMember<bool>("fp8"));

namespace jaxmma::sm90::stream {
namespace {

template <int... kWidths>
bool is_among(Widths<kWidths...>, int width) {
  return ((width == kWidths) || ...);
}

// Whether an operand is e4m3, under one float32 scale for each K block or for more.
bool is_block_fp8(Encoding encoding) {
  return encoding.element == Element::kE4M3 &&
         (encoding.scale == ScaleType::kNone ||
          (encoding.scale == ScaleType::kFloat32 && encoding.block_length % kBlockK == 0));
}

bool is_mx(Encoding encoding, Element element) {
  return encoding.element == element && encoding.scale == ScaleType::kE8M0 &&
         encoding.block_length == kBlockK / kRunsPerBlock;
}

// A format with no scales stands for none: the activations are then multiplied as they are.
Quantization read_pending(Reader& reader, const WeightProduct& product, EncodingAttribute format,
                          bool floor_scales) {
  const Operand& x = product.activations;
  const bool plain = !is_narrow(x.encoding.element) && !x.scales;
  reader.require(plain || x.has_known_blocks(), "the activations", "are not in a known format");
  if (reader.encoding("format", format, kWholeAxis).scale == ScaleType::kNone) return {};
  reader.require(plain && !x.post_scale &&
                     x.row_bytes * 8 == int64_t(product.k) * traits(x.encoding.element).bits,
                 "the activations", "must be plain and unpadded to be quantized");
  const Matrices input{const_cast<uint8_t*>(x.data), x.encoding.element, product.batch, x.rows,
                       product.k};
  const Quantization q = read_quantizer_format(reader, input, format, false, floor_scales);
  reader.require(q.format.block_rows <= 1, "the activations' format", "has square blocks");
  return q;
}

void check_tiling(Reader& reader, const Problem& problem) {
  const Tiling tiling = problem.tiling;
  const Groups& groups = problem.groups;
  const Operand& weights = problem.product.weights;
  const Encoding x =
      problem.quantizes() ? problem.pending.format : problem.product.activations.encoding;
  const bool known = tiling.fp8 ? is_among(Fp8Widths{}, tiling.width)
                     : traits(weights.encoding.element).bits == 4
                         ? is_among(Bf16WidthsForFp4{}, tiling.width)
                         : is_among(Bf16Widths{}, tiling.width);
  // The table of the lowest M tiles is in an order that only the few-token kernel reads.
  const bool fits = !groups || (groups.height == tiling.width && groups.height > sm80::kFewTokens);
  reader.require(known && fits && tiling.splits > 0 && tiling.splits <= kMostCtas / 2, "the tiling",
                 "is unknown");
  if (!tiling.fp8) return;
  reader.require(is_block_fp8(x) || is_mx(x, Element::kE4M3), "the activations", "must be e4m3");
  const bool post_scaled =
      std::any_of(problem.layer.parts, problem.layer.parts + problem.layer.count,
                  [](const Product& part) { return part.rhs.post_scale != nullptr; });
  reader.require(
      is_block_fp8(weights.encoding) || (is_mx(weights.encoding, Element::kE2M1) && !post_scaled),
      "the weights", "must be e4m3 with float32 scales, or MXFP4");
}

// Pending activations are quantized into the workspace first, where their tiles would have gone.
cudaError_t fall_back(ProductCall call, const Problem& problem) {
  if (problem.quantizes()) {
    Quantization q = problem.pending;
    const bool whole_axis = q.format.block_length == kWholeAxis;
    set_stored_shape(q, q.k());
    q.data = reinterpret_cast<uint8_t*>(problem.workspace.tokens);
    q.scales = problem.workspace.run_scales;
    if (whole_axis) q.amax = problem.workspace.amax;
    JAXMMA_TRY(launch_quantize(q, call.stream));

    Operand& x = problem.product.weights_first ? call.product.rhs : call.product.lhs;
    x = {q.data, q.scales,     q.tensor_scale,  q.format, q.row_bytes,
         x.rows, q.scale_rows, q.scale_columns, 1};
    if (whole_axis) {
      x.encoding = {q.format.element, ScaleType::kNone, 1, 1};
      x.post_scale = static_cast<const float*>(std::exchange(x.scales, nullptr));
      x.post_scale_rows = q.scale_rows;
    }
  }
  return launch_dequant_gemm(call.product, call.stream, call.groups);
}

// Whether the pre-pass measures nothing before it arranges a block.
bool has_local_scales(const Problem& problem) {
  const Quantization& q = problem.pending;
  return !problem.quantizes() || (q.format.block_length != kWholeAxis && !q.has_tensor_scale);
}

// The pre-pass rotates bfloat16 tokens a chunk or two at a time.
void check_rotation(Reader& reader, const Problem& problem) {
  const Operand& x = problem.product.activations;
  reader.require(
      problem.rotation == 0 || (is_rotation(problem.rotation) && has_local_scales(problem) &&
                                x.encoding.element == Element::kBfloat16 && !x.scales),
      "the rotation", "does not fit the activations");
}

// Completes a problem that has its operands, its tiling and its layer. It leaves the first
// `reserved` bytes of the workspace alone.
void read_problem(Reader& reader, Problem& problem, EncodingAttribute format, bool floor_scales,
                  Buffer workspace, int64_t reserved = 0) {
  const WeightProduct& product = problem.product;
  const Tiling tiling = problem.tiling;
  Quantization& pending = problem.pending;
  if (reader.ok()) pending = read_pending(reader, product, format, floor_scales);
  reader.require(!problem.groups || has_local_scales(problem), "the groups' tokens",
                 "can be quantized here only in blocks");
  if (reader.ok()) check_tiling(reader, problem), check_rotation(reader, problem);
  if (!reader.ok()) return;

  problem.counts = Counts(product, problem.layer, problem.groups, tiling);
  problem.workspace = Workspace(static_cast<uint8_t*>(workspace.untyped_data()) + reserved, product,
                                problem.counts, tiling);
  reader.dimension("the tokens' places",
                   int64_t(product.batch) * problem.counts.token_blocks * tiling.width);
  reader.dimension("the tiles", int64_t(product.batch) * problem.counts.token_blocks *
                                    problem.counts.row_blocks);
  reader.array<void>("workspace", workspace, ffi::U8,
                     {(reserved + problem.workspace.bytes) / kPartAlignment, kPartAlignment});
  reader.require(is_aligned(workspace.untyped_data()), "workspace", "is not aligned");
  if (pending.has_tensor_scale) pending.tensor_scale = problem.workspace.tensor_scales;
  if (problem.quantizes() && (pending.has_tensor_scale || pending.format.block_rows == kWholeAxis))
    pending.amax = problem.workspace.amax;
}

ffi::Error multiply(const ProductCall& call, bool weights_first, Tiling tiling,
                    EncodingAttribute format, bool floor_scales, Result workspace) {
  Reader reader;
  const WeightProduct product = read_weight_product(reader, call, weights_first, 1);
  Problem problem{product, call.groups, {}, tiling, {}, {}, 0, Layer::of(product)};
  read_problem(reader, problem, format, floor_scales, *workspace);
  if (!reader.ok()) return reader.error();
  const bool aligned = is_aligned(product.weights.data, product.weights.row_bytes);
  return to_error(aligned ? launch(problem, call.stream) : fall_back(call, problem));
}

ffi::Error multiply_layer(const LayerCall& call, Tiling tiling, EncodingAttribute format,
                          bool floor_scales, int32_t rotation) {
  Reader reader;
  const WeightProduct product = read_weight_product(reader, call);
  Problem problem{product, call.groups, {}, tiling, {}, {}, rotation, call.layer};
  read_problem(reader, problem, format, floor_scales, call.workspace);
  return reader.ok() ? to_error(launch(problem, call.stream)) : reader.error();
}

// The streaming kernel runs only if the weights do not fold exactly.
ffi::Error fold_layer(const LayerCall& call, sm90::Tiling tile, Tiling tiling) {
  constexpr EncodingAttribute kAsTheyAre{int(Element::kE4M3), int(ScaleType::kNone), 1, 1};
  Reader reader;
  const WeightProduct product = read_weight_product(reader, call);
  const FoldedLayer folded(call.workspace.untyped_data(), call.layer, call.groups);
  Problem exact{product, call.groups, {}, tiling, {}, {}, 0, call.layer};
  reader.require(exact.folds() && product.weights.encoding.block_rows == 1, "the weights",
                 "must be MXFP4");
  reader.require(
      !call.groups || (tile.width == kFoldingTile.width && tile.cluster == kFoldingTile.cluster),
      "the tile", "has no grouped variant");
  check_fp8_layer(reader, folded.layer);
  read_problem(reader, exact, kAsTheyAre, false, call.workspace, folded.bytes);
  return reader.ok() ? to_error(launch_folded_layer(folded, tile, exact, call.stream))
                     : reader.error();
}

template <class Binding>
auto with_tokens(Binding&& binding) {
  return std::move(binding)
      .template Attr<Tiling>("tiling")
      .template Attr<EncodingAttribute>("format")
      .template Attr<bool>("floor_scales");
}

template <class Binding>
auto streaming(Binding&& binding) {
  return with_tokens(std::move(binding).template Attr<bool>("weights_first"))
      .template Ret<Buffer>();
}

template <class Binding>
auto folding(Binding&& binding) {
  return std::move(binding).template Attr<sm90::Tiling>("tile").template Attr<Tiling>("tiling");
}

JAXMMA_HANDLER(kStream, Dense<multiply>{}, streaming(bind_product()));
JAXMMA_HANDLER(kLayerStream, Layered<multiply_layer>{},
               with_tokens(bind_layer()).Attr<int32_t>("rotation"));
JAXMMA_HANDLER(kFoldLayer, Layered<fold_layer>{}, folding(bind_layer()));
JAXMMA_HANDLER(kFoldHidden, Quantizing<fold_layer>{}, folding(bind_quantizing_layer()));
JAXMMA_HANDLER(kGroupedStream, Grouped<multiply>{}, streaming(bind_grouped()));

}  // namespace
}  // namespace jaxmma::sm90::stream

jaxmma::HandlerList jaxmma::stream_handlers() {
  return {{"jaxmma_sm90_stream", sm90::stream::kStream},
          {"jaxmma_sm90_stream_layer", sm90::stream::kLayerStream},
          {"jaxmma_sm90_mx_fold_layer", sm90::stream::kFoldLayer},
          {"jaxmma_sm90_mx_fold_hidden", sm90::stream::kFoldHidden},
          {"jaxmma_sm90_stream_grouped", sm90::stream::kGroupedStream}};
}

#endif  // JAXMMA_HAS_SM90A
