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

// Where the sums of a CTA's tile go.
struct TileTarget {
  const Destination* destination;
  Origin origin;

  template <class Shape, class Place>
  CUTLASS_HOST_DEVICE TileTarget(const Destination& all, Shape shape, Place place)
      : destination(&all),
        origin{int(cute::get<3>(place)), uint32_t(cute::get<0>(place)) * int(cute::get<0>(shape)),
               uint32_t(cute::get<1>(place)) * int(cute::get<1>(shape))} {}

  // A grouped GEMM has the group in place of the batch.
  template <class Shape, class Place>
  CUTLASS_HOST_DEVICE TileTarget(const Gemm* list, Shape shape, Place place)
      : TileTarget(list[cute::get<3>(place)].destination, shape, place) {
    origin.batch = 0;
  }

  // A fragment is neighbouring columns of one row, as .ci/sm100_host.cc checks.
  template <int kCount, class Coordinate, class Sums>
  CUTLASS_DEVICE void finish(Coordinate first, const Sums& sums) const {
    RowSums<kCount> row{
        {origin.batch, origin.row + cute::get<0>(first), origin.column + cute::get<1>(first)}, {}};
#pragma unroll
    for (int i = 0; i < kCount; ++i) row.values[i] = sums[i];
    row.finish(*destination);
    __syncwarp();  // Lanes past the last row left early, and the next load needs them all.
  }

  // Or else it is this lane's share of `WarpSums`, which is checked there too.
  template <class Coordinate, class Sums>
  CUTLASS_DEVICE void finish_square(Coordinate first, const Sums& sums) const {
    constexpr int kPerBand = WarpSums::kPerBand;
    WarpSums square;
#pragma unroll
    for (int i = 0; i < WarpSums::kBands * kPerBand; ++i) {
      square.values[i / kPerBand][i % kPerBand] = sums[i];
    }
    sm100::finish_square(square, *destination,
                         {origin.batch, origin.row + cute::get<0>(first) - WarpSums::row(0, 0),
                          origin.column + cute::get<1>(first) - WarpSums::column(0)});
    __syncwarp();
  }
};

// A node of CUTLASS's epilogue visitor tree, and the whole of that tree. `Target` is a Destination,
// or a list of Gemms.
template <class Target>
struct StoreVisitor {
  struct SharedStorage {};
  using Arguments = Target;
  using Params = Target;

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

  CUTLASS_HOST_DEVICE StoreVisitor(const Params& params, const SharedStorage&) : target(&params) {}

  CUTLASS_DEVICE bool is_C_load_needed() const { return false; }

  template <class Coordinates>
  struct Callbacks : cutlass::epilogue::fusion::EmptyConsumerStoreCallbacks {
    TileTarget tile;
    Coordinates coordinates;

    template <int kCount>
    CUTLASS_DEVICE cutlass::Array<float, kCount> visit(const cutlass::Array<float, kCount>& sums,
                                                       int fragment, int down, int across) {
      const auto first = coordinates(cute::_, cute::_, cute::_, down, across)(fragment * kCount);
      tile.finish<kCount>(first, sums);
      return {};
    }
  };

  template <bool kReferenceSource, class Context>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(const Context& context) {
    static_assert(!kReferenceSource);
    const auto shape = context.tile_shape_mnk;
    const TileTarget tile(*target, shape, context.tile_coord_mnkl);
    auto coordinates =
        thread_coordinates(shape, context.epi_tile, context.tiled_copy, context.thread_idx);
    return Callbacks<decltype(coordinates)>{{}, tile, coordinates};
  }

  const Target* target;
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

// Block FP8's sums come in registers, where CUTLASS's direct store visits nothing. There is no
// tensor memory left to release, and that store moves neither pipeline.
//
// The main loop keeps a scale in a register for each row and each block of columns that a thread
// holds. With blocks of one column, a whole row would take 128 of them. So `kSquares` loads tensor
// memory in the shape that gives a thread four rows of 32 columns.
template <class Base, bool kSquares>
struct RegisterStores : Base {
  using Base::Base;
  using CopyOpT2R =
      std::conditional_t<kSquares, cute::SM100_TMEM_LOAD_16dp256b4x, typename Base::CopyOpT2R>;

  template <class Loads, class LoadState, class Stores, class StoreState, class Shape,
            class CtaTile, class Place, class MmaTile, class Mma, class Sums, class Shared,
            class Map, class Copy>
  CUTLASS_DEVICE auto store(Loads, LoadState load_state, Stores, StoreState store_state, Shape,
                            CtaTile shape, Place place, MmaTile, Mma, Sums& sums, Shared&, Map,
                            Copy copy) {
    using cute::_;
    using Part = typename Base::EpilogueTile;
    constexpr int kCount = cute::size(Part{}) / Base::ThreadCount;
    const TileTarget tile(this->params.thread, shape, place);
    const auto coordinates =
        thread_coordinates(shape, Part{}, copy, threadIdx.x % Base::ThreadCount);
    static_assert(decltype(cute::size<3>(sums))::value == 1);
    cute::for_each(cute::make_seq<decltype(cute::size<4>(sums))::value>{}, [&](auto across) {
      const auto first = coordinates(_, _, _, 0, across)(0);
      if constexpr (kSquares) {
        tile.finish_square(first, sums(_, _, _, 0, across));
      } else {
        tile.finish<kCount>(first, sums(_, _, _, 0, across));
      }
    });
    return cute::make_tuple(load_state, store_state);
  }
};

template <class Tile, class Cluster, class Part, class Schedule, class Target>
using DirectStores = typename cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm100, cutlass::arch::OpClassBlockScaledTensorOp, Tile, Cluster, Part, float,
    float, void, cutlass::layout::RowMajor, 4, float, cutlass::layout::RowMajor, 4, Schedule,
    StoreVisitor<Target>>::CollectiveOp;

template <class Tile, class Cluster, class Part>
using ListStores = DirectStores<Tile, Cluster, Part,
                                cutlass::epilogue::PtrArrayNoSmemWarpSpecialized2Sm, const Gemm*>;

using AnyPart = cutlass::epilogue::collective::EpilogueTileAuto;

template <class Tile, class Cluster>
using Epilogue = VisitorStores<
    DirectStores<Tile, Cluster, AnyPart, cutlass::epilogue::NoSmemWarpSpecialized2Sm, Destination>>;

template <class Tile, class Cluster>
using GroupedEpilogue = VisitorStores<ListStores<Tile, Cluster, AnyPart>>;

// Each part passes through registers, beside all the sums.
template <class Tile, class Cluster, bool kSquares>
using PromotedEpilogue =
    RegisterStores<ListStores<Tile, Cluster, cute::Shape<cute::_128, cute::_32>>, kSquares>;

}  // namespace jaxmma::sm100
