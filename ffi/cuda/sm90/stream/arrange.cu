// The streaming product's one pre-pass, and its launcher.
#include "cuda/common/launch.cuh"
#include "cuda/sm90/eviction.cuh"
#include "cuda/sm90/stream/arrange_scales.cuh"
#include "cuda/sm90/stream/arrange_tokens.cuh"
#include "cuda/sm90/stream/schedule.cuh"

namespace jaxmma::sm90::stream {
namespace {

constexpr int kWarps = kArrangeThreads / 32;

// The first CTAs take the weights' scales, and the next the tokens. Each of the last prepares for
// one of the main kernel's.
struct Division {
  uint32_t scale_ctas;
  ScalePlan scales;
  uint32_t token_ctas;
  uint32_t token_warps;  // For each token.
};

// Keeps the memory busy until the main kernel runs, with the start of a CTA's weights. It gives the
// pre-pass's own loads a head start, since they would queue behind these.
__device__ __forceinline__ void prefetch_weights(const Arguments& arguments, uint32_t cta) {
  constexpr uint32_t kRowBytes = 384, kCyclesPerScaleByte = 200;
  const uint32_t head_start =
      kCyclesPerScaleByte * k_block_scale_bytes(arguments.problem.product.weights.encoding.scale);
  Walk walk(arguments);
  walk.start(cta);
  uint32_t left = kRowBytes / arguments.box_bytes;
  for (const uint32_t start = clock(); uint32_t(clock()) - start < head_start;) {
  }
  for (; walk.segment.steps > 0 && left > 0; walk.advance()) {
    const auto& [_, segment, work] = walk;
    const WeightRow top = arguments.problem.weight_row(work.row_block, 0);
    for (uint32_t i = 0; i < segment.steps && left > 0; ++i, --left) {
      const ptx::Corner corner{work.group, int(top.row),
                               int((segment.first + i) * arguments.box_bytes)};
      ptx::tma_prefetch(arguments.weights[top.part], corner);
      if (arguments.problem.layer.gated()) ptx::tma_prefetch(arguments.weights[1], corner);
    }
  }
}

__device__ __forceinline__ void mark_sums_absent(const Problem& problem, uint32_t cta) {
  if (problem.tiling.width > kWidestUnflagged) {
    if (threadIdx.x < kMostConsumerWarps)
      problem.workspace.ready[cta * kMostConsumerWarps + threadIdx.x] = 0;
    return;
  }
  const uint32_t vectors = kRows * problem.tiling.width / 4;
  uint4* sums = reinterpret_cast<uint4*>(problem.workspace.shared_sums) + cta * vectors;
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < vectors; i += kArrangeThreads)
    sums[i] = {kAbsent, kAbsent, kAbsent, kAbsent};
}

template <class Known>
__device__ __forceinline__ void arrange(const Arguments& arguments, const Division& division,
                                        uint32_t number) {
  const Problem& problem = arguments.problem;
  const uint32_t warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  const uint32_t token_cta = number - division.scale_ctas;
  if (number < division.scale_ctas) {
    ScaleRow(problem, division.scales, number * division.scales.cta_rows()).arrange();
  } else if (token_cta < division.token_ctas) {
    const uint32_t own = token_cta * kWarps + warp, slot = own / division.token_warps;
    const Token<Known> token(problem, slot);
    if (!token.is_spare())
      token.arrange((own - slot * division.token_warps) * 32, division.token_warps * 32);
  } else {
    const uint32_t cta = token_cta - division.token_ctas;
    if (problem.tiling.splits > 1) mark_sums_absent(problem, cta);
    if (threadIdx.x == 32 && !problem.groups) prefetch_weights(arguments, cta);
  }
}

template <class Known>
__global__ void __launch_bounds__(kArrangeThreads, Known::kUsual ? 5 : 4)
    arrange_kernel(const __grid_constant__ Arguments arguments,
                   const __grid_constant__ Division division) {
  grid_dependency_wait();
  arrange<Known>(arguments, division, blockIdx.x);
}

// A layer's condition seldom holds, and a small grid is quicker to find that out.
__global__ void __launch_bounds__(kArrangeThreads, 2)
    arrange_if_kernel(const __grid_constant__ Arguments arguments,
                      const __grid_constant__ Division division, uint32_t count) {
  grid_dependency_wait();
  if (!arguments.problem.layer.condition.holds()) return;
#pragma unroll 1
  for (uint32_t number = blockIdx.x; number < count; number += gridDim.x)
    arrange<AnyTokens>(arguments, division, number);
}

// Calls `function` with what can be known of the activations at compile time.
template <class Function>
cudaError_t with_known_tokens(const Problem& problem, Function function) {
  constexpr int kBlockFp8 = find_format({Element::kE4M3, ScaleType::kFloat32, 1, kBlockK});
  constexpr int kMxfp8 = find_format({Element::kE4M3, ScaleType::kE8M0, 1, kRun});
  const Operand& x = problem.product.activations;
  if (x.encoding.element == Element::kBfloat16 && is_aligned(x.data, x.row_bytes) &&
      problem.product.k % kChunk == 0) {
    if (!problem.quantizes()) return function(UsualTokens<kNoFormat>{});
    const int format = problem.tiling.fp8 ? find_format(problem.pending.format) : kUnknownFormat;
    if (format == kBlockFp8) return function(UsualTokens<kBlockFp8>{});
    if (format == kMxfp8) return function(UsualTokens<kMxfp8>{});
  }
  if (problem.tiling.fp8 && x.encoding.element == Element::kE4M3 && x.has_aligned_chunks() &&
      problem.product.k % kChunk == 0)
    return function(UsualTokens<kNoFormat, Element::kE4M3>{});
  return function(AnyTokens{});
}

// Leaves the operands the post-scales that the epilogue is still to apply.
void after_arranging(Problem& problem) {
  Operand& activations = problem.product.activations;
  if (problem.tiling.fp8 && !activations.scales) activations.post_scale = nullptr;
  for (Product& part : problem.layer.parts) {
    if (problem.tiling.fp8 && !part.rhs.scales) part.rhs.post_scale = nullptr;
  }
  if (problem.pending.has_tensor_scale)
    activations.post_scale = problem.pending.tensor_scale, activations.post_scale_rows = 1;
}

}  // namespace

