// CUTLASS's grouped GEMM for each Kind, and the arguments that it gets.
#pragma once

#include "cuda/sm100/gemm/config.cuh"
#include "cuda/sm100/gemm_list.h"
#include "cutlass/gemm/group_array_problem_shape.hpp"

namespace jaxmma::sm100 {

using GroupShape = cute::Shape<int, int, int>;
using Pair = cute::Shape<cute::_2, cute::_1, cute::_1>;

template <class Stores>
using StagesBeside =
    cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Stores::SharedStorage)>;

// The block-scaled kinds have the tile of their dense GEMM.
template <Kind kKind>
struct GroupedCollectives {
  using Dense = Config<kKind>;
  using Stores = GroupedEpilogue<typename Dense::Tile, Pair>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassBlockScaledTensorOp, typename Dense::Type,
      cutlass::layout::RowMajor*, Dense::kAlignment, typename Dense::Type,
      cutlass::layout::ColumnMajor*, Dense::kAlignment, float, typename Dense::Tile, Pair,
      StagesBeside<Stores>, typename Operands<kKind>::GroupedSchedule>::CollectiveOp;
  using Scales = typename Mainloop::Sm1xxBlkScaledConfig;

  static_assert(Mainloop::SFVecSize == block_length(kKind));

  // The length of K that this many of `Prepared::scale_pitch` cover.
  static constexpr int kPitchUnit = block_length(kKind) * ScaleTiles::kColumns;
};

// Each 128 of K leaves tensor memory, and is scaled and added in registers. So a pair of CTAs
// computes only 256 x 128 outputs.
template <int kRhsBlockRows>
struct BlockFp8Collectives {
  using Type = cutlass::type_erased_dynamic_float8_t;
  using Tile = cute::Shape<cute::_256, cute::_128, cute::_128>;
  using Scales =
      cutlass::detail::Sm100BlockwiseScaleConfig<1, kRhsBlockRows, kSquareBlock,
                                                 cute::UMMA::Major::K, cute::UMMA::Major::K>;
  using Stores = PromotedEpilogue<Tile, Pair, kRhsBlockRows == 1>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassTensorOp, Type,
      cute::tuple<cutlass::layout::RowMajor*, typename Scales::LayoutSFA*>, 16, Type,
      cute::tuple<cutlass::layout::ColumnMajor*, typename Scales::LayoutSFB*>, 16, float, Tile,
      Pair, StagesBeside<Stores>,
      cutlass::gemm::KernelPtrArrayTmaWarpSpecializedBlockwise2SmSm100>::CollectiveOp;

  static constexpr int kPitchUnit = kSquareBlock;
};

template <>
struct GroupedCollectives<Kind::kBlockFp8> : BlockFp8Collectives<kSquareBlock> {};

template <>
struct GroupedCollectives<Kind::kRowBlockFp8> : BlockFp8Collectives<1> {};

template <>
struct GroupedCollectives<Kind::kBfloat16> {
  using Type = cutlass::bfloat16_t;
  using Tile = cute::Shape<cute::_256, cute::_256, cute::_64>;
  using Stores = GroupedEpilogue<Tile, Pair>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassTensorOp, Type, cutlass::layout::RowMajor*, 8,
      Type, cutlass::layout::ColumnMajor*, 8, float, Tile, Pair, StagesBeside<Stores>,
      cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmSm100>::CollectiveOp;
};

template <Kind kKind>
using GroupedKernel =
    cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<GroupShape>,
                                         typename GroupedCollectives<kKind>::Mainloop,
                                         typename GroupedCollectives<kKind>::Stores>;

// The arrays that CUTLASS reads, each with an entry for each group. They follow the list.
template <Kind kKind>
struct GroupArrays {
  using Collectives = GroupedCollectives<kKind>;

  typename Collectives::Mainloop::Arguments loads;
  GroupShape* shapes;
  float** outputs;  // Null pointers. The epilogue reads them, but stores by the list.
  uint8_t* end;

