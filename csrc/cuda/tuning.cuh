// Every tile size of the CUDA kernels. They follow from register and shared-memory budgets.
#pragma once

#include "common/params.h"

namespace ff {

constexpr int kLargestHead = 128;

// The scores of one step of an attention block, and the warps that compute them.
struct BlockShape {
  int queries, keys, warps;
};

// A small forward block is one warp, for decoding and for short sequences.
FF_INLINE constexpr BlockShape forward_shape(bool small) {
  return small ? BlockShape{16, 32, 1} : BlockShape{128, 64, 4};
}
constexpr int kSmallForwardQueries = 48;
// How many forward blocks keep a multiprocessor busy. With fewer, the keys are split.
FF_INLINE constexpr int resident_blocks(bool small) { return small ? 8 : 2; }
constexpr int kFewestSplitSteps = 4, kMostSplits = 64;

// A backward warp keeps the gradients of 16 keys and values in registers.
FF_INLINE constexpr BlockShape backward_shape(int size, bool small) {
  return small ? BlockShape{32, 64, 4} : BlockShape{size <= 64 ? 64 : 32, 128, 8};
}

// On Hopper, `warps` counts the consumers: two warpgroups, beside one producer.
FF_INLINE constexpr BlockShape hopper_forward_shape() { return {128, 128, 8}; }
FF_INLINE constexpr BlockShape hopper_backward_shape(int size) {
  return {size <= 64 ? 128 : 64, 128, 8};
}

// The side of a cell of the mask summary, and how many keys make one worth its launch.
constexpr int kCell = 64, kFewestSummarisedKeys = 129;

// A thread of a softmax or a norm holds this many runs of eight columns.
constexpr int kRuns = 2;
constexpr int kRowBlockThreads = 256;
// Their launch bounds ask for one block only; otherwise ptxas spills to reach 64 registers.
constexpr int kMostRowThreads = 512;

}  // namespace ff
