// The Hopper GEMM for FP8 or bfloat16 operands. CTAs are persistent. A producer thread fills a
// ring of stages, each 128 bytes of K, by TMA, and two consumer warpgroups multiply them.
// For MXFP4 experts, stage_fold.cuh takes the place of that thread.
#pragma once

#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/sm90/consumer.cuh"
#include "cuda/sm90/eviction.cuh"
#include "cuda/sm90/producer.cuh"
#include "cuda/sm90/stage_fold.cuh"

namespace jaxmma::sm90 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    gemm_kernel(const __grid_constant__ GemmArguments<Config> arguments) {
  auto& shared = shared_storage<typename Config::Storage>();
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) {
    ptx::prefetch_tensormap(arguments.maps[0].lhs);
    ptx::prefetch_tensormap(arguments.maps[0].rhs);
    for (int stage = 0; stage < Config::kStages; ++stage) {
      shared.full[stage].initialize(Config::kFolds ? 1 + kFoldWarps : 1);
      if constexpr (Config::kFolds) {
        for (PackedRows& rows : shared.packed[stage]) rows.landed.initialize(1);
      }
      shared.empty[stage].initialize(kConsumerWarps * arguments.cluster);
    }
    ptx::fence_proxy_async();
  }
  ptx::cluster_sync();
  grid_dependency_wait();

  if (Config::kFolds && warp >= kConsumerWarps + 4) {
    if constexpr (Config::kFolds) fold_stages<Config>(arguments, shared, warp % 4);
  } else if (warp >= kConsumerWarps) {
    ptx::setmaxnreg_dec<Config::kProducerRegisters>();
    if constexpr (Config::kFolds) {
      produce_packed<Config>(arguments, shared, warp % 4);
    } else if (threadIdx.x == 32 * kConsumerWarps) {
      produce<Config>(arguments, shared);
    }
  } else {
    ptx::setmaxnreg_inc<Config::kConsumerRegisters>();
    Consumer<Config>(arguments, shared, warp).run();
  }
  // A CTA must not leave while its partner can still signal it.
  __syncwarp();
  ptx::cluster_sync();
}

// Each matrix is the step of K that starts at one of the rows, so the matrices overlap.
inline cudaError_t describe_rows(CUtensorMap* map, const Operand& operand, int k) {
  return ptx::encode_tensor_map(map, operand.data,
                                {2, k, kSquare, operand.rows, operand.row_bytes, operand.row_bytes},
                                kSquare);
}

template <class Config>
cudaError_t describe_part(const Product& product, const Groups& groups, bool transposed,
                          PartMaps& maps) {
  constexpr int kBytes = Config::Input::kBytes;
  const Matrices& out = product.out;
  auto describe = [&](CUtensorMap* map, const Operand& operand, int batch, int box_rows) {
    return ptx::encode_tensor_map(
        map, operand.data, {kBytes, batch, operand.rows, product.k, operand.row_bytes}, box_rows);
  };
  const Operand& rhs = product.rhs;
  if constexpr (Config::Input::kMnMajorLhs) {
    JAXMMA_TRY(describe_rows(&maps.lhs, product.lhs, product.k));
    JAXMMA_TRY(describe_rows(&maps.rhs, rhs, product.k));
  } else {
    JAXMMA_TRY(describe(&maps.lhs, product.lhs, lhs_matrices(out, groups), kTileRows));
    const int matrices = rhs_matrices(out, groups);
    if constexpr (Config::Input::kMnMajorRhs) {
      const ptx::TensorShape shape{2, matrices, product.k, rhs.rows, rhs.row_bytes};
      JAXMMA_TRY(ptx::encode_tensor_map(&maps.rhs, rhs.data, shape, kSquare));
    } else if constexpr (Config::kFolds) {
      const ptx::TensorShape shape{1, matrices, rhs.rows, ceil_div(product.k, 2), rhs.row_bytes};
      JAXMMA_TRY(ptx::encode_tensor_map(&maps.rhs, rhs.data, shape, kFoldRows, kStepBytes / 2));
    } else {
      JAXMMA_TRY(describe(&maps.rhs, rhs, matrices, Config::kWidth / 2));
    }
  }
  maps.steps = ceil_div(int64_t(product.k) * kBytes, kStepBytes);
  maps.transposed = transposed;
  if (transposed) {
    if (!Config::kMayTranspose) return cudaErrorInvalidConfiguration;
    if (out.element == Element::kFloat32) return cudaSuccess;
    const ptx::TensorShape swapped{2, out.batch, out.columns, out.rows, int64_t{2} * out.rows};
    return ptx::encode_tensor_map(&maps.out, out.data, swapped, kStoreWidth, 2 * 16);
  }
  maps.tma_stores = out.element != Element::kFloat32 && is_aligned(out.data, out.row_bytes());
  if (!maps.tma_stores) return Config::kLayer ? cudaErrorInvalidValue : cudaSuccess;
  return ptx::encode_tensor_map(&maps.out, out.data,
                                {2, out.batch, out.rows, out.columns, out.row_bytes()}, 16);
}