  explicit GroupArrays(const GemmList& list)
      : end(reinterpret_cast<uint8_t*>(list.gemms() + list.count)) {
    auto place = [&](auto*& array) {
      static_assert(alignof(decltype(*array)) <= 8 && sizeof(Gemm) % 8 == 0);
      array = reinterpret_cast<decltype(+array)>(end);
      end += ceil_div(sizeof *array, 8) * 8 * list.count;
    };
    place(loads.ptr_A), place(loads.dA), place(loads.ptr_B), place(loads.dB);
    if constexpr (kKind != Kind::kBfloat16) {
      place(loads.ptr_SFA), place(loads.layout_SFA), place(loads.ptr_SFB), place(loads.layout_SFB);
    }
    place(shapes), place(outputs);
    if constexpr (Collectives::Mainloop::IsRuntimeDataType) {
      loads.runtime_data_type_a = fp8_format(list.whole.lhs.element);
      loads.runtime_data_type_b = fp8_format(list.whole.rhs.element);
    }
  }

  CUTLASS_HOST_DEVICE void fill(int index, const Gemm& gemm) const {
    const Matrices& out = gemm.destination.product.out;
    shapes[index] = {out.rows, out.columns, gemm.k};
    outputs[index] = nullptr;
    point(loads.ptr_A[index], gemm.lhs.data);
    point(loads.ptr_B[index], gemm.rhs.data);
    loads.dA[index] = {gemm.lhs.row_bytes * 8 / element_bits(kKind), {}, {}};
    loads.dB[index] = {gemm.rhs.row_bytes * 8 / element_bits(kKind), {}, {}};
    if constexpr (kKind != Kind::kBfloat16) fill_scales(index, gemm);
  }

 private:
  template <class Pointer>
  CUTLASS_HOST_DEVICE static void point(Pointer& pointer, const uint8_t* address) {
    pointer = reinterpret_cast<Pointer>(address);
  }

  // A group's scales have its own shape, and the strides of the array that they are part of.
  CUTLASS_HOST_DEVICE void fill_scales(int index, const Gemm& gemm) const {
    using Scales = typename Collectives::Scales;
    const Matrices& out = gemm.destination.product.out;
    const auto own = cute::make_shape(out.rows, out.columns, gemm.k, 1);
    const auto pitched =
        cute::make_shape(out.rows, out.columns, gemm.lhs.scale_pitch * Collectives::kPitchUnit, 1);
    point(loads.ptr_SFA[index], gemm.lhs.scales);
    point(loads.ptr_SFB[index], gemm.rhs.scales);
    loads.layout_SFA[index] = {Scales::tile_atom_to_shape_SFA(own).shape(),
                               Scales::tile_atom_to_shape_SFA(pitched).stride()};
    loads.layout_SFB[index] = {Scales::tile_atom_to_shape_SFB(own).shape(),
                               Scales::tile_atom_to_shape_SFB(pitched).stride()};
  }
};

template <Kind kKind>
typename GroupedKernel<kKind>::Arguments arguments_for(const GemmList& list,
                                                       const GroupArrays<kKind>& arrays, int sms) {
  typename GroupedKernel<kKind>::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
  arguments.problem_shape = {list.count, arrays.shapes, nullptr};
  arguments.mainloop = arrays.loads;
  arguments.epilogue.thread = list.gemms();
  arguments.epilogue.ptr_D = arrays.outputs;
  arguments.hw_info.sm_count = sms;
  return arguments;
}

// The kernel gives these maps each group's address and sizes, so any of them may be small.
template <Kind kKind, class Loads>
bool mend_grouped_maps(Loads& loads) {
  const bool elements = mend_map(loads.tma_load_a, 0) && mend_map(loads.tma_load_b, 0);
  if constexpr (!has_tiled_scales(kKind)) {
    return elements;
  } else {
    return elements && mend_map(loads.tma_load_sfa, 0) && mend_map(loads.tma_load_sfb, 0);
  }
}

}  // namespace jaxmma::sm100
