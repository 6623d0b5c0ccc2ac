// jaxmma._cuda: lists the handlers, and what they were built for. It imports without a driver.
#include <nanobind/nanobind.h>

#include "common/facts.h"
#include "cuda/common/routing.h"
#include "cuda/handlers/handlers.h"
#include "cuda/handlers/preload.h"
#include "cuda/sm100/gemm_list.h"
#include "cuda/sm120/tile.h"
#include "cuda/sm80/bf16_gemm.h"
#include "cuda/sm90/tile_fold.h"

namespace nb = nanobind;

namespace jaxmma {
namespace {

template <int... kWidths>
nb::tuple to_tuple(sm90::Widths<kWidths...>) {
  return nb::make_tuple(kWidths...);
}

// What Python needs to choose a kernel and size its buffers.
nb::dict cuda_facts() {
  nb::dict facts = format_facts();
  nb::list weight_formats;
  for (const Format& format : kFormats) {
    if (is_weight_format(format)) weight_formats.append(format.name);
  }
  facts["weight_formats"] = weight_formats;
  facts["activation_numbers"] = numbers_of<Activation>();
  facts["joint_numbers"] = numbers_of<Joint>();
  facts["most_parts"] = kMostParts;
  facts["chunk"] = kChunk;
  facts["dequant_tile"] = kDequantTile;
  facts["group_alignment"] = kGroupAlignment;
  facts["sorting"] = nb::make_tuple(Sorting::kMostExperts, Sorting::kMostCtas);
  facts["longest_unpromoted_k"] = kLongestUnpromotedK;
  facts["weight_only_block_k"] = kBlockK;
  facts["weight_only_longest_k"] = kLongestWeightOnlyK;
  facts["sm80_bf16_tile_rows"] = sm80::kBf16TileRows;
  facts["sm80_few_tokens"] = sm80::kFewTokens;
  facts["sm90_tile_rows"] = sm90::kTileRows;
  facts["sm90_dense_widths"] =
      nb::make_tuple(to_tuple(sm90::DenseWidths<false>{}), to_tuple(sm90::DenseWidths<true>{}));
  facts["sm90_grouped_widths"] =
      nb::make_tuple(to_tuple(sm90::GroupedWidths<false>{}), to_tuple(sm90::GroupedWidths<true>{}));
  facts["sm90_mxfp8_widths"] = to_tuple(sm90::MxWidths{});
  facts["sm90_layer_widths"] = to_tuple(sm90::LayerWidths{});
  facts["sm90_folded_row_floats"] = sm90::kFoldedRowFloats;
  facts["sm90_folding_tile"] = nb::make_tuple(sm90::kFoldingTile.width, sm90::kFoldingTile.cluster);
  facts["sm90_tile_depth_bytes"] = sm90::kTileDepthWords * sizeof(uint32_t);
  facts["sm90_stream_tile"] = nb::make_tuple(sm90::stream::kRows, sm90::stream::kMostCtas);
  facts["sm90_stream_widths"] = nb::make_tuple(to_tuple(sm90::stream::Bf16Widths{}),
                                               to_tuple(sm90::stream::Bf16WidthsForFp4{}),
                                               to_tuple(sm90::stream::Fp8Widths{}));
  facts["sm100_scale_tile"] = nb::make_tuple(sm100::ScaleTiles::kRows, sm100::ScaleTiles::kColumns);
  facts["sm100_group"] = sm100::kGroup;
  facts["sm100_block_fp8"] = nb::make_tuple(sm100::kSquareBlock, sm100::kLongestBlockFp8);
  facts["sm100_list_bytes"] =
      nb::make_tuple(sm100::GemmList::kMapBytes, sm100::GemmList::kBytesPerGroup);
  facts["sm120_tile"] = sm120::kTile;
  facts["sm120_step"] = sm120::kStep;
  return facts;
}

nb::dict stages_of(XLA_FFI_Handler* handler) {
  nb::dict stages;
  stages["prepare"] = nb::capsule(reinterpret_cast<void*>(preload_handler()));
  stages["execute"] = nb::capsule(reinterpret_cast<void*>(handler));
  return stages;
}

// The CUkernel of each linked kernel, or 0, with which a test asks the driver what it has loaded.
nb::list kernel_handles() {
  nb::list handles;
  for (const void* entry : linked_kernels()) {
    cudaKernel_t kernel;
    const bool found = cudaGetKernel(&kernel, entry) == cudaSuccess;
    handles.append(found ? reinterpret_cast<uintptr_t>(kernel) : 0);
  }
  return handles;
}

}  // namespace
}  // namespace jaxmma

NB_MODULE(_cuda, module) {
  module.def("facts", jaxmma::cuda_facts);
  module.attr("architectures") = JAXMMA_ARCHITECTURES;
  module.attr("jaxlib_version") = JAXMMA_JAXLIB_VERSION;
  module.attr("runtime_version") = CUDART_VERSION;
  module.def("driver_version", [] {
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
  });
  module.def("handlers", [] {
    nb::dict handlers;
    for (const auto& list :
         {jaxmma::quantize_handlers(), jaxmma::routing_handlers(), jaxmma::weight_only_handlers(),
          jaxmma::sm80_handlers(), jaxmma::sm90_handlers(), jaxmma::stream_handlers(),
          jaxmma::sm100_handlers(), jaxmma::sm120_handlers()}) {
      for (const auto& [name, handler] : list) handlers[name] = jaxmma::stages_of(handler);
    }
    return handlers;
  });
  module.def("kernel_handles", jaxmma::kernel_handles);
}
