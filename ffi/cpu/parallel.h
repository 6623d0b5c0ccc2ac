// Runs tasks on XLA's thread pool.
#pragma once

#include <functional>

#include "common/buffers.h"

namespace jaxmma::cpu {

struct Phase {
  int64_t count = 0;
  std::function<void(int64_t)> task;
};

// Runs the tasks of `first`, then those of `second`. `cost` is about the cycles that they take.
ffi::Future run_phases(ffi::ThreadPool& pool, double cost, Phase first, Phase second);

ffi::Future failure(ffi::Error error);

}  // namespace jaxmma::cpu
