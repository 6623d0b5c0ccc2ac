// Launches CUTLASS's grouped GEMM. The grouped_*.cu files instantiate it.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/sm100/gemm/grouped_config.cuh"
#include "cuda/sm100/launchers.h"
#include "cutlass/gemm/device/gemm_universal_adapter.h"

namespace jaxmma::sm100 {

// A short name for the kernel. It also tells .ci/check_sass.py the dynamic shared memory.
template <Kind kKind, int kSharedBytes = GroupedKernel<kKind>::SharedStorageSize>
struct grouped_gemm_kernel : GroupedKernel<kKind> {};

constexpr int kArrayThreads = 32;

template <Kind kKind>
__global__ void __launch_bounds__(kArrayThreads)
    fill_arrays_kernel(const GroupArrays<kKind> arrays, const Gemm* gemms, int count) {
  const int index = blockIdx.x * kArrayThreads + threadIdx.x;
  grid_dependency_wait();
  if (index < count) arrays.fill(index, gemms[index]);
}

template <Kind kKind>
cudaError_t launch_grouped_gemm(const GemmList& list, cudaStream_t stream) {
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<grouped_gemm_kernel<kKind>>;
  constexpr auto kSuccess = cutlass::Status::kSuccess;
  int sms;
  JAXMMA_TRY(count_sms(&sms));
  const GroupArrays<kKind> arrays(list);
  const auto arguments = arguments_for(list, arrays, sms);
  if (Adapter::can_implement(arguments) != kSuccess ||
      Adapter::get_workspace_size(arguments) > GemmList::kMapBytes ||
      arrays.end - list.workspace > GemmList::bytes(list.count)) {
    return cudaErrorInvalidValue;
  }
  Adapter adapter;
  if (adapter.initialize(arguments, list.workspace, stream) != kSuccess) {
    return cudaErrorInvalidDeviceFunction;
  }
  auto params = adapter.params();
  if (!mend_grouped_maps<kKind>(params.mainloop)) return cudaErrorInvalidValue;
  const Grid grid{ceil_div(list.count, kArrayThreads), kArrayThreads};
  JAXMMA_TRY(launch<fill_arrays_kernel<kKind>>(grid, stream, arrays, list.gemms(), list.count));
  // It reads the shapes before it would wait for an earlier kernel, so it must not start early.
  return Adapter::run(params, stream) == kSuccess ? cudaSuccess : cudaErrorLaunchFailure;
}

}  // namespace jaxmma::sm100
