// Reads the call of a handler for layers. jaxmma/_src/backends/cuda/layers.py writes the other end.
#pragma once

#include "cuda/handlers/product_call.h"

namespace jaxmma {

struct LayerAttribute {
  int32_t joint;
  int32_t activation;
};

}  // namespace jaxmma

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxmma::LayerAttribute, StructMember<int32_t>("joint"),
                                      StructMember<int32_t>("activation"));

namespace jaxmma {

inline Activation read_activation(Reader& reader, int32_t number) {
  reader.require(number >= 0 && number <= int(Activation::kRelu2), "the activation", "is unknown");
  return Activation(number);
}

// A checked layer, whose table is being filled if it has groups.
struct LayerCall {
  cudaStream_t stream;
  Layer layer;
  Groups groups;
  Buffer workspace;

  ProductCall first() const { return {stream, layer.parts[0], groups}; }
};

// The arguments are each part's lhs and rhs, of three buffers each, and its bias; then the residual
// and the group sizes. The results are the outputs, the groups' table and the workspace.
class LayerReader {
 public:
  LayerReader(Reader& reader, ffi::RemainingArgs arguments, ffi::RemainingRets results)
      : reader_(reader), arguments_(arguments), results_(results) {}

  Layer read_outline(LayerAttribute attribute, size_t parts) const {
    Layer layer{};
    reader_.require(attribute.joint >= 0 && attribute.joint <= int(Joint::kTerms), "the joint",
                    "is unknown");
    layer.count = parts, layer.joint = Joint(attribute.joint);
    layer.activation = read_activation(reader_, attribute.activation);
    reader_.require(parts >= 1 && parts <= kMostParts && (!layer.gated() || parts == 2), "a layer",
                    "has an impossible number of parts");
    bool complete = arguments_.size() == parts * kPartBuffers + 2 &&
                    results_.size() == size_t(layer.results()) + 2;
    for (size_t i = 0; i < arguments_.size(); ++i)
      complete &= arguments_.get<Buffer>(i).has_value();
    for (size_t i = 0; i < results_.size(); ++i) complete &= results_.get<Buffer>(i).has_value();
    reader_.require(complete, "a layer", "does not have the expected buffers");
    return layer;
  }

  Groups read_row_groups(const Layer& layer, GroupsAttribute attribute) const {
    const Buffer sizes = argument(arguments_.size() - 1);
    if (sizes.element_count() == 0) return {};
    reader_.require(!attribute.k_grouped && layer.results() == 1, "a layer's groups",
                    "must divide the rows of one result");
    return read_groups(reader_, sizes, result(results_.size() - 2), attribute, 0);
  }

  void read_part(Layer& layer, int index, const Groups& groups, EncodingAttribute lhs,
                 EncodingAttribute rhs, int64_t k) const {
    Product& part = layer.parts[index];
    const Product& first = layer.parts[0];
    const Buffer out = result(index < layer.results() ? index : 0);
    const Matrices shape = part.out = reader_.matrices("out", out);
    part.k = reader_.dimension("k", k);
    reader_.require(k > 0 && !shape.empty(), "the product", "is empty");
    reader_.require(!groups || (shape.batch == 1 && shape.rows == groups.rows), "out",
                    "does not fit the groups");
    reader_.require(shape.batch == first.out.batch && shape.rows == first.out.rows &&
                        shape.element == first.out.element &&
                        (layer.joint == Joint::kTerms || k == first.k),
                    "the parts", "do not fit together");
    if (!reader_.ok()) return;

    const int matrices = rhs_matrices(shape, groups), start = index * kPartBuffers;
    auto operand = [&](const char* name, int at, EncodingAttribute encoding, int batch, int rows) {
      return reader_.operand(name, argument(at), argument(at + 1), argument(at + 2), encoding,
                             batch, rows, part.k);
    };
    part.lhs = operand("lhs", start, lhs, shape.batch, shape.rows);
    part.rhs = operand("rhs", start + 3, rhs, matrices, shape.columns);
    layer.biases[index] = reader_.optional<void>("a bias", argument(start + 6), out.element_type(),
                                                 {matrices, shape.columns});
    layer.has_epilogue |= layer.biases[index] != nullptr;
    // XLA passes no buffer that is not, and Python pads the rows.
    reader_.require(is_aligned(part.rhs.data, part.rhs.row_bytes) && is_aligned(part.rhs.scales) &&
                        is_aligned(shape.data) && is_aligned(layer.biases[index]),
                    "a layer's buffers", "must be aligned to 16 bytes");
    reader_.require(layer.joint == Joint::kTerms || part.rhs.row_bytes == first.rhs.row_bytes,
                    "the weights", "must be padded alike");
  }

  void read_residual(Layer& layer, const Groups& groups) const {
    const Matrices& out = layer.parts[0].out;
    layer.residual =
        reader_.optional<void>("the residual", argument(arguments_.size() - 2),
                               result(0).element_type(), {out.batch, out.rows, out.columns});
    reader_.require(!layer.residual || (layer.count == 1 && !groups && is_aligned(layer.residual)),
                    "the residual", "must be aligned, and belong to one dense part");
    layer.has_epilogue |= layer.residual || layer.gated() || layer.activation != Activation::kNone;
  }

 private:
  static constexpr int kPartBuffers = 7;

  Buffer argument(size_t index) const { return *arguments_.get<Buffer>(index); }
  Buffer result(size_t index) const { return **results_.get<Buffer>(index); }

  Reader& reader_;
  const ffi::RemainingArgs arguments_;
  const ffi::RemainingRets results_;
};

// Calls `body(call, rest...)`, where the rest is what its binding adds. Each part has an entry
// in `k`.
template <Table kTable, class Body, class... Rest>
ffi::Error run_layer(Body body, cudaStream_t stream, ffi::RemainingArgs arguments,
                     ffi::RemainingRets results, EncodingAttribute lhs, EncodingAttribute rhs,
                     ffi::Span<const int64_t> k, LayerAttribute outline, GroupsAttribute grouping,
                     Rest... rest) {
  Reader reader;
  const LayerReader buffers(reader, arguments, results);
  Layer layer = buffers.read_outline(outline, k.size());
  if (!reader.ok()) return reader.error();
  const Groups groups = buffers.read_row_groups(layer, grouping);
  int64_t columns = 0;
  for (int i = 0; i < layer.count && reader.ok(); ++i) {
    buffers.read_part(layer, i, groups, lhs, rhs, k[i]);
    columns += layer.parts[i].out.columns;
  }
  reader.dimension("the results together", columns);
  buffers.read_residual(layer, groups);
  if (!reader.ok()) return reader.error();
  const cudaError_t status = groups && kTable == Table::kFilled
                                 ? launch_tile_table(groups, layer.parts[0].out, stream)
                                 : cudaSuccess;
  if (status != cudaSuccess) return to_error(status);
  return body(LayerCall{stream, layer, groups, **results.get<Buffer>(results.size() - 1)}, rest...);
}

template <auto kBody, Table kTable = Table::kFilled>
struct Layered {
  template <class... Arguments>
  ffi::Error operator()(Arguments... arguments) const {
    return run_layer<kTable>(kBody, arguments...);
  }
};

template <class Binding>
auto bind_layer(Binding&& binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<EncodingAttribute>("lhs")
      .template Attr<EncodingAttribute>("rhs")
      .template Attr<ffi::Span<const int64_t>>("k")
      .template Attr<LayerAttribute>("layer")
      .template Attr<GroupsAttribute>("groups");
}

inline auto bind_layer() { return bind_layer(bind_stream()); }

}  // namespace jaxmma
