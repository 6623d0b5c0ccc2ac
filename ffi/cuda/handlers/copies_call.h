// Reads the copies of a mixture's tokens. jaxmma/_src/backends/cuda/routing.py writes the other
// end.
#pragma once

#include "cuda/common/routing.h"
#include "cuda/handlers/handlers.h"

namespace jaxmma {

// x is [1, T, columns], and the choices are [T * top_k]. So are the factors, unless they are empty.
inline Copies read_copies(Reader& reader, Buffer x, Buffer choices, Buffer factors, int32_t top_k) {
  const auto shape = x.dimensions();
  if (!reader.require(shape.size() == 3 && shape[0] == 1, "x", "must be one matrix")) return {};
  const int64_t row_bytes = shape[2] * ffi::ByteWidth(x.element_type());
  reader.require(x.element_count() > 0 && row_bytes > 0 && is_aligned(x.untyped_data(), row_bytes),
                 "x", "must have aligned rows");
  const int count =
      reader.dimension("the choices", int64_t(reader.dimension("x", shape[1])) * top_k);
  reader.require(top_k > 0 && int64_t(choices.element_count()) == count, "top_k",
                 "does not fit the choices");
  reader.require(factors.element_count() == 0 || x.element_type() == ffi::BF16, "factors",
                 "need bfloat16 tokens");
  return {static_cast<const uint4*>(x.untyped_data()),
          reader.array<int32_t>("the choices", choices, ffi::S32, {count}),
          reader.optional<float>("the factors", factors, ffi::F32, {count}),
          count,
          top_k,
          reader.dimension("x", row_bytes / sizeof(uint4))};
}

}  // namespace jaxmma
