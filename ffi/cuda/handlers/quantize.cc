// The handlers that quantize and dequantize, for sm_80 and later.
#include "common/conversions.h"
#include "cuda/handlers/copies_call.h"
#include "cuda/handlers/layer_call.h"

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxmma::Hadamard, StructMember<int32_t>("size"),
                                      StructMember<int32_t>("divisor"),
                                      StructMember<uint32_t>("signs"));

namespace jaxmma {

struct SharingAttribute {
  int32_t rows;
  int32_t columns;
};

}  // namespace jaxmma

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxmma::SharingAttribute, StructMember<int32_t>("rows"),
                                      StructMember<int32_t>("columns"));

namespace jaxmma {
namespace {

ffi::Error quantize(cudaStream_t stream, Buffer x, Buffer given_tensor_scale, Buffer seed,
                    Result data, Result scales, Result tensor_scale, Result amax,
                    EncodingAttribute format, bool transposed, bool floor_scales) {
  Reader reader;
  const Quantization quantization =
      read_quantization(reader, x, given_tensor_scale, {seed, *data, *scales, *tensor_scale, *amax},
                        format, transposed, floor_scales);
  return reader.ok() ? to_error(launch_quantize(quantization, stream)) : reader.error();
}

// What the handlers for both axes receive. Index 0 is along the rows, and 1 along the columns.
struct BothAxesCall {
  Matrices x;
  Buffer seeds[2];
  ffi::RemainingRets results;
  size_t first_result;  // From there, they are those of `quantize`, for each axis in turn.
  EncodingAttribute formats[2];
  bool floor_scales;
  SharingAttribute sharing;
  Hadamard hadamards[2];
};

constexpr size_t kAxisResults = 4;

bool require_results(Reader& reader, ffi::RemainingRets results, size_t count) {
  bool complete = results.size() == count;
  for (size_t i = 0; i < results.size(); ++i) complete &= results.get<Buffer>(i).has_value();
  return reader.require(complete, "the results", "are not the expected buffers");
}

// An axis with empty `data` is not wanted. With groups, K along the columns is their padded rows.
BothAxes read_both_axes(Reader& reader, const BothAxesCall& call, const Groups& groups) {
  BothAxes both{call.x, {}, {call.hadamards[0], call.hadamards[1]}};
  reader.require(both.input.element != Element::kFloat16, "x", "must be bfloat16 or float32");
  reader.require(!groups || both.input.batch == 1, "x", "must be one matrix");
  for (int axis : {0, 1}) {
    const EncodingAttribute format = call.formats[axis];
    reader.encoding("a format", format, 1);  // It must have blocks.
    const auto [size, divisor, signs] = both.hadamards[axis];
    reader.require((size == 1 || size == 16 || size == 32) && divisor >= 1 && divisor <= size,
                   "a transform", "is unknown");
    const int32_t sharing = axis == 1 ? call.sharing.columns : call.sharing.rows;
    reader.require(sharing >= 0 && sharing <= int(Sharing::kTiles), "the sharing", "is unknown");
    const size_t first = call.first_result + axis * kAxisResults;
    auto result = [&](int i) { return **call.results.get<Buffer>(first + i); };
    const QuantizeBuffers buffers{call.seeds[axis], result(0), result(1), result(2), result(3)};
    if (!reader.ok() || buffers.data.element_count() == 0) continue;
    reader.require(!groups || axis == 1 || format.block_rows == 1, "the rows' format",
                   "must have blocks within a row");
    Quantization& q = both.quantizations[axis];
    q = read_quantizer_format(reader, call.x, format, axis == 1, call.floor_scales);
    q.sharing = Sharing(sharing);
    const int64_t k = groups && axis == 1 ? int64_t(groups.capacity) * kGroupAlignment
                                          : ceil_div(q.k(), size) * size;
    read_quantizer_buffers(reader, q, buffers, k, groups ? groups.count : q.input.batch);
  }
  reader.require(both.quantizations[0].data || both.quantizations[1].data, "data", "is empty");
  return both;
}

ffi::Error quantize_both_axes(cudaStream_t stream, Buffer x, Buffer row_seed, Buffer column_seed,
                              ffi::RemainingRets results, EncodingAttribute row_format,
                              EncodingAttribute column_format, bool floor_scales,
                              SharingAttribute sharing, Hadamard row_hadamard,
                              Hadamard column_hadamard) {
  Reader reader;
  if (!require_results(reader, results, 2 * kAxisResults)) return reader.error();
  const BothAxesCall call{reader.matrices("x", x),
                          {row_seed, column_seed},
                          results,
                          0,
                          {row_format, column_format},
                          floor_scales,
                          sharing,
                          {row_hadamard, column_hadamard}};
  const BothAxes both = read_both_axes(reader, call, {});
  return reader.ok() ? to_error(launch_quantize_both_axes(both, {}, stream)) : reader.error();
}

// The first result is the groups' table.
Groups read_padded_groups(Reader& reader, const Matrices& x, Buffer sizes,
                          ffi::RemainingRets results) {
  const GroupsAttribute padding{x.rows, kGroupAlignment, false};
  const Groups groups = read_groups(reader, sizes, **results.get<Buffer>(0), padding, 0);
  reader.dimension("the padded rows", int64_t(groups.capacity) * kGroupAlignment);
  return groups;
}

constexpr Hadamard kNoTransform{1, 1, 0};

// Quantizes each group of a training tensor's rows as a matrix of its own.
ffi::Error quantize_groups(cudaStream_t stream, Buffer x, Buffer sizes, Buffer row_seed,
                           Buffer column_seed, ffi::RemainingRets results,
                           EncodingAttribute row_format, EncodingAttribute column_format,
                           bool floor_scales, SharingAttribute sharing, Hadamard column_hadamard) {
  Reader reader;
  if (!require_results(reader, results, 1 + 2 * kAxisResults)) return reader.error();
  const Matrices input = reader.matrices("x", x);
  const Groups groups = read_padded_groups(reader, input, sizes, results);
  const BothAxesCall call{input,   {row_seed, column_seed},        results,
                          1,       {row_format, column_format},    floor_scales,
                          sharing, {kNoTransform, column_hadamard}};
  const BothAxes both = read_both_axes(reader, call, groups);
  if (!reader.ok()) return reader.error();
  const cudaError_t status = launch_tile_table(groups, {}, stream);
  return to_error(status == cudaSuccess ? launch_quantize_both_axes(both, groups, stream) : status);
}

// The same for rows that are copies of the tokens x. `no_seed` is empty.
ffi::Error quantize_copies(cudaStream_t stream, Buffer x, Buffer choices, Buffer factors,
                           Buffer sizes, Buffer no_seed, ffi::RemainingRets results,
                           EncodingAttribute row_format, EncodingAttribute column_format,
                           bool floor_scales, SharingAttribute sharing, int32_t top_k) {
  Reader reader;
  const Copies copies = read_copies(reader, x, choices, factors, top_k);
  if (!require_results(reader, results, 1 + 2 * kAxisResults)) return reader.error();
  Matrices rows = reader.matrices("x", x);
  rows.rows = copies.rows;
  const Groups groups = read_padded_groups(reader, rows, sizes, results);
  const BothAxesCall call{rows,    {no_seed, no_seed},          results,
                          1,       {row_format, column_format}, floor_scales,
                          sharing, {kNoTransform, kNoTransform}};
  const BothAxes both = read_both_axes(reader, call, groups);
  if (!reader.ok()) return reader.error();
  const cudaError_t status = launch_tile_table(groups, {}, stream);
  return to_error(status == cudaSuccess ? launch_quantize_copies(both, copies, groups, stream)
                                        : status);
}

// Quantizes a hidden layer or, with a cotangent, the gradients of its gate and of up. The sizes and
// the table are empty without groups, and `no_seed` always is.
ffi::Error quantize_hidden(cudaStream_t stream, Buffer gate, Buffer up, Buffer cotangent,
                           Buffer sizes, Buffer no_seed, ffi::RemainingRets results,
                           EncodingAttribute row_format, EncodingAttribute column_format,
                           bool floor_scales, SharingAttribute sharing, int32_t activation) {
  Reader reader;
  const Matrices input = reader.matrices("the gate", gate);
  const std::initializer_list<int64_t> shape{input.batch, input.rows, input.columns};
  const Hidden hidden{reader.array<void>("up", up, ffi::BF16, shape),
                      reader.optional<void>("the cotangent", cotangent, ffi::BF16, shape),
                      read_activation(reader, activation)};
  reader.require(input.element == Element::kBfloat16 && is_aligned(input.data, input.row_bytes()) &&
                     is_aligned(hidden.up) && is_aligned(hidden.cotangent),
                 "the halves", "must be bfloat16, in aligned rows");
  reader.require(hidden.activation != Activation::kNone && no_seed.element_count() == 0,
                 "a hidden layer", "needs an activation, and takes no seed");
  const size_t count = hidden.cotangent ? 2 : 1;
  if (!require_results(reader, results, 1 + count * 2 * kAxisResults)) return reader.error();
  const Groups groups =
      sizes.element_count() ? read_padded_groups(reader, input, sizes, results) : Groups{};
  BothAxes outputs[2] = {};
  for (size_t i = 0; i < count; ++i) {
    const BothAxesCall call{input,
                            {no_seed, no_seed},
                            results,
                            1 + i * 2 * kAxisResults,
                            {row_format, column_format},
                            floor_scales,
                            sharing,
                            {kNoTransform, kNoTransform}};
    outputs[i] = read_both_axes(reader, call, groups);
    for (const Quantization& q : outputs[i].quantizations)
      reader.require(!q.has_tensor_scale, "a format", "must have no tensor scale");
  }
  if (!reader.ok()) return reader.error();
  const cudaError_t status = groups ? launch_tile_table(groups, {}, stream) : cudaSuccess;
  return to_error(status == cudaSuccess ? launch_quantize_hidden(outputs, hidden, groups, stream)
                                        : status);
}

ffi::Error dequantize(cudaStream_t stream, Buffer data, Buffer scales, Buffer post_scale,
                      Result out, EncodingAttribute encoding, bool transposed) {
  Reader reader;
  const Dequantization dequantization =
      read_dequantization(reader, data, scales, post_scale, *out, encoding, transposed);
  return reader.ok() ? to_error(launch_dequantize(dequantization, stream)) : reader.error();
}

// So many buffers, and the attributes that every quantizer for both axes has.
template <int kBuffers, class Binding>
auto for_both_axes(Binding&& binding) {
  if constexpr (kBuffers > 0) {
    return for_both_axes<kBuffers - 1>(std::move(binding).template Arg<Buffer>());
  } else {
    return std::move(binding)
        .RemainingRets()
        .template Attr<EncodingAttribute>("row_format")
        .template Attr<EncodingAttribute>("column_format")
        .template Attr<bool>("floor_scales")
        .template Attr<SharingAttribute>("sharing");
  }
}

JAXMMA_HANDLER(kQuantize, quantize,
               bind_stream()
                   .Arg<Buffer>()
                   .Arg<Buffer>()
                   .Arg<Buffer>()
                   .Ret<Buffer>()
                   .Ret<Buffer>()
                   .Ret<Buffer>()
                   .Ret<Buffer>()
                   .Attr<EncodingAttribute>("format")
                   .Attr<bool>("transposed")
                   .Attr<bool>("floor_scales"));
JAXMMA_HANDLER(kQuantizeHidden, quantize_hidden,
               for_both_axes<5>(bind_stream()).Attr<int32_t>("activation"));
JAXMMA_HANDLER(kQuantizeCopies, quantize_copies,
               for_both_axes<5>(bind_stream()).Attr<int32_t>("top_k"));
JAXMMA_HANDLER(kQuantizeBothAxes, quantize_both_axes,
               for_both_axes<3>(bind_stream())
                   .Attr<Hadamard>("row_hadamard")
                   .Attr<Hadamard>("column_hadamard"));
JAXMMA_HANDLER(kQuantizeGroups, quantize_groups,
               for_both_axes<4>(bind_stream()).Attr<Hadamard>("column_hadamard"));
JAXMMA_HANDLER(kDequantize, dequantize,
               bind_stream()
                   .Arg<Buffer>()
                   .Arg<Buffer>()
                   .Arg<Buffer>()
                   .Ret<Buffer>()
                   .Attr<EncodingAttribute>("encoding")
                   .Attr<bool>("transposed"));

}  // namespace

HandlerList quantize_handlers() {
  return {{"jaxmma_quantize", kQuantize},
          {"jaxmma_quantize_both_axes", kQuantizeBothAxes},
          {"jaxmma_quantize_groups", kQuantizeGroups},
          {"jaxmma_quantize_hidden", kQuantizeHidden},
          {"jaxmma_quantize_copies", kQuantizeCopies},
          {"jaxmma_dequantize", kDequantize}};
}

}  // namespace jaxmma
