// The warpgroup-wide tensor-core instruction (sm_90a).
#pragma once

#include "common/types.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace jaxmma::ptx {

// The axis that is contiguous in an operand. Only one of 16-bit values may be MN-major.
enum class Major { kK, kMn };

// Describes a 1024-byte aligned tile of 128-byte lines under the 128-byte swizzle. An MN-major tile
// is a series of squares of 64 x 64 values, in which each line is one place along K.
//
//   bits 63-62: swizzle = 1    45-32: stride of 8 lines / 16    29-16: stride of squares / 16
//         13-0: address / 16
template <Major kMajor>
class Descriptor {
 public:
  __device__ explicit Descriptor(const void* tile)
      : start_((shared_address(tile) & 0x3FFFF) / 16 | kSquareBytes / 16 << 16) {}

  __device__ Descriptor advanced(uint32_t bytes) const {
    Descriptor result = *this;
    result.start_ += bytes / 16;
    return result;
  }

  // The descriptor of the i-th 32 bytes of K.
  __device__ uint64_t slice(int i) const {
    uint64_t result;
    asm("mov.b64 %0, {%1, %2};"
        : "=l"(result)
        : "r"(start_ + kSliceBytes / 16 * i), "n"(1 << 30 | 1024 / 16));
    return result;
  }

 private:
  static constexpr int kSquareBytes = kMajor == Major::kMn ? 64 * 128 : 0;
  static constexpr int kSliceBytes = kMajor == Major::kMn ? 16 * 128 : 32;

  uint32_t start_;
};

using TileDescriptor = Descriptor<Major::kK>;

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of accumulators across the calls above.
template <int kCount>
__device__ __forceinline__ void pin(float (&d)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

// Keeps it from putting off the decoding of a register operand until after the fence.
__device__ __forceinline__ RegisterTile pinned(RegisterTile tile) {
#pragma unroll
  for (uint4& f : tile.fragments) asm volatile("" : "+r"(f.x), "+r"(f.y), "+r"(f.z), "+r"(f.w));
  return tile;
}

template <int kCount>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// An instruction of width N has N / 2 accumulators, which are its first operands.
#define JAXMMA_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define JAXMMA_NAMES_32 JAXMMA_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define JAXMMA_NAMES_64                                                           \
  JAXMMA_NAMES_32                                                                 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, " \
  "%31"
#define JAXMMA_NAMES_96 \
  JAXMMA_NAMES_64       \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define JAXMMA_NAMES_128 \
  JAXMMA_NAMES_96        \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define JAXMMA_NAMES_192                                                             \
  JAXMMA_NAMES_128                                                                   \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define JAXMMA_NAMES_256                                                                         \
  JAXMMA_NAMES_192                                                                               \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, " \
  "%127"
#define JAXMMA_BIND_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define JAXMMA_BIND_16(i) JAXMMA_BIND_8(i), JAXMMA_BIND_8(i + 4)
#define JAXMMA_BIND_32(i) JAXMMA_BIND_16(i), JAXMMA_BIND_16(i + 8)
#define JAXMMA_BIND_64(i) JAXMMA_BIND_32(i), JAXMMA_BIND_32(i + 16)
#define JAXMMA_BIND_96(i) JAXMMA_BIND_64(i), JAXMMA_BIND_32(i + 32)
#define JAXMMA_BIND_128(i) JAXMMA_BIND_64(i), JAXMMA_BIND_64(i + 32)
#define JAXMMA_BIND_192(i) JAXMMA_BIND_128(i), JAXMMA_BIND_64(i + 64)
#define JAXMMA_BIND_256(i) JAXMMA_BIND_128(i), JAXMMA_BIND_128(i + 64)

#define JAXMMA_WGMMA(N, TYPES, KEEP, OPERANDS, LAYOUTS, ...)                           \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " KEEP                                  \
               ", 0; wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" JAXMMA_NAMES_##N \
               "}, " OPERANDS ", p, 1, 1" LAYOUTS "; }"                                \
               : JAXMMA_BIND_##N(0)                                                    \
               : "r"(int(accumulate)), "l"(b), __VA_ARGS__)

