// The streaming kernel's ring of stages, and the producer thread that fills it.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/stream/schedule.cuh"
#include "cuda/weight_only/fragments.cuh"

namespace jaxmma::sm90::stream {

constexpr int kSharedBytes = 227 * 1024;

template <class FormatType, int kTokens, bool kUsesFp8>
struct Config {
  using Format = FormatType;
  static constexpr int kWidth = kTokens;
  static constexpr bool kFp8 = kUsesFp8;
  static constexpr int kBlocks = stage_k_blocks(Format::kElement, kFp8, kWidth);
  static constexpr int kBoxBytes = kBlocks * kRunsPerBlock * Format::kRunBytes;
  static constexpr int kScaleBytes = k_block_scale_bytes(Format::kScale);
  static constexpr int kTokenTiles = kFp8 ? 1 : 2;  // Of 128-byte rows, in a K block.

  // A *team* is the eight consumer warps that cover a tile's rows. With few tokens, two warps for
  // each scheduler cannot decode FP4 as fast as it arrives. Then each of a stage's K blocks gets a
  // team of its own, and in the end each team finishes half of the tokens.
  static constexpr int kTeams = kWidth <= 64 ? kBlocks : 1;
  static constexpr int kOwnBlocks = kBlocks / kTeams;
  static constexpr int kOwnWidth = kWidth / kTeams;
  static constexpr int kConsumers = 32 * kTeamWarps * kTeams;
  static constexpr int kThreads = kConsumers + 128;
  static constexpr int kConsumerRegisters = kTeams == 1 ? 232 : 112;
  static constexpr int kProducerRegisters = kTeams == 1 ? 40 : 32;

  using Weights = uint8_t[kRows * kBoxBytes];
  using Tokens = uint4[kBlocks][kTokenTiles][kWidth * 8];
  using RowRecords = uint8_t[kRows * kBlocks * kScaleBytes];
  using TokenRecords = float[kBlocks][kWidth];
  static constexpr uint32_t kStageBytes =
      sizeof(Weights) + sizeof(Tokens) + sizeof(RowRecords) + kFp8 * sizeof(TokenRecords);
  using Exchange = float4[kTeams == 1 ? 1 : 2][kTeams == 1 ? 1 : kConsumers];  // Between teams.
  static constexpr int kStages = (kSharedBytes - sizeof(Exchange) - 512) / kStageBytes;

  struct Storage {
    Tokens tokens[kStages];
    Weights weights[kStages];
    RowRecords weight_scales[kStages];
    TokenRecords token_scales[kFp8 ? kStages : 1];
    Exchange exchange;
    ptx::Mbarrier full[kStages];
    ptx::Mbarrier empty[kStages];
  };
  static_assert(sizeof(Storage) <= kSharedBytes && kStages >= 3);
};

template <class C>
class Producer {
 public:
  __device__ Producer(const Arguments& arguments, typename C::Storage& shared)
      : arguments_(arguments), shared_(shared) {}

  // The pre-pass lets this kernel start only once all before it have finished. So the M tiles and
  // the weights can be read while it still runs.
  __device__ __forceinline__ void run(Walk walk) {
    const Segment& segment = walk.segment;
    int early = min(segment.steps, kEarlySteps);
    locate(walk.work);
#pragma unroll 1
    for (int stage = 0; stage < early; ++stage) load_weights(stage, segment.first + stage);
    cudaGridDependencySynchronize();

    ptx::RingPosition ring;
    for (; segment.steps > 0; walk.advance()) {
      if (early <= 0) locate(walk.work);
#pragma unroll 1
      for (uint32_t i = 0; i < segment.steps; ++i, ring.advance(C::kStages)) {
        if (early > 0) {
          --early;
        } else {
          shared_.empty[ring.stage].wait(ring.parity ^ 1);
          load_weights(ring.stage, segment.first + i);
        }
        load_records(ring.stage, segment.first + i);
      }
    }
    cudaTriggerProgrammaticLaunchCompletion();
  }

 private:
  __device__ __forceinline__ void locate(const WorkTile& work) {
    group_ = work.group, row_block_ = work.row_block, token_block_ = work.token_block;
    top_ = arguments_.problem.weight_row(row_block_, 0);
  }

  __device__ __forceinline__ void load_weights(int stage, uint32_t step) const {
    const ptx::Corner corner{group_, int(top_.row), int(step * C::kBoxBytes)};
    auto load = [&](int first_row, int part) {
      ptx::tma_load(shared_.weights[stage] + first_row * C::kBoxBytes, arguments_.weights[part],
                    corner, shared_.full[stage], arguments_.eviction);
    };
    shared_.full[stage].arrive_expect_tx(C::kStageBytes);
    load(0, top_.part);
    if (arguments_.problem.layer.gated()) load(kRows / 2, 1);
  }

  __device__ __forceinline__ void load_records(int stage, uint32_t step) const {
    const Counts& counts = arguments_.problem.counts;
    const Workspace& workspace = arguments_.problem.workspace;
    const uint64_t tokens = uint64_t(token_block_) * (counts.k_blocks / C::kBlocks) + step;
    const uint64_t rows = uint64_t(group_ * counts.row_blocks + row_block_) *
                              (counts.scale_pieces * (16 / C::kBlocks / C::kScaleBytes)) +
                          step;
    copy(shared_.tokens[stage], workspace.tokens, tokens, stage);
    copy(shared_.weight_scales[stage], workspace.weight_scales, rows, stage);
    if constexpr (C::kFp8) copy(shared_.token_scales[stage], workspace.token_scales, tokens, stage);
  }

