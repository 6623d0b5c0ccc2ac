// A tile of wide values in shared memory. It moves to and from global memory in whole lines,
// and threads read or write it in chunks along K, whichever axis that is.
#pragma once

#include "cuda/common/chunk.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/ptx/copy.cuh"

namespace jaxmma {

constexpr int kStagedSize = kLongestBlock;  // Rows and elements of K.
constexpr int kStagedThreads = 256;
constexpr int kStagedWarpRows = 16;
constexpr int kChunksPerThread = 4;

// One CTA's tile, and a thread's chunks in it: a warp takes 16 rows, four at a time.
struct StagedPlace {
  int batch;
  int first_row;
  int first_k;

  // K runs fastest, so that the CTAs that share a row's scale bytes run together.
  __device__ StagedPlace(int rows, int k, uint32_t number = blockIdx.x) {
    const uint32_t across = ceil_div(k, kStagedSize), down = ceil_div(rows, kStagedSize);
    const uint32_t band = number / across;
    batch = band / down;
    first_row = (band - batch * down) * kStagedSize;
    first_k = (number - band * across) * kStagedSize;
  }

  template <bool kTransposed>
  __device__ StagedPlace transposed_if() const {
    StagedPlace other = *this;
    if (kTransposed) other.first_row = first_k, other.first_k = first_row;
    return other;
  }

  static int64_t count(const Matrices& matrices) {
    return matrices.batch * ceil_div(matrices.rows, kStagedSize) *
           ceil_div(matrices.columns, kStagedSize);
  }

  __device__ static int chunk() { return threadIdx.x % 8; }

  // An i below 0 or above 3 gives a row of another warp.
  __device__ static int local_row(int i) {
    return threadIdx.x / 32 * kStagedWarpRows + i * 4 + threadIdx.x % 32 / 8;
  }
  __device__ int row(int i) const { return first_row + local_row(i); }
  __device__ int k() const { return first_k + chunk() * kChunk; }
};

template <class T>
class StagedTile {
 public:
  // The place is in the array's own axis order. Elements past an edge become zeros.
  __device__ void request(const Matrices& source, const StagedPlace& place) {
    visit(
        source, place,
        [](uint4& staged, const T* global, bool valid) {
          ptx::cp_async<16>(&staged, global, valid);
        },
        [](T& staged, const T* global, bool valid) { staged = valid ? *global : T(0.0f); });
    ptx::cp_async_commit_group();
  }

  __device__ void wait() {
    ptx::cp_async_wait_group<0>();
    __syncthreads();
  }

