// Runs a grid, one block after another.
#pragma once

#include <array>

#include "machine/global_memory.h"

namespace ptx {

// Which block goes first, and which warp whenever several could.
enum class Order { kFirstToLast, kLastToFirst, kShuffled };

struct Launch {
  std::array<uint32_t, 3> grid, threads;
  size_t dynamic_shared_bytes;
  void** arguments;
};

struct Options {
  Order order;
  bool counting, finds_global_races;
};

void execute(const Kernel& kernel, const Launch& launch, const std::vector<Span>& tensors,
             Options options);

}  // namespace ptx
