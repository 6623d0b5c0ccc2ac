#include "cuda/epilogue/layer_epilogue.cuh"
#include "cuda/epilogue/quantized_store.cuh"
#include "cuda/quantize/staged_tile.cuh"
#include "cuda/sm90/stream/fold_table.cuh"
#include "cuda/sm90/tile_fold.h"

namespace jaxmma::sm90 {
namespace {

constexpr int kMxBlock = kBlockK / stream::kRunsPerBlock;

// A CTA takes a tile.
__global__ void __launch_bounds__(kStagedThreads)
    tile_fold_kernel(const Operand source, const Operand target, int k, uint32_t* inexact) {
  static_assert(kStagedSize == kBlockK);
  __shared__ float per_warp[kStagedThreads / 32];
  const StagedPlace place(source.rows, k);
  grid_dependency_wait();
  Chunk chunks[kChunksPerThread] = {};
  int bytes[kChunksPerThread] = {}, top = 0;
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    if (place.row(i) >= source.rows || place.k() >= k) continue;
    const int64_t first =
        (int64_t(place.batch) * source.rows + place.row(i)) * source.scale_columns;
    chunks[i] = load_chunk<Element::kE2M1>(source.row(place.batch, place.row(i)) + place.k() / 2);
    bytes[i] = static_cast<const uint8_t*>(source.scales)[first + place.k() / kMxBlock];
  }
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    bytes[i] = counted_byte(bytes[i], has_magnitude(chunks[i].words[0] | chunks[i].words[1]));
    top = max(top, bytes[i]);
  }
  top = int(cta_maximum<kStagedThreads>(float(top), per_warp));

  bool loses = top == 255;  // A NaN scale would spread to the tile's other rows.
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    if (place.row(i) >= source.rows) continue;
    const int down = fold_depth(top, bytes[i]);
    auto* row = const_cast<uint8_t*>(target.row(place.batch, place.row(i)));
    *reinterpret_cast<uint4*>(row + place.k()) =
        stream::FoldTable(down).look_up(chunks[i].words[0], chunks[i].words[1]);
    loses |= down >= stream::kWindow;
  }
  if (loses) *inexact = 1;
  // The CTAs are numbered as the scales are.
  if (threadIdx.x == 0)
    static_cast<float*>(const_cast<void*>(target.scales))[blockIdx.x] = folded_scale(top);
}

cudaError_t fold_and_multiply(const FoldedLayer& folded, const Layer& layer, Tiling tiling,
                              cudaStream_t stream) {
  // The product starts with the first weight, so that is written last, and found in L2.
  for (int i = layer.count - 1; i >= 0; --i) {
    const Product &source = layer.parts[i], &target = folded.layer.parts[i];
    const int64_t tiles =
        int64_t(target.out.batch) * target.rhs.scale_rows * target.rhs.scale_columns;
    JAXMMA_TRY(jaxmma::launch<tile_fold_kernel>({tiles, kStagedThreads}, stream, source.rhs,
                                                target.rhs, source.k, folded.inexact));
  }
  return launch_fp8_layer(folded.layer, {}, tiling, stream);
}

constexpr int kQuantizingWarps = 8;

// Quantizes what the streaming kernel has left in bfloat16, if that ran.
__global__ void __launch_bounds__(32 * kQuantizingWarps)
    quantize_result_kernel(const __grid_constant__ Layer layer) {
  grid_dependency_wait();
  if (!layer.condition.holds()) return;
  const Matrices& out = layer.parts[0].out;
  const int64_t across = ceil_div(out.columns, kBlockK), down = ceil_div(out.rows, 16);
  for (int64_t index = blockIdx.x * kQuantizingWarps + threadIdx.x / 32;
       index < out.batch * down * across; index += gridDim.x * kQuantizingWarps) {
    const Origin origin{int(index / across / down), uint32_t(index / across % down * 16),
                        uint32_t(index % across * kBlockK)};
    const int64_t first =
        (int64_t(origin.batch) * out.rows + origin.row) * out.columns + origin.column;
    BlockSums sums;
    for (float& sum : sums.values[0]) sum = -0.0f;  // Adding to that keeps a zero's sign.
    add_array(sums, static_cast<const uint16_t*>(out.data) + first, out.columns, out, origin);
    store_quantized(sums, layer, origin, out.rows);
  }
}

}  // namespace

cudaError_t launch_folded_layer(const FoldedLayer& folded, Tiling tiling, stream::Problem exact,
                                cudaStream_t stream) {
  JAXMMA_TRY(launch_clear(folded.inexact, 1, stream));
  JAXMMA_TRY(exact.groups ? launch_folding_gemm(folded, exact.layer, exact.groups, stream)
                          : fold_and_multiply(folded, exact.layer, tiling, stream));
  exact.layer.condition = {folded.inexact, true};
  JAXMMA_TRY(stream::launch(exact, stream));
  if (!exact.layer.quantized.codes) return cudaSuccess;
  return jaxmma::launch<quantize_result_kernel>({stream::kMostCtas, 32 * kQuantizingWarps}, stream,
                                                exact.layer);
}

}  // namespace jaxmma::sm90
