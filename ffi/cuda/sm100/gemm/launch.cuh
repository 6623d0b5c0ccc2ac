// Launches CUTLASS's GEMM. Each Kind is instantiated in a file of its own, being slow to compile.
#pragma once

#include <algorithm>

#include "cuda/sm100/gemm/config.cuh"
#include "cuda/sm100/launchers.h"
#include "cutlass/gemm/device/gemm_universal_adapter.h"

namespace jaxmma::sm100 {

// A short name for the kernel. It also tells .ci/check_sass.py the dynamic shared memory.
template <Kind kKind, int kSharedBytes = Config<kKind>::Kernel::SharedStorageSize>
struct gemm_kernel : Config<kKind>::Kernel {};

// CUTLASS only prints the driver's refusal to encode a tensor map, and leaves the map zeroed.
template <class Copy>
bool is_encoded(const Copy& copy) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(copy.get_tma_descriptor());
  return std::any_of(bytes, bytes + sizeof(cute::TmaDescriptor), [](uint8_t byte) { return byte; });
}

template <Kind kKind>
cudaError_t launch_gemm(const Gemm& gemm, cudaStream_t stream) {
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<gemm_kernel<kKind>>;
  constexpr auto kSuccess = cutlass::Status::kSuccess;
  const auto arguments = arguments_for<kKind>(gemm);
  if (Adapter::can_implement(arguments) != kSuccess || Adapter::get_workspace_size(arguments)) {
    return cudaErrorInvalidValue;
  }
  Adapter adapter;
  if (adapter.initialize(arguments, nullptr, stream) != kSuccess) {
    return cudaErrorInvalidDeviceFunction;
  }
  const auto& loads = adapter.params().mainloop;
  if (!is_encoded(loads.tma_load_a) || !is_encoded(loads.tma_load_b) ||
      !is_encoded(loads.tma_load_sfa) || !is_encoded(loads.tma_load_sfb)) {
    return cudaErrorInvalidValue;
  }
  return adapter.run(stream) == kSuccess ? cudaSuccess : cudaErrorLaunchFailure;
}

}  // namespace jaxmma::sm100
