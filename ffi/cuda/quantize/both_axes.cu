// Quantizes a training tensor along both of its axes from one read, each after its own Hadamard
// transform. NVFP4 reads it once before, for the largest magnitudes after those transforms.
#include "cuda/quantize/square_tile.cuh"

namespace jaxmma {
namespace {

struct Arguments {
  BothAxes both;
  Groups groups;
};

// Reads the CTA's tile as it is.
template <class T, class Function>
__device__ __forceinline__ void for_each_axis(const Arguments& arguments,
                                              QuantizeStorage<T>& shared, Function function) {
  const BothAxesTile tile(arguments.both.input, arguments.groups, blockIdx.x);
  shared.tile.request(tile.input, tile.place);
  shared.tile.wait();
  tile.for_each_axis(arguments.both, shared.tile, function);
}

template <class Read>
__device__ __forceinline__ float largest_finite(Read read) {
  Amax maximum;
#pragma unroll 1
  for (int i = 0; i < kChunksPerThread; ++i) {
    float values[kChunk];
    read(i, values);
    if (const float largest = largest_magnitude(values); isfinite(largest)) {
      maximum.add(largest);
    } else {
#pragma unroll
      for (float value : values) maximum.add(value);
    }
  }
  return from_bits(maximum.bits(true));
}

template <class T>
__global__ void __launch_bounds__(kStagedThreads)
    both_axes_amax_kernel(const __grid_constant__ Arguments arguments) {
  auto& shared = shared_storage<QuantizeStorage<T>>();
  float untransformed = -1;  // The same along both axes.
  for_each_axis(
      arguments, shared, [&](const Quantization& q, const StagedPlace&, Owner owner, auto read) {
        const bool transforms = arguments.both.hadamards[q.transposed].size != 1;
        float largest = untransformed;
        if (transforms || largest < 0)
          largest =
              cta_maximum<kStagedThreads>(largest_finite(read), shared.per_warp[q.transposed]);
        if (!transforms) untransformed = largest;
        if (threadIdx.x == 0) atomicMax(q.amax + owner.matrix, to_bits(largest));
      });
}

template <class T>
__global__ void __launch_bounds__(kStagedThreads, sizeof(T) == 2 ? 4 : 3)
    both_axes_kernel(const __grid_constant__ Arguments arguments) {
  auto& shared = shared_storage<QuantizeStorage<T>>();
  for_each_axis(arguments, shared,
                [&](const Quantization& q, const StagedPlace& place, Owner owner, auto read) {
                  quantize_tile(q, place, owner, read, shared.per_warp[q.transposed],
                                load_tensor_statistic(q, owner.matrix));
                });
  if (blockIdx.x != 0) return;
  for (const Quantization& q : arguments.both.quantizations) {
    for (int group = threadIdx.x; q.amax && group < arguments.groups.count; group += kStagedThreads)
      q.tensor_scale[group] = nvfp4_tensor_scale(load_tensor_statistic(q, group));
  }
}

__global__ void __launch_bounds__(kStagedThreads, 4)
    both_axes_e4m3_kernel(const __grid_constant__ Arguments arguments) {
  const BothAxesTile place(arguments.both.input, arguments.groups, blockIdx.x);
  const SquareTile tile(place, shared_storage<SquareTile::Storage>());
  SquareTile::Square square;
#pragma unroll
  for (int i = 0; i < SquareTile::kSide; ++i) square[i] = tile.load(place.input.data, i);
  tile.quantize(arguments.both, square);
}

template <class T>
cudaError_t launch_typed(const BothAxes& both, const Groups& groups, cudaStream_t stream) {
  const Arguments arguments{both, groups};
  const Grid grid{BothAxesTile::count(both.input, groups), kStagedThreads,
                  sizeof(QuantizeStorage<T>)};
  bool measures = false;
  for (const Quantization& q : both.quantizations) {
    if (q.amax) JAXMMA_TRY(launch_clear(q.amax, groups ? groups.count : both.input.batch, stream));
    measures |= q.amax != nullptr;
  }
  if (measures) JAXMMA_TRY(launch<both_axes_amax_kernel<T>>(grid, stream, arguments));
  return launch<both_axes_kernel<T>>(grid, stream, arguments);
}

}  // namespace

cudaError_t launch_quantize_both_axes(const BothAxes& both, const Groups& groups,
                                      cudaStream_t stream) {
  if (SquareTile::serves(both)) {
    const Grid grid{BothAxesTile::count(both.input, groups), kStagedThreads,
                    sizeof(SquareTile::Storage)};
    return launch<both_axes_e4m3_kernel>(grid, stream, Arguments{both, groups});
  }
  return both.input.element == Element::kBfloat16 ? launch_typed<bfloat16>(both, groups, stream)
                                                  : launch_typed<float>(both, groups, stream);
}

}  // namespace jaxmma