#define JAXMMA_WGMMA_BY_TYPE(N, KEEP, OPERANDS, LAYOUTS, ...)                   \
  if constexpr (kA == Element::kBfloat16) {                                     \
    JAXMMA_WGMMA(N, "k16.f32.bf16.bf16", KEEP, OPERANDS, LAYOUTS, __VA_ARGS__); \
  } else if constexpr (kA == Element::kE4M3 && kB == Element::kE4M3) {          \
    JAXMMA_WGMMA(N, "k32.f32.e4m3.e4m3", KEEP, OPERANDS, "", __VA_ARGS__);      \
  } else if constexpr (kA == Element::kE4M3) {                                  \
    JAXMMA_WGMMA(N, "k32.f32.e4m3.e5m2", KEEP, OPERANDS, "", __VA_ARGS__);      \
  } else if constexpr (kB == Element::kE4M3) {                                  \
    JAXMMA_WGMMA(N, "k32.f32.e5m2.e4m3", KEEP, OPERANDS, "", __VA_ARGS__);      \
  } else {                                                                      \
    JAXMMA_WGMMA(N, "k32.f32.e5m2.e5m2", KEEP, OPERANDS, "", __VA_ARGS__);      \
  }

// d[64 x N] = a[64 x K] * b[N x K], plus d if `accumulate`, over 32 bytes of K. Operand a is a
// descriptor or a register fragment. The arguments after N number the operands that follow d.
#define JAXMMA_DEFINE_WGMMA(N, KEEP, B, A0, A1, A2, A3)                                            \
  template <Element kA, Element kB, Major kMajorA = Major::kK, Major kMajorB = Major::kK>          \
  __device__ __forceinline__ void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b,                 \
                                        bool accumulate) {                                         \
    JAXMMA_WGMMA_BY_TYPE(N, KEEP, A0 ", " B, ", " A1 ", " A2, "l"(a), "n"(int(kMajorA)),           \
                         "n"(int(kMajorB)))                                                        \
  }                                                                                                \
  template <Element kA, Element kB>                                                                \
  __device__ __forceinline__ void wgmma(float (&d)[N / 2], uint4 a, uint64_t b, bool accumulate) { \
    JAXMMA_WGMMA_BY_TYPE(N, KEEP, "{" A0 ", " A1 ", " A2 ", " A3 "}, " B, ", 0", "r"(a.x),         \
                         "r"(a.y), "r"(a.z), "r"(a.w))                                             \
  }

JAXMMA_DEFINE_WGMMA(16, "%8", "%9", "%10", "%11", "%12", "%13")
JAXMMA_DEFINE_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21")
JAXMMA_DEFINE_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37")
JAXMMA_DEFINE_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53")
JAXMMA_DEFINE_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69")
JAXMMA_DEFINE_WGMMA(192, "%96", "%97", "%98", "%99", "%100", "%101")
JAXMMA_DEFINE_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133")

// Issues and commits the instructions for kSlices times 32 bytes of K. Operand a is either kind of
// tile.
template <Element kA, Element kB, int kSlices = 4, int kCount, class Tile>
__device__ __forceinline__ void wgmma_tile(float (&d)[kCount], const Tile& a, TileDescriptor b,
                                           bool accumulate) {
  pin(d);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < kSlices; ++i) wgmma<kA, kB>(d, a.slice(i), b.slice(i), accumulate || i > 0);
  wgmma_commit_group();
}

// The same for two tiles of bfloat16, of which b is MN-major.
template <Element kA, Element kB, int kCount, Major kMajorA>
__device__ __forceinline__ void wgmma_tile(float (&d)[kCount], Descriptor<kMajorA> a,
                                           Descriptor<Major::kMn> b, bool accumulate) {
  static_assert(kA == Element::kBfloat16 && kB == Element::kBfloat16);
  pin(d);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4; ++i)
    wgmma<kA, kB, kMajorA, Major::kMn>(d, a.slice(i), b.slice(i), accumulate || i > 0);
  wgmma_commit_group();
}

}  // namespace jaxmma::ptx
