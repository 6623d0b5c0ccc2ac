// CUTLASS's direct-store epilogue, with `RowSums` in place of its store. The output's type and
// alignment are then known only at run time, so one instantiation serves them all. All waiting for
// and releasing of tensor memory stays CUTLASS's.
#pragma once

#include "cuda/sm100/finish.cuh"
#include "cutlass/epilogue/collective/collective_builder.hpp"

namespace jaxmma::sm100 {

// The coordinates in a block's tile of a thread's sums, as (value, 1, 1, tile down, tile across).
template <class Tile, class EpilogueTile, class TiledCopy>
CUTLASS_HOST_DEVICE auto thread_coordinates(Tile tile, EpilogueTile part, TiledCopy copy,
                                            int thread) {
  const auto coordinates = cute::make_identity_tensor(cute::take<0, 2>(tile));
  return copy.get_slice(thread).partition_D(cute::flat_divide(coordinates, part));
}

// A node of CUTLASS's epilogue visitor tree, and the whole of that tree.
struct StoreVisitor {
  struct SharedStorage {};
  using Arguments = Destination;
  using Params = Destination;

  template <class Shape>
  static constexpr Params to_underlying_arguments(const Shape&, const Arguments& arguments, void*) {
    return arguments;
  }
  template <class Shape>
  static bool can_implement(const Shape&, const Arguments&) {
    return true;
  }
  template <class Shape>
  static size_t get_workspace_size(const Shape&, const Arguments&) {
    return 0;
  }
  template <class... Unused>
  static cutlass::Status initialize_workspace(const Unused&...) {
    return cutlass::Status::kSuccess;
  }

  CUTLASS_HOST_DEVICE StoreVisitor(const Params& params, const SharedStorage&)
      : destination(&params) {}

  CUTLASS_DEVICE bool is_C_load_needed() const { return false; }

  template <class Coordinates>
  struct Callbacks : cutlass::epilogue::fusion::EmptyConsumerStoreCallbacks {
    const Destination* destination;
    Origin tile;
    Coordinates coordinates;

    // A fragment is neighbouring columns of one row, as .ci/sm100_host.cc checks.
    template <int kCount>
    CUTLASS_DEVICE cutlass::Array<float, kCount> visit(const cutlass::Array<float, kCount>& sums,
                                                       int fragment, int down, int across) {
      const auto first = coordinates(cute::_, cute::_, cute::_, down, across)(fragment * kCount);
      RowSums<kCount> row{
          {tile.batch, tile.row + cute::get<0>(first), tile.column + cute::get<1>(first)}, {}};
#pragma unroll
      for (int i = 0; i < kCount; ++i) row.values[i] = sums[i];
      row.finish(*destination);
      __syncwarp();  // Lanes past the last row left early, and the next load needs them all.
      return {};
    }
  };

  template <bool kReferenceSource, class Context>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(const Context& context) {
    static_assert(!kReferenceSource);
    using cute::get;
    const auto shape = context.tile_shape_mnk;
    const auto place = context.tile_coord_mnkl;
    const Origin tile{int(get<3>(place)), uint32_t(get<0>(place)) * int(get<0>(shape)),
                      uint32_t(get<1>(place)) * int(get<1>(shape))};
    auto coordinates =
        thread_coordinates(shape, context.epi_tile, context.tiled_copy, context.thread_idx);
    return Callbacks<decltype(coordinates)>{{}, destination, tile, coordinates};
  }

  const Destination* destination;
};

// Shows the epilogue an output without rows or columns, so that it stores nothing itself.
template <class Base>
struct VisitorStores : Base {
  using Base::Base;

  template <bool kReuseTmem = false, class Loads, class LoadState, class Stores, class StoreState,
            class Sums, class SumState, class Shape, class... Rest>
  CUTLASS_DEVICE auto store(Loads loads, LoadState load_state, Stores stores,
                            StoreState store_state, Sums sums, SumState sum_state, Shape shape,
                            Rest&&... rest) {
    const auto empty = cute::make_shape(0, 0, cute::get<2>(shape), cute::get<3>(shape));
    return Base::template store<kReuseTmem>(loads, load_state, stores, store_state, sums, sum_state,
                                            empty, rest...);
  }
};

template <class Tile, class Cluster>
using Epilogue = VisitorStores<typename cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm100, cutlass::arch::OpClassBlockScaledTensorOp, Tile, Cluster,
    cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, cutlass::layout::RowMajor,
    4, float, cutlass::layout::RowMajor, 4, cutlass::epilogue::NoSmemWarpSpecialized2Sm,
    StoreVisitor>::CollectiveOp>;

}  // namespace jaxmma::sm100
