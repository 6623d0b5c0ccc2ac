// Tiles of [batch, rows, columns] arrays through the tensor memory accelerator (sm_90).
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "cuda/common/launchers.h"
#include "cuda/ptx/mbarrier.cuh"

namespace jaxmma::ptx {

struct TensorShape {
  int element_bytes;  // 1 or 2
  int batch;
  int rows;
  int64_t columns;
  int64_t row_bytes;
  int64_t matrix_bytes = row_bytes * rows;
};

// Describes tiles of `tile_rows` x `tile_bytes`, which are swizzled if that is 128. Loads past an
// edge give zeros, and stores there are dropped. Kernels take the map by value, so a graph replays
// it whole.
inline cudaError_t encode_tensor_map(CUtensorMap* map, const void* data, TensorShape shape,
                                     int tile_rows, int tile_bytes = 128) {
  static const auto encode = [] {
    void* function = nullptr;
    const cudaError_t status = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function,
                                                                12000, cudaEnableDefault, nullptr);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(status == cudaSuccess ? function
                                                                                     : nullptr);
  }();
  if (!encode) return cudaErrorSymbolNotFound;
  const cuuint64_t sizes[] = {cuuint64_t(shape.columns), cuuint64_t(shape.rows),
                              cuuint64_t(shape.batch)};
  const cuuint64_t strides[] = {cuuint64_t(shape.row_bytes), cuuint64_t(shape.matrix_bytes)};
  const cuuint32_t tile[] = {cuuint32_t(tile_bytes / shape.element_bytes), cuuint32_t(tile_rows),
                             1};
  const cuuint32_t steps[] = {1, 1, 1};
  const CUresult result = encode(
      map,
      shape.element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 3,
      const_cast<void*>(data), sizes, strides, tile, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      tile_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

struct Corner {
  int batch;
  int row;
  int column;
};

__device__ __forceinline__ void prefetch_tensormap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void tma_load(void* target, const CUtensorMap& map, Corner corner,
                                         Mbarrier& done) {
  const int32_t position[] = {corner.column, corner.row, corner.batch};
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, target, &map,
                                  position, &done.state);
}

// How soon L2 gives up what a load brought in.
enum class Eviction { kNormal, kFirst };

// Loads branch around this. Selecting a policy would take registers that a producer lacks.
__device__ __forceinline__ uint64_t evict_first() {
  uint64_t policy;
  asm volatile("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void tma_load(void* target, const CUtensorMap& map, Corner corner,
                                         Mbarrier& done, Eviction eviction) {
  if (eviction == Eviction::kNormal) return tma_load(target, map, corner, done);
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(target)),
      "l"(&map), "r"(corner.column), "r"(corner.row), "r"(corner.batch), "r"(shared_address(&done)),
      "l"(evict_first())
      : "memory");
}

// Brings a tile into L2.
__device__ __forceinline__ void tma_prefetch(const CUtensorMap& map, Corner corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(corner.column), "r"(corner.row), "r"(corner.batch)
               : "memory");
}

// Copies contiguous bytes, a multiple of 16.
__device__ __forceinline__ void cp_async_bulk(void* target, const void* source, uint32_t bytes,
                                              Mbarrier& done) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_cluster, cuda::ptx::space_global, target, source, bytes,
                           &done.state);
}

// Delivers the tile, and signals the barrier, in both blocks of a cluster of two.
__device__ __forceinline__ void tma_load_multicast(void* target, const CUtensorMap& map,
                                                   Corner corner, Mbarrier& done) {
  const int32_t position[] = {corner.column, corner.row, corner.batch};
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, target, &map,
                                  position, &done.state, uint16_t{0b11});
}

__device__ __forceinline__ void tma_load_multicast(void* target, const CUtensorMap& map,
                                                   Corner corner, Mbarrier& done,
                                                   Eviction eviction) {
  if (eviction == Eviction::kNormal) return tma_load_multicast(target, map, corner, done);
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(
          shared_address(target)),
      "l"(&map), "r"(corner.column), "r"(corner.row), "r"(corner.batch), "r"(shared_address(&done)),
      "h"(uint16_t{0b11}), "l"(evict_first())
      : "memory");
}

__device__ __forceinline__ void tma_store(const CUtensorMap& map, Corner corner,
                                          const void* source) {
  const int32_t position[] = {corner.column, corner.row, corner.batch};
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &map, position,
                                  source);
  cuda::ptx::cp_async_bulk_commit_group();
}

// Waits until at most `kPending` of this thread's stores are still reading shared memory.
template <int kPending>
__device__ __forceinline__ void tma_store_wait_read() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kPending>{});
}

}  // namespace jaxmma::ptx
