// The Hopper GEMM for e4m3 rows times MXFP4 experts, and the pass over their scales.
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/tile_fold.h"

namespace jaxmma::sm90 {
namespace {

constexpr int kWarps = 8;
constexpr int kBlocksPerLane = kBlockK * stream::kRunsPerBlock / 32;

using Config =
    GemmConfig<Fp8ByMxfp4, kFoldingTile.width, Promotion::kBlockScales, Work::kGroupedLayer>;

struct Arguments {
  Operand sources[kMostParts];
  FoldedLayer folded;
  Groups groups;
  uint32_t tiles[kMostParts];
};

// A warp takes a tile, and those of a CTA lie side by side, since they share sectors.
__global__ void __launch_bounds__(32 * kWarps, 5)
    tile_depths_kernel(const __grid_constant__ Arguments arguments) {
  const auto& [sources, folded, groups, tiles] = arguments;
  uint32_t tile = blockIdx.x * kWarps + threadIdx.x / 32, part = 0;
  while (part < kMostParts && tile >= tiles[part]) tile -= tiles[part++];
  grid_dependency_wait();
  if (part == kMostParts) return;
  const Operand &source = sources[part], &target = folded.layer.parts[part].rhs;
  const uint32_t band = tile / target.scale_columns, matrix = band / target.scale_rows;
  if (groups.spans[matrix].size == 0) return;

  const uint32_t lane = threadIdx.x % 32;
  const int first_row = (band - matrix * target.scale_rows) * kBlockK + lane / 4;
  const int block = (tile - band * target.scale_columns) * stream::kRunsPerBlock + lane % 4;
  const int rows = block < source.scale_columns ? source.rows - first_row : 0;
  const uint8_t* first = static_cast<const uint8_t*>(source.scales) + block +
                         (int64_t(matrix) * source.rows + first_row) * source.scale_columns;
  int bytes[kBlocksPerLane];
#pragma unroll
  for (int i = 0; i < kBlocksPerLane; ++i)
    bytes[i] = 8 * i < rows ? first[8 * i * source.scale_columns] : kZeros;
  auto largest = [&] {
    int top = 0;
#pragma unroll
    for (int byte : bytes) top = max(top, byte);
    return __reduce_max_sync(kWholeWarp, top);
  };
  auto loses = [&](int top) {
    bool found = top == 255;
#pragma unroll
    for (int byte : bytes) found |= fold_depth(top, byte) >= stream::kWindow;
    return __any_sync(kWholeWarp, found);
  };
  int top = largest();
  if (__builtin_expect(loses(top), false)) {
    uint32_t nonzero = 0;
#pragma unroll 2
    for (int i = 0; i < kBlocksPerLane && 8 * i < rows; ++i) {
      const uint4 w = reinterpret_cast<const uint4*>(source.row(matrix, first_row + 8 * i))[block];
      nonzero |= has_magnitude(w.x | w.y | w.z | w.w) << i;
    }
#pragma unroll
    for (int i = 0; i < kBlocksPerLane; ++i) bytes[i] = counted_byte(bytes[i], nonzero >> i & 1);
    if (top = largest(); loses(top)) *folded.inexact = 1;
  }

  uint32_t words[kBlockK / kFoldRows] = {};
#pragma unroll
  for (int i = 0; i < kBlocksPerLane; ++i) words[i / 8] |= fold_depth(top, bytes[i]) << i % 8 * 4;
#pragma unroll
  for (int i = 0; i < kBlockK / kFoldRows; ++i)
    folded.depths.parts[part][uint64_t(tile) * kTileDepthWords + 32 * i + lane] = words[i];
  if (lane == 0) static_cast<float*>(const_cast<void*>(target.scales))[tile] = folded_scale(top);
}

}  // namespace

cudaError_t launch_folding_gemm(const FoldedLayer& folded, const Layer& source,
                                const Groups& groups, cudaStream_t stream) {
  Arguments arguments{{}, folded, groups, {}};
  int64_t tiles = 0;
  for (int i = 0; i < source.count; ++i) {
    const Product& part = folded.layer.parts[i];
    arguments.sources[i] = source.parts[i].rhs;
    tiles += arguments.tiles[i] = groups.count * part.rhs.scale_rows * part.rhs.scale_columns;
  }
  JAXMMA_TRY(launch<tile_depths_kernel>({ceil_div(tiles, kWarps), 32 * kWarps}, stream, arguments));
  return launch_gemm<Config>(folded.layer, groups, kFoldingTile, stream, folded.depths);
}

}  // namespace jaxmma::sm90