  template <class Records>
  __device__ __forceinline__ void copy(Records& target, const void* all, uint64_t index,
                                       int stage) const {
    ptx::cp_async_bulk(target, static_cast<const Records*>(all) + index, sizeof(Records),
                       shared_.full[stage]);
  }

  // TMA works in order, so more would hold up the first step's records.
  static constexpr uint32_t kEarlySteps = 2;

  const Arguments& arguments_;
  typename C::Storage& shared_;
  int group_;
  uint32_t row_block_, token_block_;
  WeightRow top_;
};

// A consumer lane's view of the ring. Its two rows are neighbours, so that it stores pairs. Every
// other quad takes the odd one first, which keeps its reads free of bank conflicts:
//
//   quad       0  1  2  3  4   5   6   7
//   first row  0  5  2  7  8  13  10  15
//
// With a gate, a warp has eight rows of each half of the tile, and a lane the same one of both:
//
//   row        0  5  2  7  4   1   6   3
template <class C>
class StageReader {
  using Format = typename C::Format;

 public:
  __device__ __forceinline__ StageReader(const Problem& problem, typename C::Storage& shared)
      : shared_(shared), warpgroup_(__shfl_sync(kWholeWarp, threadIdx.x / 128, 0)) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int local = row(problem.layer.gated(), which);
      const int swizzle = C::kBoxBytes == 128 ? local % 8 * 16 : 0;
      runs_[which] = kept(local * C::kBoxBytes +
                          ((team() * kRunsPerBlock + run()) * Format::kRunBytes ^ swizzle));
      // A float32 scale serves all four runs.
      const int own = Format::kScale == ScaleType::kFloat32 ? 0 : run() * C::kScaleBytes / 4;
      scales_[which] = kept((local * C::kBlocks + team()) * C::kScaleBytes + own);
    }
  }

  __device__ static int row(bool gated, int which) {
    const int warp = threadIdx.x / 32 % kTeamWarps, quad = threadIdx.x % 32 / 4,
              flip = quad % 2 * 5;
    return gated ? which * (kRows / 2) + warp * 8 + (quad & 6 ^ flip)
                 : warp * 16 + ((quad & 2 | (quad & 4) * 2) ^ flip ^ which);
  }
  __device__ static int run() { return threadIdx.x % 4; }

  // The first of the team's K blocks in a stage. The methods below count from there.
  __device__ int team() const { return C::kTeams == 1 ? 0 : warpgroup_ / 2; }

  __device__ __forceinline__ bool any_in_warpgroup(bool condition) const {
    // The vote shows the compiler that the warp agrees.
    return __any_sync(kWholeWarp, ptx::bar_red_or(kVotes + warpgroup_, 128, condition));
  }

  // Whether the next stage is full. Asking early hides the time that the answer takes.
  __device__ __forceinline__ bool has_arrived() const {
    return shared_.full[next_].test(ring_.parity);
  }

  // Waits for the next stage, and returns its number.
  __device__ __forceinline__ int take(bool arrived = false) {
    const int stage = next_;
    if (!arrived) shared_.full[stage].wait(ring_.parity);
    ring_.advance(C::kStages);
    // The shuffle lets the compiler keep wgmma's descriptors in uniform registers.
    next_ = __shfl_sync(kWholeWarp, ring_.stage, 0);
    return stage;
  }

  __device__ __forceinline__ void release(int stage) const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) cuda::ptx::mbarrier_arrive(&shared_.empty[stage].state);
  }

  __device__ __forceinline__ Run<Format> read(int stage, int block, int which) const {
    constexpr int kPiece = Format::kRunBytes % 16 == 0 ? 16 : 8;
    using Piece = std::conditional_t<kPiece == 16, uint4, uint2>;
    Run<Format> result;
#pragma unroll
    for (int i = 0; i < Format::kRunBytes; i += kPiece) {
      const int further = block * kRunsPerBlock * Format::kRunBytes + i;
      const int offset = C::kBoxBytes == 128 ? runs_[which] ^ further : runs_[which] + further;
      const Piece piece = *reinterpret_cast<const Piece*>(shared_.weights[stage] + offset);
      memcpy(result.words + i / 4, &piece, kPiece);
    }
    result.scale = scale(stage, block, which);
    return result;
  }

  // As stored, or for the fold, the binades below the row's largest.
  __device__ __forceinline__ uint32_t scale(int stage, int block, int which) const {
    using Stored =
        std::conditional_t<Format::kScale == ScaleType::kFloat32, uint32_t,
                           std::conditional_t<C::kScaleBytes == 8, uint16_t,
                                              std::conditional_t<C::kFp8, int8_t, uint8_t>>>;
    return *reinterpret_cast<const Stored*>(shared_.weight_scales[stage] + scales_[which] +
                                            block * C::kScaleBytes);
  }

  __device__ ptx::TileDescriptor tokens(int stage, int tile) const {
    return ptx::TileDescriptor(shared_.tokens)
        .advanced(stage * sizeof(typename C::Tokens) +
                  (team() * C::kTokenTiles + tile) * C::kWidth * 128);
  }

  __device__ const float* token_scales(int stage, int block) const {
    return shared_.token_scales[stage][team() + block];
  }

 private:
  // Keeps the compiler from working an offset out again at each step.
  __device__ __forceinline__ static uint32_t kept(uint32_t value) {
    return __shfl_sync(kWholeWarp, value, threadIdx.x);
  }

  static constexpr int kVotes = 2;  // Named barriers, one for each warpgroup.

  typename C::Storage& shared_;
  const int warpgroup_;
  ptx::RingPosition ring_;
  int next_ = 0;
  uint32_t runs_[2], scales_[2];  // For each of the lane's rows, its bytes' place in a stage.
};

}  // namespace jaxmma::sm90::stream
