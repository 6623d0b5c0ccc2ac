// Lets one function serve as the handler of a dense product and of a grouped one.
// jaxmma/_src/backends/cuda/products.py writes the other end.
#pragma once

#include "cuda/handlers/handlers.h"

namespace jaxmma {

struct GroupsAttribute {
  int32_t rows;
  int32_t height;
  bool k_grouped;
};

}  // namespace jaxmma

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxmma::GroupsAttribute, StructMember<int32_t>("rows"),
                                      StructMember<int32_t>("height"),
                                      StructMember<bool>("k_grouped"));

namespace jaxmma {

// A checked product, whose table is being filled if it has groups.
struct ProductCall {
  cudaStream_t stream;
  Product product;
  Groups groups;
};

// `out_rows` matters only if the groups divide K.
inline Groups read_groups(Reader& reader, Buffer sizes, Buffer table, GroupsAttribute attribute,
                          int out_rows) {
  const auto [rows, height, k_grouped] = attribute;
  const int count = reader.dimension("group_sizes", sizes.element_count());
  reader.require(count > 0 && rows > 0, "the groups", "are empty");
  if (!reader.require(height >= 16 && height <= 256 && height % 16 == 0, "an M tile",
                      "has an impossible height"))
    return {};
  const int capacity =
      reader.dimension("the table", k_grouped ? std::min(count, rows) * ceil_div(out_rows, height)
                                              : most_m_tiles(count, rows, height));
  const auto* data = reader.array<int32_t>("group_sizes", sizes, ffi::S32, {count});
  auto* entries =
      reader.array<MTile>("the table", table, ffi::S32, {int64_t{1} + count + capacity, 4});
  if (!reader.require(is_aligned(entries), "the table", "is not aligned")) return {};
  return {data,
          count,
          rows,
          k_grouped,
          height,
          capacity,
          reinterpret_cast<GroupTotals*>(entries),
          entries + 1,
          entries + 1 + count};
}

// Plain bfloat16 that is stored as [batch, K, rows], in lines of whole vectors.
inline Operand read_mn_major(Reader& reader, const char* name, Operand stored, int rows) {
  reader.require(stored.encoding.element == Element::kBfloat16 && !stored.scales &&
                     !stored.post_scale && is_aligned(stored.data, stored.row_bytes),
                 name, "must be aligned bfloat16 with no scales, to be MN-major");
  reader.require(stored.row_bytes == 16 * ceil_div(rows, 8), name, "does not fit the result");
  stored.rows = rows;
  return stored;
}

// The arguments of `read_product`, with the group sizes after the operands. `mn_major` is said of
// rhs. If the groups divide K, it is said of lhs too, and they are not padded.
inline ProductCall read_grouped_product(Reader& reader, cudaStream_t stream,
                                        ffi::RemainingArgs buffers, Buffer out,
                                        EncodingAttribute lhs, EncodingAttribute rhs, int64_t k,
                                        Buffer table, GroupsAttribute attribute, bool mn_major) {
  Product product{{}, {}, reader.matrices("out", out), reader.dimension("k", k)};
  const Matrices& shape = product.out;
  reader.require(k > 0 && !shape.empty(), "the product", "is empty");
  bool complete = buffers.size() == 7;
  for (size_t i = 0; i < buffers.size(); ++i) complete &= buffers.get<Buffer>(i).has_value();
  reader.require(complete, "a grouped product", "takes seven buffers");
  if (!reader.ok()) return {};
  auto buffer = [&](int index) { return *buffers.get<Buffer>(index); };
  const Groups groups = read_groups(reader, buffer(6), table, attribute, shape.rows);
  const int64_t padded = kGroupAlignment * most_m_tiles(groups.count, groups.rows, kGroupAlignment);
  reader.require(groups.k_grouped
                     ? shape.batch == groups.count && k == (mn_major ? groups.rows : padded)
                     : shape.batch == 1 && shape.rows == groups.rows,
                 "out", "does not fit the groups");
  if (!reader.ok()) return {};
  auto read = [&](const char* name, int first, EncodingAttribute encoding, bool swapped, int batch,
                  int rows, int post_scales) {
    const Operand stored =
        reader.operand(name, buffer(first), buffer(first + 1), buffer(first + 2), encoding, batch,
                       swapped ? product.k : rows, swapped ? rows : product.k, post_scales);
    return swapped ? read_mn_major(reader, name, stored, rows) : stored;
  };
  product.lhs = read("lhs", 0, lhs, mn_major && groups.k_grouped, 1, shape.rows, shape.batch);
  product.rhs =
      read("rhs", 3, rhs, mn_major, rhs_matrices(shape, groups), shape.columns, groups.count);
  return {stream, product, groups};
}

// These call `kBody(call, rest...)`, where the rest is what their binding adds.
template <auto kBody>
struct Dense {
  template <class... Rest>
  ffi::Error operator()(cudaStream_t stream, ffi::RemainingArgs operands, Result out,
                        EncodingAttribute lhs, EncodingAttribute rhs, int64_t k,
                        Rest... rest) const {
    Reader reader;
    const ProductCall call{stream, read_product(reader, operands, out, lhs, rhs, k), {}};
    return reader.ok() ? kBody(call, rest...) : reader.error();
  }
};

// How the table of a call's groups is filled before its body runs, if it is.
enum class Table { kFilled, kForMnMajor, kLeftToBody };

template <auto kBody, Table kTable = Table::kFilled>
struct Grouped {
  template <class... Rest>
  ffi::Error operator()(cudaStream_t stream, ffi::RemainingArgs operands, Result out,
                        EncodingAttribute lhs, EncodingAttribute rhs, int64_t k, Result table,
                        GroupsAttribute groups, Rest... rest) const {
    constexpr bool kMnMajor = kTable == Table::kForMnMajor;
    Reader reader;
    const ProductCall call =
        read_grouped_product(reader, stream, operands, *out, lhs, rhs, k, *table, groups, kMnMajor);
    if (!reader.ok()) return reader.error();
    if (kTable == Table::kLeftToBody) return kBody(call, rest...);
    const cudaError_t status = (kMnMajor ? launch_unpadded_table : launch_tile_table)(
        call.groups, call.product.out, stream);
    return status == cudaSuccess ? kBody(call, rest...) : to_error(status);
  }
};

inline auto bind_grouped() { return bind_product().Ret<Buffer>().Attr<GroupsAttribute>("groups"); }

}  // namespace jaxmma
