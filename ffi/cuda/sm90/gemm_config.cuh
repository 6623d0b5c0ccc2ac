// The shapes, arguments and shared memory of the Hopper GEMM.
#pragma once

#include <variant>

#include "cuda/common/accumulators.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/mx_scales.h"
#include "cuda/sm90/scheduler.cuh"
#include "cuda/sm90/tile_fold.h"

namespace jaxmma::sm90 {

template <int kElementBytes, ptx::Major kLhs = ptx::Major::kK, ptx::Major kRhs = ptx::Major::kK>
struct Inputs {
  static constexpr int kBytes = kElementBytes;
  static constexpr bool kFoldsRhs = false;
  static constexpr bool kMnMajorLhs = kLhs == ptx::Major::kMn,
                        kMnMajorRhs = kRhs == ptx::Major::kMn;
  using LhsTile = ptx::Descriptor<kLhs>;
  using RhsTile = ptx::Descriptor<kRhs>;
};

struct Fp8 : Inputs<1> {};
// A fourth warpgroup turns rhs into e4m3.
struct Fp8ByMxfp4 : Inputs<1> {
  static constexpr bool kFoldsRhs = true;
};
struct Bf16 : Inputs<2> {};
// Rows times experts of [K, N].
struct Bf16Experts : Inputs<2, ptx::Major::kK, ptx::Major::kMn> {};
// The weight gradient's [rows, M] and [rows, N], whose groups are not padded.
struct Bf16Rows : Inputs<2, ptx::Major::kMn, ptx::Major::kMn> {};

// What happens to the tensor cores' sums after each step.
enum class Promotion {
  kNone,          // They stay there until the end.
  kSeldom,        // They stay there, for up to kLongestUnpromotedK of K at a time.
  kAdd,           // They are added to float32 registers.
  kBlockScales,   // The same, scaled by row and by one rhs scale for 64 columns or more.
  kMxScales,      // The same, but for mixed steps.
  kColumnScales,  // The same, scaled by row and by column.
};

// What a pre-pass has made of the operands' scales.
template <Promotion kPromotion>
using PreparedScales =
    std::conditional_t<kPromotion == Promotion::kMxScales, MxLayerScales, ColumnScales>;

enum class Work { kDense, kGrouped, kLayer, kGroupedLayer };

constexpr int kStepBytes = 128;
constexpr int kSquare = 64;  // An MN-major operand is loaded in squares, one step long.
constexpr int kStoreWidth = 64;
constexpr int kConsumerWarps = kTileRows / 16;
constexpr int kMaxSharedBytes = 227 * 1024;

// Each consumer warp stores through two buffers of 16 rows by kStoreWidth 16-bit values.
using StoreBuffers = uint4[2][16 * 8];

// What goes with one warp's rows of a stage until it has folded them.
struct alignas(16) PackedRows {
  uint32_t depths[32];
  ptx::Mbarrier landed;
};
constexpr int kFoldWarps = 4;

template <class InputType, int kTileColumns, Promotion kPromotionKind, Work kWork>
struct GemmConfig {
  using Input = InputType;
  using Sums = Accumulators<1, kTileColumns>;
  static constexpr int kWidth = kTileColumns;
  // The columns that are promoted together, through a second set of accumulators.
  static constexpr int kPanel = kWidth > 192 ? kWidth / 2 : kWidth;
  static constexpr int kPanels = kWidth / kPanel;
  static constexpr Promotion kPromotion = kPromotionKind;
  static constexpr bool kGrouped = kWork == Work::kGrouped || kWork == Work::kGroupedLayer;
  static constexpr bool kLayer = kWork == Work::kLayer || kWork == Work::kGroupedLayer;
  static constexpr bool kScaled = kPromotion >= Promotion::kBlockScales;
  static constexpr bool kSquareScales = kScaled && kPromotion != Promotion::kColumnScales;
  static constexpr bool kMayTranspose = kSquareScales && !kLayer;
  static_assert(kWidth % kStoreWidth == 0);

  static constexpr bool kFolds = Input::kFoldsRhs;
  static constexpr int kThreads = 32 * kConsumerWarps + (kFolds ? 256 : 128);
  using Prepared = std::conditional_t<kFolds, TileDepths, PreparedScales<kPromotion>>;