template <class Config>
cudaError_t launch_gemm(const Layer& layer, const Groups& groups, Tiling tiling,
                        cudaStream_t stream, const typename Config::Prepared& scales) {
  GemmArguments<Config> arguments{
      {}, scales, Scheduler(layer, groups, tiling), tiling.cluster, layer};
  arguments.eviction = weights_eviction(layer.parts[0].out.rows, groups);
  const int64_t tiles = arguments.scheduler.most_tiles();
  if (groups && groups.height != kTileRows * tiling.cluster) return cudaErrorInvalidConfiguration;
  if (layer.gated() && Config::kWidth != kGatedWidth) return cudaErrorInvalidConfiguration;
  if (tiles > std::numeric_limits<int>::max()) return cudaErrorInvalidConfiguration;
  for (int i = 0; i < (Config::kLayer ? layer.count : 1); ++i)
    JAXMMA_TRY(describe_part<Config>(layer.parts[i], groups, tiling.transposed, arguments.maps[i]));
  int sms;
  JAXMMA_TRY(count_sms(&sms));
  const int64_t clusters = std::min<int64_t>(tiles, std::max(sms / tiling.cluster, 1));
  const Grid grid{clusters * tiling.cluster, Config::kThreads, sizeof(typename Config::Storage),
                  tiling.cluster};
  return launch<gemm_kernel<Config>>(grid, stream, arguments);
}

template <class Input, Promotion kPromotion, Work kWork, int... kWidths>
cudaError_t launch_widths(Widths<kWidths...>, const Layer& layer, const Groups& groups,
                          Tiling tiling, cudaStream_t stream,
                          const PreparedScales<kPromotion>& scales) {
  cudaError_t status = cudaErrorInvalidConfiguration;
  auto launch_if_chosen = [&](auto width) {
    using Config = GemmConfig<Input, decltype(width)::value, kPromotion, kWork>;
    if (tiling.width == width) status = launch_gemm<Config>(layer, groups, tiling, stream, scales);
  };
  if (tiling.cluster == 1 || tiling.cluster == 2)
    (launch_if_chosen(std::integral_constant<int, kWidths>{}), ...);
  return status;
}

// The tilings that jaxmma/_src/backends/cuda/tiles.py chooses from.
template <class Input, Promotion kPromotion>
cudaError_t launch_tiled(const Product& product, const Groups& groups, Tiling tiling,
                         cudaStream_t stream, ColumnScales transposed_scales = {}) {
  constexpr bool kColumnScales = kPromotion == Promotion::kColumnScales;
  const Layer layer = Layer::of(product);
  return groups
             ? launch_widths<Input, kPromotion, Work::kGrouped>(
                   GroupedWidths<kColumnScales>{}, layer, groups, tiling, stream, transposed_scales)
             : launch_widths<Input, kPromotion, Work::kDense>(
                   DenseWidths<kColumnScales>{}, layer, groups, tiling, stream, transposed_scales);
}

}  // namespace jaxmma::sm90
