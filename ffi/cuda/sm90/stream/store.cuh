// Finishes and stores a consumer lane's sums: those of two neighbouring rows of the weights, or
// of one row of a gate and of its partner, for two neighbouring tokens of each eight.
#pragma once

#include "cuda/epilogue/activation.cuh"
#include "cuda/epilogue/finish.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/sm90/stream/stages.cuh"

namespace jaxmma::sm90::stream {

template <class C>
class SumStore {
  static constexpr int kTokens = C::kOwnWidth / 4;
  using Sums = float[C::kOwnWidth / 2];

 public:
  // Brings the rows' scales into L1 while the sums are made.
  __device__ __forceinline__ static void prefetch(const Problem& problem, const WorkTile& work) {
    // Each lane's request goes to L2 by itself, so there is only one for each sector.
    constexpr int kPerSector = 8;
    const uint32_t local = threadIdx.x * kPerSector;
    const bool varies = problem.rescales_rows() || problem.product.weights.post_scale_rows != 1;
    if (local >= kRows || !(varies || local % (kRows / 2) == 0)) return;
    if (const float* scale = row_scale(problem, work, local)) ptx::prefetch_l1(scale);
  }

  __device__ __forceinline__ SumStore(const Problem& problem, const WorkTile& work)
      : product_(problem.product),
        layer_(problem.layer),
        batch_(work.batch),
        group_(work.group),
        part_(problem.weight_row(work.row_block, 0).part),
        row_(problem.weight_row(work.row_block, StageReader<C>::row(layer_.gated(), 0)).row),
        token_(work.first_token + threadIdx.x / (32 * kTeamWarps) * (C::kWidth - C::kOwnWidth) +
               threadIdx.x % 4 * 2),
        end_token_(work.end_token) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float* scale = row_scale(problem, work, StageReader<C>::row(layer_.gated(), i));
      scales_[i] = scale ? *scale : 1.0f;
    }
    if (kLoadsEarly && layer_.residual && stores_pairs()) load_residual(0);
  }

  __device__ __forceinline__ void finish(Sums& sums) {
    scale(sums);
    if (layer_.has_epilogue) activate(sums);
    if (!stores_pairs()) return store_singly(sums);
    auto store = [&](auto value) {
      using T = decltype(value);
      if (layer_.gated()) return store_gated<T>(sums);
      if (layer_.residual) add_residual<T>(sums);
      store_pairs<T>(sums);
    };
    product_.out.element == Element::kBfloat16 ? store(bfloat16{}) : store(float16{});
  }

 private:
  // Whether there are registers to hold the residual while the sums of a split K arrive.
  static constexpr bool kLoadsEarly = C::kWidth <= 128;
  static constexpr int kResiduals = kLoadsEarly ? kTokens : kTokens / 2;  // Held at one time.

  // Where the lane's i-th token lies after its first, and its sum for the first of its rows.
  __device__ static constexpr int offset(int i) { return i / 2 * 8 + i % 2; }
  __device__ static constexpr int index(int i) { return i / 2 * 4 + i % 2; }

  // Where the factor for a row of the tile lies, if it has one.
  __device__ __forceinline__ static const float* row_scale(const Problem& problem,
                                                           const WorkTile& work, uint32_t local) {
    if (problem.rescales_rows()) {
      const uint64_t tile = work.group * problem.counts.row_blocks + work.row_block;
      return problem.workspace.row_scales + tile * kRows + local;
    }
    const auto [part, row] = problem.weight_row(work.row_block, local);
    const Operand& weights = problem.layer.parts[part].rhs;
    return weights.post_scale ? weights.post_scale_address(work.group, weights.clamp(row))
                              : nullptr;
  }

  __device__ const Matrices& out() const { return layer_.parts[part_].out; }

  __device__ __forceinline__ void scale(Sums& sums) const {
    const Operand& x = product_.activations;
    if (__builtin_expect(!x.post_scale, true)) {
#pragma unroll
      for (int i = 0; i < C::kOwnWidth / 2; ++i)
        sums[i] = sums[i] * C::Format::kSumFactor * scales_[i / 2 % 2];
      return;
    }
    const float shared = x.post_scale_at(batch_, 0), *own = x.post_scale_address(batch_, token_);
    const int count = x.post_scale_rows != 1 ? end_token_ - int(token_) : 0;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const float scale = offset(i) < count ? own[offset(i)] : shared;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float& sum = sums[index(i) + 2 * row];
        sum = finish_sum(sum * C::Format::kSumFactor, scales_[row], scale);
      }
    }
  }

  // Adds the biases and applies the activation. A gate's products replace the first row's sums.
  __device__ __forceinline__ void activate(Sums& sums) const {
    const bool gated = layer_.gated();
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const void* biases = layer_.biases[gated ? which : part_];
      const uint32_t row = gated ? row_ : row_ ^ which, rows = out().columns;
      if (!biases || row >= rows) continue;
      const float bias = load_wide(biases, product_.out.element, int64_t(group_) * rows + row);
#pragma unroll
      for (int i = 0; i < kTokens; ++i) sums[index(i) + 2 * which] += bias;
    }
    auto apply = [&](int which) {
      with_activation(layer_.activation, [&](auto function) {
#pragma unroll
        for (int i = 0; i < kTokens; ++i)
          sums[index(i) + 2 * which] = function(sums[index(i) + 2 * which]);
      });
    };
    apply(0);
    if (!gated) return apply(1);