cudaError_t launch_arrange(const Arguments& arguments, cudaStream_t stream) {
  const Problem& problem = arguments.problem;
  const Counts& counts = problem.counts;
  const bool scans_rows = problem.quantizes() &&
                          problem.pending.format.block_length == kWholeAxis &&
                          !problem.pending.amax;
  const int64_t slots = int64_t(problem.product.batch) * counts.token_blocks * problem.tiling.width;
  // Few tokens are spread over many warps. With more, a warp takes up to four turns. A row that
  // has a scale of its own needs a whole CTA.
  const int64_t turns = ceil_div(counts.k_blocks * kChunksPerBlock, 32);
  const int64_t warps =
      scans_rows ? kWarps : ceil_div(turns, std::min<int64_t>(ceil_div(slots * turns, 2048), 4));
  const ScalePlan scales(problem);
  const int64_t scale_ctas =
      int64_t(counts.matrices) * counts.row_blocks * kRows / scales.cta_rows();
  const int64_t token_ctas = slots * warps / kWarps;
  const Division division{uint32_t(scale_ctas), scales, uint32_t(token_ctas), uint32_t(warps)};
  const Grid grid{scale_ctas + token_ctas + arguments.ctas, kArrangeThreads};
  if (problem.layer.condition.flag) {
    return jaxmma::launch<arrange_if_kernel>({2 * kMostCtas, kArrangeThreads}, stream, arguments,
                                             division, uint32_t(grid.blocks));
  }
  return with_known_tokens(problem, [&](auto known) {
    return jaxmma::launch<arrange_kernel<decltype(known)>>(grid, stream, arguments, division);
  });
}

cudaError_t launch(const Problem& problem, cudaStream_t stream) {
  const WeightProduct& product = problem.product;
  const int bits = traits(product.weights.encoding.element).bits;
  const int length = kBlockK * problem.step_k_blocks();
  int sms;
  JAXMMA_TRY(count_sms(&sms));
  Arguments arguments{{}, problem};
  arguments.ctas = std::min<uint32_t>(problem.counts.ctas, sms);
  arguments.steps = ceil_div(product.k, length);
  arguments.box_bytes = length * bits / 8;
  arguments.eviction = weights_eviction(product.activations.rows, problem.groups);
  for (int i = 0; i < problem.layer.count; ++i) {
    const Operand& weights = problem.layer.parts[i].rhs;
    const ptx::TensorShape shape{1, int(problem.counts.matrices), weights.rows,
                                 ceil_div(int64_t(product.k) * bits, 8), weights.row_bytes};
    JAXMMA_TRY(ptx::encode_tensor_map(&arguments.weights[i], weights.data, shape,
                                      kRows >> problem.layer.gated(), arguments.box_bytes));
  }

  if (problem.pending.amax) JAXMMA_TRY(launch_amax(problem.pending, stream));
  JAXMMA_TRY(launch_arrange(arguments, stream));
  after_arranging(arguments.problem);
  return problem.tiling.fp8 ? launch_fp8(arguments, stream) : launch_bf16(arguments, stream);
}

}  // namespace jaxmma::sm90::stream