  // Fills the tile with `combine` of the vectors at each place of some arrays. They are shaped like
  // `shape`, whose rows are whole vectors, and count as zeros past its edges.
  template <int kArrays, class Combine>
  __device__ __forceinline__ void compute(const Matrices& shape, const StagedPlace& place,
                                          const void* const* arrays, Combine combine) {
    constexpr int kLinesPerPass = kStagedThreads / kVectorsPerLine, kInFlight = 4;
    const int index = threadIdx.x % kVectorsPerLine, column = place.first_k + index * kVector;
    const int lines = column < shape.columns ? shape.rows - place.first_row : 0;
    const int64_t corner =
        (int64_t(place.batch) * shape.rows + place.first_row) * shape.columns + column;
#pragma unroll 1
    for (int top = threadIdx.x / kVectorsPerLine; top < kStagedSize;
         top += kInFlight * kLinesPerPass) {
      uint4 loaded[kInFlight][kArrays];
#pragma unroll
      for (int i = 0; i < kInFlight * kArrays; ++i) {
        const int line = top + i / kArrays * kLinesPerPass;
        const T* source =
            static_cast<const T*>(arrays[i % kArrays]) + corner + int64_t(line) * shape.columns;
        loaded[i / kArrays][i % kArrays] =
            line < lines ? *reinterpret_cast<const uint4*>(source) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        vector(top + i * kLinesPerPass, index) = combine(loaded[i]);
    }
    __syncthreads();
  }

  __device__ void drain(const Matrices& target, const StagedPlace& place) {
    __syncthreads();
    visit(
        target, place,
        [](uint4& staged, T* global, bool valid) {
          if (valid) *reinterpret_cast<uint4*>(global) = staged;
        },
        [](T& staged, T* global, bool valid) {
          if (valid) *global = staged;
        });
  }

  template <bool kTransposed>
  __device__ __forceinline__ void read(int row, int chunk, float* values) {
#pragma unroll
    for (int i = 0; i < kChunk; i += kTransposed ? 1 : kVector) {
      if constexpr (kTransposed) {
        values[i] = float(column_of(chunk, row)[i * kStagedSize]);
      } else {
        unpack_vector<T>(vector(row, (chunk * kChunk + i) / kVector), values + i);
      }
    }
  }

  template <bool kTransposed>
  __device__ __forceinline__ void write(int row, int chunk, const float* values) {
#pragma unroll
    for (int i = 0; i < kChunk; i += kTransposed ? 1 : kVector) {
      if constexpr (kTransposed) {
        column_of(chunk, row)[i * kStagedSize] = T(values[i]);
      } else {
        vector(row, (chunk * kChunk + i) / kVector) = pack_vector<T>(values + i);
      }
    }
  }

  // The swizzle puts a row's eight chunks in different banks, along either axis.
  __device__ __forceinline__ uint4& vector(uint32_t line, uint32_t index) {
    return vectors_[line][index ^ line / kChunk ^ index / 8];
  }

 private:
  static constexpr int kVector = kPerVector<T>;
  static constexpr int kVectorsPerLine = kStagedSize / kVector;

  __device__ __forceinline__ T& element(uint32_t line, uint32_t index) {
    return reinterpret_cast<T*>(&vector(line, index / kVector))[index % kVector];
  }

  // A transposed chunk lies in 16 lines that share a swizzle.
  __device__ __forceinline__ T* column_of(int chunk, int row) {
    return &element(chunk * kChunk, row);
  }

  template <class MoveVector, class MoveElement>
  __device__ __forceinline__ void visit(const Matrices& matrices, const StagedPlace& place,
                                        MoveVector move_vector, MoveElement move_element) {
    const int first_line = place.first_row;
    const int first_column = place.first_k;
    const int lines = matrices.rows - first_line, columns = matrices.columns - first_column;
    T* corner = matrices.row<T>(place.batch, first_line) + first_column;
    if (is_aligned(matrices.data, int64_t(matrices.columns) * sizeof(T))) {
      constexpr int kLinesPerPass = kStagedThreads / kVectorsPerLine;
      const int index = threadIdx.x % kVectorsPerLine, top = threadIdx.x / kVectorsPerLine;
      T* global = corner + int64_t(top) * matrices.columns + index * kVector;
#pragma unroll
      for (int line = 0; line < kStagedSize; line += kLinesPerPass) {
        move_vector(vector(top + line, index), global,
                    top + line < lines && index * kVector < columns);
        global += int64_t(kLinesPerPass) * matrices.columns;
      }
    } else {
      const int index = threadIdx.x % kStagedSize;
#pragma unroll 4
      for (int line = threadIdx.x / kStagedSize; line < kStagedSize;
           line += kStagedThreads / kStagedSize) {
        move_element(element(line, index), corner + int64_t(line) * matrices.columns + index,
                     line < lines && index < columns);
      }
    }
  }

  uint4 vectors_[kStagedSize][kVectorsPerLine];
};

// Calls `function` with a value of the matrices' type, and with `transposed` as a compile-time tag.
template <class Function>
cudaError_t with_staged_layout(const Matrices& matrices, bool transposed, Function function) {
  return with_wide_type(matrices.element, [&](auto value) {
    return transposed ? function(value, std::true_type{}) : function(value, std::false_type{});
  });
}

}  // namespace jaxmma
