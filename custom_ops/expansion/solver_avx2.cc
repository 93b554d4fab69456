// The solver for x86-64 processors with AVX2, which includes all that have AVX-512.
#ifdef __x86_64__
#include "custom_ops/expansion/common_includes.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2")
#endif

#define AGRISEG_ISA avx2
#define AGRISEG_AVX2
#include "custom_ops/expansion/solver.h"

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
#endif
