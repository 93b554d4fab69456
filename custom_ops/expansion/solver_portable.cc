// The solver for any processor: SSE2 on x86-64, Neon on Arm.
#include "custom_ops/expansion/common_includes.h"

#define AGRISEG_ISA portable
#include "custom_ops/expansion/solver.h"