  // A layer's producer has more to keep track of, and a narrow tile's consumers can spare it.
  static constexpr int kProducerRegisters = kLayer && kWidth < kGatedWidth ? 40 : 24;
  static constexpr int kFoldRegisters = kFolds ? 40 : 0;
  static constexpr int kConsumerRegisters = (512 - kProducerRegisters - kFoldRegisters) / 16 * 8;

  static constexpr int kStageBytes = (kTileRows + kWidth) * kStepBytes;
  static constexpr int kColumnScaleCount = kPromotion == Promotion::kColumnScales ? kWidth : 4;
  static constexpr int kStages =
      (kMaxSharedBytes - kConsumerWarps * sizeof(StoreBuffers)) /
      (kStageBytes + kColumnScaleCount * sizeof(float) + 2 * sizeof(ptx::Mbarrier));

  struct Storage {
    uint4 lhs[kStages][kTileRows * 8];
    uint4 rhs[kStages][kWidth * 8];
    StoreBuffers stores[kConsumerWarps];
    float4 column_scales[kStages][kColumnScaleCount / 4];
    ptx::Mbarrier full[kStages];
    ptx::Mbarrier empty[kStages];
    std::conditional_t<kFolds, PackedRows[kStages][kFoldWarps], std::monostate> packed;
  };
  static_assert(sizeof(Storage) <= kMaxSharedBytes && kStages >= 4);
};

// What the kernel needs of one part of a layer, besides its Product.
struct PartMaps {
  CUtensorMap lhs;
  CUtensorMap rhs;  // In half tiles: each CTA of a cluster loads one for both.
  CUtensorMap out;  // If `tma_stores`.
  int steps;        // Unless groups may divide K.
  bool tma_stores;
  bool transposed;  // Whether each matrix of the result is stored with its axes swapped.
};

template <class Config>
struct GemmArguments {
  PartMaps maps[Config::kLayer ? kMostParts : 1];
  typename Config::Prepared scales;
  Scheduler scheduler;
  int cluster;
  Layer layer;             // Of one product with no epilogue, unless the work is a layer.
  ptx::Eviction eviction;  // Of rhs.

  // The other CTAs in a cluster: one or none.
  __device__ int partners() const { return Config::kFolds ? 0 : cluster - 1; }

  __device__ bool gated() const {
    return Config::kLayer && Config::kWidth == kGatedWidth && layer.gated();
  }

  // The parts whose products a tile adds up, from its own.
  __device__ int terms() const {
    return Config::kLayer && layer.joint == Joint::kTerms ? layer.count : 1;
  }
};

// The steps of K that a tile takes.
template <class Config>
struct Steps {
  static constexpr uint32_t kLength = kStepBytes / Config::Input::kBytes;

  int first;
  int count;

  __device__ __forceinline__ Steps(int first, int count) : first(first), count(count) {}

  __device__ __forceinline__ Steps(const PartMaps& maps, const Tile& tile)
      : first(Config::Input::kMnMajorLhs ? 0 : tile.first_k / kLength),
        count(Config::Input::kMnMajorLhs ? (tile.terms + kLength - 1) / kLength
              : Config::kGrouped && !Config::kLayer
                  ? (tile.end_k - tile.first_k + kLength - 1) / kLength
                  : maps.steps) {}
};

// A CTA's place in the persistent grid.
template <class Config>
struct Worker {
  uint32_t rank;
  uint32_t first;
  uint32_t stride;
  uint32_t end;

  __device__ explicit Worker(const GemmArguments<Config>& arguments)
      : rank(blockIdx.x & arguments.partners()),
        first(blockIdx.x >> arguments.partners()),
        stride(gridDim.x >> arguments.partners()),
        end(Config::kLayer && !arguments.layer.condition.holds()
                ? 0
                : arguments.scheduler.template count<Config::kGrouped>()) {}

  __device__ __forceinline__ PartTile tile(const GemmArguments<Config>& arguments,
                                           uint32_t index) const {
    return arguments.scheduler.template tile<Config>(arguments.layer.parts[0], index, rank);
  }
};

}  // namespace jaxmma::sm90
