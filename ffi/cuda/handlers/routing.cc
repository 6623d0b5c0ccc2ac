// The handlers that sort a mixture's choices and copy its tokens, for sm_80 and later.
#include "cuda/handlers/copies_call.h"

namespace jaxmma {
namespace {

ffi::Error sort_choices(cudaStream_t stream, Buffer ids, Result choices, Result places,
                        Result sizes, Result tallies) {
  Reader reader;
  const int count = reader.dimension("ids", ids.element_count());
  const int experts = reader.dimension("sizes", sizes->element_count());
  reader.require(count > 0, "ids", "are empty");
  reader.require(experts > 0 && experts <= Sorting::kMostExperts, "sizes",
                 "are too few or too many");
  const Sorting sorting{reader.array<uint32_t>("ids", ids, ffi::U32, {count}),
                        count,
                        experts,
                        reader.array<int32_t>("choices", *choices, ffi::S32, {count}),
                        reader.array<int32_t>("places", *places, ffi::S32, {count}),
                        reader.array<int32_t>("sizes", *sizes, ffi::S32, {experts}),
                        reader.array<int32_t>("workspace", *tallies, ffi::S32,
                                              {Sorting::kMostCtas, int64_t{experts} + 1})};
  return reader.ok() ? to_error(launch_sort_choices(sorting, stream)) : reader.error();
}

ffi::Error copy_tokens(cudaStream_t stream, Buffer x, Buffer choices, Buffer factors, Result out,
                       int32_t top_k) {
  Reader reader;
  const Copies copies = read_copies(reader, x, choices, factors, top_k);
  if (!reader.ok()) return reader.error();
  auto* rows =
      reader.array<uint4>("out", *out, x.element_type(), {1, copies.rows, x.dimensions()[2]});
  reader.require(is_aligned(rows), "out", "is not aligned");
  return reader.ok() ? to_error(launch_copy_tokens(copies, rows, stream)) : reader.error();
}

JAXMMA_HANDLER(kSortChoices, sort_choices,
               bind_stream().Arg<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>());
JAXMMA_HANDLER(
    kCopyTokens, copy_tokens,
    bind_stream().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Attr<int32_t>("top_k"));

}  // namespace

HandlerList routing_handlers() {
  return {{"jaxmma_sort_choices", kSortChoices}, {"jaxmma_copy_tokens", kCopyTokens}};
}

}  // namespace jaxmma