#pragma unroll
    for (int i = 0; i < kTokens; ++i) sums[index(i)] *= sums[index(i) + 2];
  }

  __device__ int tokens(uint32_t row) const {
    return row < uint32_t(layer_.parts[part_].rhs.rows) ? end_token_ - int(token_) : 0;
  }

  // Where the result has the lane's first token, at the first of the weights' rows.
  __device__ int64_t first_place() const {
    return (int64_t(batch_) * product_.out.rows + token_) * out().columns;
  }

  // For `prmt`: swaps the halves of a pair if the lane has its odd row first.
  __device__ uint32_t pair_order() const { return row_ % 2 ? 0x1032 : 0x3210; }

  __device__ bool stores_pairs() const {
    return !product_.weights_first && product_.out.element != Element::kFloat32 &&
           is_aligned(out().data, out().row_bytes(), 4);
  }

  // The lane's pair for its first token, in an array like the result.
  template <class Word>
  __device__ Word* first_pair(Word* array) const {
    return array + first_place() / 2 + row_ / 2;
  }

  // From there to that of a later token.
  template <class Word>
  __device__ __forceinline__ Word* later(Word* first, uint32_t tokens) const {
    return first + uint64_t(uint32_t(out().columns) / 2) * tokens;
  }

  __device__ __forceinline__ void load_residual(int first_token) {
    const uint32_t* first = first_pair(static_cast<const uint32_t*>(layer_.residual));
    const int count = tokens(row_);
#pragma unroll
    for (int i = 0; i < kResiduals; ++i) {
      const int further = offset(first_token + i);
      residual_[i] = ptx::ld_global_if(further < count, later(first, further));
    }
  }

  template <class T>
  __device__ __forceinline__ void add_residual(Sums& sums) {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (!kLoadsEarly && i % kResiduals == 0) load_residual(i);
      const float2 pair = unpack_pair(__byte_perm(residual_[i % kResiduals], 0, pair_order()),
                                      std::is_same_v<T, bfloat16>);
      sums[index(i)] += pair.x, sums[index(i) + 2] += pair.y;
    }
  }

  template <class T>
  __device__ __forceinline__ void store_pairs(const Sums& sums) const {
    uint32_t* first = first_pair(static_cast<uint32_t*>(out().data));
    const int count = tokens(row_);
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const uint32_t pair = pack_pair<T>(sums[index(i)], sums[index(i) + 2]);
      ptx::st_global_if(offset(i) < count, later(first, offset(i)),
                        __byte_perm(pair, 0, pair_order()));
    }
  }

  // A lane has one row, and trades with the lane that has its neighbour. The one with the odd row
  // then stores the second of each two tokens.
  template <class T>
  __device__ __forceinline__ void store_gated(const Sums& sums) const {
    constexpr int kNeighbour = 5 * 4;
    const uint32_t odd = row_ % 2;
    uint32_t* first = later(first_pair(static_cast<uint32_t*>(out().data)), odd);
    const int count = tokens(row_) - int(odd);
#pragma unroll
    for (int i = 0; i < kTokens; i += 2) {
      const uint32_t own = pack_pair<T>(sums[index(i)], sums[index(i + 1)]);
      const uint32_t other = __shfl_xor_sync(kWholeWarp, own, kNeighbour);
      ptx::st_global_if(offset(i) < count, later(first, offset(i)),
                        __byte_perm(own, other, odd ? 0x3276 : 0x5410));
    }
  }

  // The loop turns the registers, so that one copy of its body serves all the tokens.
  __device__ __forceinline__ void store_singly(Sums& sums) const {
    constexpr int kAtOnce = C::kOwnWidth < 16 ? 4 : 8;
    const Matrices out = this->out();
#pragma unroll 1
    for (int first = 0; first < min(end_token_ - int(token_), C::kOwnWidth); first += 2 * kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint32_t which = i / 2 % 2, row = row_ ^ which, further = first + i / 4 * 8 + i % 2;
        if (int(further) >= tokens(row) || (which && layer_.gated())) continue;
        const uint32_t down = product_.weights_first ? row : token_ + further,
                       across = product_.weights_first ? token_ + further : row;
        const int64_t place = (int64_t(batch_) * out.rows + down) * out.columns + across;
        if (layer_.residual) sums[i] += load_wide(layer_.residual, out.element, place);
        with_wide_type(out.element, [&](auto value) {
          using T = decltype(value);
          static_cast<T*>(out.data)[place] = T(sums[i]);
        });
      }
#pragma unroll
      for (int i = kAtOnce; i < C::kOwnWidth / 2; ++i) sums[i - kAtOnce] = sums[i];
    }
  }

  const WeightProduct& product_;
  const Layer& layer_;
  const int batch_, group_;
  const int part_;
  const uint32_t row_;  // The first of the lane's rows.
  const uint32_t token_;
  const int end_token_;
  float scales_[2];
  uint32_t residual_[kResiduals] = {};
};

}  // namespace jaxmma::sm90::stream
