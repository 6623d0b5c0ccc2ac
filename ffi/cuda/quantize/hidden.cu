// Computes an MLP's hidden layer from its two halves, or the halves' gradients from its cotangent,
// and quantizes that along both axes. The 16-bit values exist only in shared memory.
#include "cuda/epilogue/activation.cuh"
#include "cuda/quantize/square_tile.cuh"

namespace jaxmma {
namespace {

constexpr int kVector = kPerVector<bfloat16>;

struct Arguments {
  BothAxes outputs[2];
  Hidden hidden;
  Groups groups;
};

// The hidden layer is activation(gate) * up, and the gradient of up is activation(gate) times the
// cotangent. The gradient of the gate alone needs all three arrays.
template <bool kGateGradient, class Function>
__device__ __forceinline__ void fill(StagedTile<bfloat16>& staged, const BothAxesTile& tile,
                                     const Hidden& hidden, Function activation) {
  constexpr int kArrays = 2 + kGateGradient;
  const void* arrays[] = {tile.input.data, hidden.cotangent ? hidden.cotangent : hidden.up,
                          hidden.up};
  staged.compute<kArrays>(tile.input, tile.place, arrays, [&](const uint4(&vectors)[kArrays]) {
    float values[kArrays][kVector];
#pragma unroll
    for (int i = 0; i < kArrays; ++i) unpack_vector<bfloat16>(vectors[i], values[i]);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      float& value = values[0][i];
      if constexpr (kGateGradient) {
        value = activation.derivative(value) * (values[1][i] * values[2][i]);
      } else {
        value = activation(value) * values[1][i];
      }
    }
    return pack_vector<bfloat16>(values[0]);
  });
}

// Neighbouring CTAs make the two gradients of one tile, so that the second finds it in L2.
__global__ void __launch_bounds__(kStagedThreads, 3)
    hidden_kernel(const __grid_constant__ Arguments arguments) {
  auto& shared = shared_storage<QuantizeStorage<bfloat16>>();
  const Hidden& hidden = arguments.hidden;
  const uint32_t backward = hidden.cotangent != nullptr, output = blockIdx.x & backward;
  const BothAxesTile tile(arguments.outputs[0].input, arguments.groups, blockIdx.x >> backward);
  with_activation(hidden.activation, [&](auto activation) {
    backward&& output == 0 ? fill<true>(shared.tile, tile, hidden, activation)
                           : fill<false>(shared.tile, tile, hidden, activation);
  });
  tile.for_each_axis<false>(
      arguments.outputs[output], shared.tile,
      [&](const Quantization& q, const StagedPlace& place, Owner owner, auto read) {
        with_format(q.tag, [&](auto format) {
          using Format = decltype(format);
          if constexpr (!Format::kHasTensorScale)
            quantize_chunks<Format, false>(q, place, owner.rows, read,
                                           shared.per_warp[q.transposed], 1);
        });
      });
}

// A row of a thread's square: of the hidden layer, or of the gate's gradient and up's.
template <bool kBackward>
__device__ __forceinline__ uint4 compute_row(const uint4* vectors, SmoothActivation activation,
                                             uint4& up_gradient) {
  float gate[kVector], up[kVector], cotangent[kVector];
  unpack_vector<bfloat16>(vectors[0], gate);
  unpack_vector<bfloat16>(vectors[1], up);
  if constexpr (kBackward) unpack_vector<bfloat16>(vectors[2], cotangent);
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const float activated = activation(gate[i]);
    if constexpr (kBackward) {
      gate[i] = activation.derivative(gate[i]) * (cotangent[i] * up[i]);
      up[i] = activated * cotangent[i];
    } else {
      gate[i] = activated * up[i];
    }
  }
  if constexpr (kBackward) up_gradient = pack_vector<bfloat16>(up);
  return pack_vector<bfloat16>(gate);
}

struct BackwardStorage : SquareTile::Storage {
  uint4 up_gradient[SquareTile::kSide][kStagedThreads];
};

// For SiLU and GELU. One CTA makes both gradients of a tile.
template <bool kBackward>
__global__ void __launch_bounds__(kStagedThreads, kBackward ? 2 : 3)
    hidden_e4m3_kernel(const __grid_constant__ Arguments arguments) {
  constexpr int kSide = SquareTile::kSide, kArrays = 2 + kBackward;
  auto& shared = shared_storage<BackwardStorage>();  // Only the backward pass has all of it.
  const Hidden& hidden = arguments.hidden;
  const BothAxesTile place(arguments.outputs[0].input, arguments.groups, blockIdx.x);
  const SquareTile tile(place, shared);
  const void* arrays[] = {place.input.data, hidden.up, hidden.cotangent};
  uint4 loaded[kSide][kArrays];
#pragma unroll
  for (int i = 0; i < kSide * kArrays; ++i)
    loaded[i / kArrays][i % kArrays] = tile.load(arrays[i % kArrays], i / kArrays);
  __syncthreads();  // Or the compiler puts most of the loads off, and fewer are in flight.
  const SmoothActivation activation(hidden.activation == Activation::kGelu);
  SquareTile::Square square;
#pragma unroll
  for (int i = 0; i < kSide; ++i)
    square[i] = compute_row<kBackward>(loaded[i], activation, shared.up_gradient[i][threadIdx.x]);
  tile.quantize(arguments.outputs[0], square);
  if constexpr (kBackward) {
#pragma unroll
    for (int i = 0; i < kSide; ++i) square[i] = shared.up_gradient[i][threadIdx.x];
    tile.quantize(arguments.outputs[1], square);
  }
}

}  // namespace

cudaError_t launch_quantize_hidden(const BothAxes (&outputs)[2], Hidden hidden,
                                   const Groups& groups, cudaStream_t stream) {
  const Arguments arguments{{outputs[0], outputs[1]}, hidden, groups};
  const bool backward = hidden.cotangent != nullptr;
  const int64_t tiles = BothAxesTile::count(outputs[0].input, groups);
  const bool smooth =
      hidden.activation == Activation::kSilu || hidden.activation == Activation::kGelu;
  if (smooth && SquareTile::serves(outputs[0]) && SquareTile::serves(outputs[backward])) {
    const Grid grid{tiles, kStagedThreads,
                    int(backward ? sizeof(BackwardStorage) : sizeof(SquareTile::Storage))};
    return backward ? launch<hidden_e4m3_kernel<true>>(grid, stream, arguments)
                    : launch<hidden_e4m3_kernel<false>>(grid, stream, arguments);
  }
  const Grid grid{tiles << backward, kStagedThreads, sizeof(QuantizeStorage<bfloat16>)};
  return launch<hidden_kernel>(grid, stream, arguments);
}

}  // namespace jaxmma
