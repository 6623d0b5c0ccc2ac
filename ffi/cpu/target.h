// Compiles a stretch of a file for an instruction set.
//
// A compiler flag would also reach the inline functions of shared headers, of which the linker
// keeps any one copy. So those headers come first, here, and the stretch has internal linkage.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "common/scaling.h"
#include "cpu/tables.h"
#include "cpu/tasks.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define JAXMMA_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define JAXMMA_BEGIN_TARGET(features) \
  JAXMMA_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define JAXMMA_END_TARGET JAXMMA_PRAGMA(clang attribute pop)
#else
#define JAXMMA_BEGIN_TARGET(features) \
  JAXMMA_PRAGMA(GCC push_options) JAXMMA_PRAGMA(GCC target(features))
#define JAXMMA_END_TARGET JAXMMA_PRAGMA(GCC pop_options)
#endif

// For the steps of an inner loop, whose vectors must stay in registers.
#define JAXMMA_STEP inline __attribute__((always_inline))
#define JAXMMA_UNROLL JAXMMA_PRAGMA(GCC unroll 16)
