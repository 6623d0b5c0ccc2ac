// The handlers of the few-token kernel. Where a buffer is not aligned for its copies, those for
// simple products fall back on the dequant GEMM, which reads anything.
#include "cuda/handlers/weight_product.h"

namespace jaxmma {
namespace {

// The first split gets the whole product, and the others zeros.
cudaError_t fall_back(ProductCall call, int splits) {
  Matrices& out = call.product.out;
  if (splits > 1)
    JAXMMA_TRY(cudaMemsetAsync(out.data, 0, out.row_bytes() * out.rows * out.batch, call.stream));
  out.batch /= splits;
  if (call.groups) JAXMMA_TRY(launch_tile_table(call.groups, out, call.stream));
  return sm80::launch_dequant_gemm(call.product, call.stream, call.groups);
}

// Like `Dense`, for an output that holds each split.
template <auto kBody>
struct Split {
  template <class... Rest>
  ffi::Error operator()(cudaStream_t stream, ffi::RemainingArgs operands, Result out,
                        EncodingAttribute lhs, EncodingAttribute rhs, int64_t k, bool weights_first,
                        int32_t splits, Rest... rest) const {
    Reader reader;
    const ProductCall call{stream, read_product(reader, operands, out, lhs, rhs, k, splits), {}};
    return reader.ok() ? kBody(call, weights_first, splits, rest...) : reader.error();
  }
};

template <class Binding>
auto with_roles(Binding&& binding) {
  return std::move(binding).template Attr<bool>("weights_first").template Attr<int32_t>("splits");
}

// `warps` is for groups only.
void check_tokens(Reader& reader, const WeightProduct& product, const Groups& groups, int warps) {
  const Operand& activations = product.activations;
  reader.require(
      reader.ok() && traits(activations.encoding.element).bits == 16 && !activations.scales,
      "the activations", "must be plain floats of 16 bits");
  reader.require(!groups || (groups.height == sm80::kFewTokens && warps > 0 && warps <= 16),
                 "the tiling", "is unknown");
}

bool can_stream(const WeightProduct& product) {
  const Operand &x = product.activations, &weights = product.weights;
  const bool e4m3_scales = weights.encoding.scale == ScaleType::kE4M3;
  return is_aligned(x.data, x.row_bytes) && is_aligned(weights.data, weights.row_bytes) &&
         is_aligned(weights.scales, e4m3_scales ? weights.scale_columns : 0, 4);
}

cudaError_t launch(const WeightProduct& product, const Layer& layer, const Groups& groups,
                   int warps, int rotation, cudaStream_t stream) {
  return groups ? sm80::launch_grouped_weight_only(product, layer, groups, warps, stream)
                : sm80::launch_weight_only(product, layer, rotation, stream);
}

ffi::Error few_tokens(const ProductCall& call, bool weights_first, int32_t splits, int32_t warps) {
  Reader reader;
  const WeightProduct product = read_weight_product(reader, call, weights_first, splits);
  check_tokens(reader, product, call.groups, warps);
  if (!reader.ok()) return reader.error();
  return to_error(can_stream(product)
                      ? launch(product, Layer::of(product), call.groups, warps, 0, call.stream)
                      : fall_back(call, splits));
}

ffi::Error few_tokens_layer(const LayerCall& call, int32_t warps, int32_t rotation) {
  Reader reader;
  const WeightProduct product = read_weight_product(reader, call);
  check_tokens(reader, product, call.groups, warps);
  reader.require(can_stream(product), "the operands' rows", "must be padded");
  reader.require(rotation == 0 || (is_rotation(rotation) && !call.groups &&
                                   product.activations.encoding.element == Element::kBfloat16),
                 "the rotation", "does not fit the activations");
  if (!reader.ok()) return reader.error();
  return to_error(launch(product, call.layer, call.groups, warps, rotation, call.stream));
}

ffi::Error few_dense_tokens(const ProductCall& call, bool weights_first, int32_t splits) {
  return few_tokens(call, weights_first, splits, 0);
}

JAXMMA_HANDLER(kFewTokens, Split<few_dense_tokens>{}, with_roles(bind_product()));
JAXMMA_HANDLER(kFewTokensLayer, (Layered<few_tokens_layer, Table::kLeftToBody>{}),
               bind_layer().Attr<int32_t>("warps").Attr<int32_t>("rotation"));
JAXMMA_HANDLER(kGroupedFewTokens, (Grouped<few_tokens, Table::kLeftToBody>{}),
               with_roles(bind_grouped()).Attr<int32_t>("warps"));

}  // namespace

HandlerList weight_only_handlers() {
  return {{"jaxmma_sm80_weight_only", kFewTokens},
          {"jaxmma_sm80_weight_only_layer", kFewTokensLayer},
          {"jaxmma_sm80_weight_only_grouped", kGroupedFewTokens}};
}

}  // namespace jaxmma
