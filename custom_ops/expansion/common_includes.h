// The external dependencies of solver.h. They are included before an instruction set is enabled, so that no
// shared inline function is compiled with instructions that the processor may lack.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "custom_ops/expansion/instance.h"
#include "custom_ops/graph.h"
#include "custom_ops/max_flow.h"
#include "custom_ops/parallel.h"
#include "custom_ops/scratch.h"
