// The lists of handlers that the module exports.
#pragma once

#include <utility>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jaxmma::cpu {

struct InstructionSet {
  const char* name;
  std::vector<std::pair<const char*, XLA_FFI_Handler*>> handlers;
};

// Those that this processor runs, fastest first.
std::vector<InstructionSet> instruction_sets();

}  // namespace jaxmma::cpu
