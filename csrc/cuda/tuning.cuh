// Every tile size of the CUDA kernels. They follow from register and shared-memory budgets.
#pragma once

#include "common/params.h"

namespace ff {

// A warp owns this many rows: one tensor-core tile.
constexpr int kWarpRows = 16;

// The forward pass scores this many keys at a time: one group of dropout draws.
constexpr int kStepKeys = 32;
constexpr int kForwardWarps = 4;
constexpr int kForwardKeys = 64;

// A backward block keeps its keys' and values' gradients in registers. kernels/backends/cuda.py
// knows these key counts too, to tell when a call needs no workspace.
FF_INLINE constexpr int backward_keys(int head_size) { return head_size <= 64 ? 256 : 128; }

// A thread of a softmax or a norm holds this many runs of eight columns.
constexpr int kRuns = 2;
constexpr int kRowBlockThreads = 256;
// Their launch bounds ask for one block only; otherwise ptxas spills to reach 64 registers.
constexpr int kMostRowThreads = 512;

}  // namespace ff
