// Stores a consumer warp's finished sums. Warps work alone, so none waits for another.
#pragma once

#include "cuda/epilogue/direct_store.cuh"
#include "cuda/sm90/gemm_config.cuh"

namespace jaxmma::sm90 {

class TileStore {
 public:
  __device__ explicit TileStore(StoreBuffers& buffers) : buffers_(buffers) {}

  template <class Config, class Sums>
  __device__ __forceinline__ void store(const GemmArguments<Config>& arguments, const Sums& sums,
                                        const PartTile& origin) {
    const PartMaps& maps = arguments.maps[origin.part];
    const Matrices& out = arguments.layer.parts[origin.part].out;
    const bool transposed = Config::kMayTranspose && maps.transposed;
    // A TMA store stops at the end of the output, but not at the end of a group.
    const bool cut = Config::kGrouped && origin.row + 16 > origin.end_row;
    if (!transposed && (cut || !(Config::kLayer || maps.tma_stores))) {
      store_directly(sums, out, origin, origin.end_row);
    } else if (transposed && out.element == Element::kFloat32) {
      store_transposed(sums, out, origin);
    } else if (out.element == Element::kBfloat16) {
      store_through_shared<bfloat16>(maps.out, out, sums, origin, transposed);
    } else {
      store_through_shared<float16>(maps.out, out, sums, origin, transposed);
    }
  }

  // Shared memory must outlive the copies that read it.
  __device__ void drain() { ptx::tma_store_wait_read<0>(); }

  // The warp may use the buffers until its next store.
  __device__ float4* lend() {
    drain();
    __syncwarp();
    return reinterpret_cast<float4*>(buffers_);
  }

 private:
  template <class T, class Sums>
  __device__ __forceinline__ void store_through_shared(const CUtensorMap& map, const Matrices& out,
                                                       const Sums& sums, Origin origin,
                                                       bool transposed) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int first = 0; first < Sums::kWidth; first += kStoreWidth) {
      const uint32_t row = origin.row, column = origin.column + first;
      if (row >= uint32_t(out.rows) || column >= uint32_t(out.columns)) break;
      uint4* buffer = buffers_[buffer_ ^= 1];
      if (lane == 0) ptx::tma_store_wait_read<1>();
      __syncwarp();
#pragma unroll
      for (int unit = 0; unit < 8; unit += 2) {
        const uint4 squares = pack_vector<T>(&sums.values[0][first / 2 + unit * 4]);
        if (transposed) {  // The buffer then has a row of two vectors for each column.
          const int own_column = 8 * (unit + lane / 16) + lane % 8;
          ptx::stmatrix_trans(buffer + 2 * own_column + lane / 8 % 2, squares);
        } else {
          ptx::stmatrix(buffer + ptx::swizzled(lane % 16, unit + lane / 16), squares);
        }
      }
      ptx::fence_proxy_async();
      __syncwarp();
      const int down = transposed ? column : row, across = transposed ? row : column;
      if (lane == 0) ptx::tma_store(map, {origin.batch, down, across}, buffer);
    }
  }

  StoreBuffers& buffers_;
  int buffer_ = 0;
};

}  // namespace jaxmma::sm90
