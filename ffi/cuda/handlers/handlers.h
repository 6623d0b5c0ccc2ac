// What the handlers share, and the lists of them that the module exports.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "common/buffers.h"
#include "cuda/common/launchers.h"

namespace jaxmma {

using HandlerList = std::vector<std::pair<const char*, XLA_FFI_Handler*>>;

HandlerList quantize_handlers();
HandlerList routing_handlers();
HandlerList weight_only_handlers();
HandlerList sm80_handlers();
// Each of these is empty unless its kernels are built.
HandlerList sm90_handlers();
HandlerList stream_handlers();
HandlerList sm100_handlers();
HandlerList sm120_handlers();

inline ffi::Error to_error(cudaError_t status) {
  if (status == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(std::string("jaxmma: CUDA error: ") + cudaGetErrorString(status));
}

inline auto bind_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

// The stream, then the arguments of `read_product`.
inline auto bind_product() {
  return bind_stream()
      .RemainingArgs()
      .Ret<Buffer>()
      .Attr<EncodingAttribute>("lhs")
      .Attr<EncodingAttribute>("rhs")
      .Attr<int64_t>("k");
}

// Handlers only enqueue work, so XLA may capture them in CUDA graphs.
#define JAXMMA_HANDLER(name, function, binding) \
  XLA_FFI_DEFINE_HANDLER(name, function, binding, {ffi::Traits::kCmdBufferCompatible})

}  // namespace jaxmma
