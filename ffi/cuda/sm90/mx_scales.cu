// Reads the scales of a layer's MXFP8 operands, and finds the steps in which they are mixed.
#include "cuda/common/floats.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/sm90/mx_scales.h"

namespace jaxmma::sm90 {
namespace {

constexpr int kSteps = 8;  // For a CTA, which so reads whole sectors. It takes one band.
constexpr int kThreads = 32 * kSteps;

struct Task {
  Operand source;
  float* block_scales;  // Those of the restated operand.
  MxScales scales;
  bool is_lhs;
  uint32_t end;  // Of its CTAs' numbers.
};

struct Tasks {
  Task each[2 * kMostParts];
};

// The last block stands in for those past the end of K.
__device__ __forceinline__ uint32_t load_run(const Operand& source, int matrix, uint32_t row,
                                             uint32_t step) {
  const uint8_t* bytes =
      static_cast<const uint8_t*>(source.scales) + source.first_scale(matrix, source.clamp(row));
  if (is_aligned(source.scales, source.scale_columns, 4))
    return reinterpret_cast<const uint32_t*>(bytes)[step];
  uint32_t run = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) run |= bytes[min(4 * step + i, source.scale_columns - 1)] << 8 * i;
  return run;
}

__device__ __forceinline__ uint32_t mixing_of(uint32_t run, uint32_t first_run) {
  return has_mixed_blocks(run) * kRhsBlocks | (run != first_run) * kRhsRows;
}

__global__ void __launch_bounds__(kThreads) mx_scales_kernel(const __grid_constant__ Tasks tasks) {
  __shared__ __align__(16) uint32_t runs[kSteps][kBlockK + 4];
  int index = 0;
  while (blockIdx.x >= tasks.each[index].end) ++index;
  const Task& task = tasks.each[index];
  const MxScales& scales = task.scales;
  const uint32_t number = blockIdx.x - (index ? tasks.each[index - 1].end : 0),
                 across = (scales.steps + kSteps - 1) / kSteps;
  const uint32_t first = number % across * kSteps, band = number / across % scales.bands,
                 matrix = number / across / scales.bands;
  grid_dependency_wait();

  // Neighbouring threads read along K.
  constexpr int kRowsPerPass = kThreads / kSteps, kPasses = kBlockK / kRowsPerPass;
  const uint32_t top = threadIdx.x / kSteps,
                 own_step = min(first + threadIdx.x % kSteps, scales.steps - 1);
  uint32_t loaded[kPasses];
#pragma unroll
  for (int i = 0; i < kPasses; ++i)
    loaded[i] = load_run(task.source, matrix, band * kBlockK + top + i * kRowsPerPass, own_step);
#pragma unroll
  for (int i = 0; i < kPasses; ++i) {
    const uint32_t in_band = top + i * kRowsPerPass, row = band * kBlockK + in_band;
    runs[threadIdx.x % kSteps][in_band] = loaded[i];
    const int64_t scale_row = task.is_lhs ? int64_t(matrix) * task.source.rows + row
                                          : int64_t(matrix) * scales.bands + band;
    if (task.is_lhs ? row < uint32_t(task.source.rows) : in_band == 0)
      task.block_scales[scale_row * scales.steps + own_step] = decode_e8m0(loaded[i] & 0xFF);
  }
  __syncthreads();

  // A warp takes a step.
  const uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32, step = first + warp;
  const uint4 four = reinterpret_cast<const uint4*>(runs[warp])[lane];
  const uint32_t first_run = runs[warp][0];
  uint32_t mixing =
      __reduce_or_sync(kWholeWarp, mixing_of(four.x, first_run) | mixing_of(four.y, first_run) |
                                       mixing_of(four.z, first_run) | mixing_of(four.w, first_run));
  if (task.is_lhs) mixing = mixing & kRhsBlocks ? kLhsBlocks : 0;
  if (step < scales.steps)
    reinterpret_cast<uint4*>(scales.runs_at(matrix, step) + band * kBlockK)[lane] = four;
  if (lane == 0 && step < scales.words() * MxScales::kStepsPerWord)
    scales.mixing_at(matrix, band)[step] = step < scales.steps ? mixing : 0;
}

}  // namespace

cudaError_t launch_mx_scales(const Layer& source, const MxLayer& target, cudaStream_t stream) {
  Tasks tasks{};
  int count = 0;
  int64_t ctas = 0;
  auto add = [&](const Operand& own, const Operand& restated, const MxScales& scales, bool is_lhs) {
    ctas += int64_t(scales.matrices) * scales.bands * ceil_div(scales.steps, kSteps);
    auto* block_scales = static_cast<float*>(const_cast<void*>(restated.scales));
    tasks.each[count++] = {own, block_scales, scales, is_lhs, uint32_t(ctas)};
  };
  for (int i = 0; i < source.count; ++i) {
    const Product &own = source.parts[i], &restated = target.layer.parts[i];
    if (target.has_own_lhs(i)) add(own.lhs, restated.lhs, target.scales.of[i][0], true);
    add(own.rhs, restated.rhs, target.scales.of[i][1], false);
  }
  return launch<mx_scales_kernel>({ctas, kThreads}, stream, tasks);
}

}  // namespace jaxmma::sm90
