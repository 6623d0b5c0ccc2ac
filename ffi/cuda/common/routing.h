// The choices of a mixture of experts, and the copies of its tokens that become rows.
// jaxmma/_src/core/routing.py is the Python counterpart.
#pragma once

#include <algorithm>

#include "cuda/common/launchers.h"

namespace jaxmma {

// A stable sort of choices by their experts. Ids of `experts` or more come last.
struct Sorting {
  static constexpr int kMostExperts = 1024;
  static constexpr int kMostCtas = 64;

  const uint32_t* ids;  // [count]
  int count;
  int experts;
  int32_t* choices;  // [count]: for each row, its choice
  int32_t* places;   // [count]: the inverse
  int32_t* sizes;    // [experts]
  int32_t* tallies;  // [kMostCtas, experts + 1]: workspace
};

cudaError_t launch_sort_choices(const Sorting& sorting, cudaStream_t stream);

// Row i is the token of `choices[i]`, times that choice's factor.
struct Copies {
  const uint4* tokens;     // [rows / top_k, vectors]
  const int32_t* choices;  // [rows]
  const float* factors;    // [rows], or null. With them, the tokens are bfloat16.
  int rows;
  int top_k;
  int vectors;

  // Each expert reads from all over the tokens. So kernels go through all the rows in a band of
  // columns that L2 can keep, and then take the next. This is its width, in units of `unit`
  // vectors.
  int band(int unit) const {
    constexpr int64_t kBandBytes = 8 << 20;
    const int64_t fits = kBandBytes / (int64_t(rows / top_k) * unit * sizeof(uint4));
    const int64_t across = ceil_div(vectors, unit);
    return ceil_div(across, ceil_div(across, std::max<int64_t>(fits, 1)));
  }
};

cudaError_t launch_copy_tokens(const Copies& copies, uint4* out, cudaStream_t stream);

// As `launch_quantize_both_axes`, for bfloat16 copies and e4m3 formats. They are never stored.
cudaError_t launch_quantize_copies(const BothAxes& both, const Copies& copies, const Groups& groups,
                                   cudaStream_t stream);

}  // namespace jaxmma
