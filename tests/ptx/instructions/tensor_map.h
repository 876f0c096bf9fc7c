// The executor's layout for a CUtensorMap, whose real one is opaque.
#pragma once

#include <cstdint>

#include "machine/program.h"

namespace ptx {

struct TensorMap {
  static constexpr int kMostAxes = 5;

  uint64_t address;
  uint64_t unused;                  // Triton clears a bit here, to avoid a driver's bug
  uint64_t strides[kMostAxes - 1];  // in bytes, from the second axis on
  uint32_t sizes[kMostAxes], box[kMostAxes];
  uint32_t rank;
  uint32_t swizzle;  // 0 for none, then for spans of 32, 64 and 128 bytes
  Type element;
  bool fills_nan;

  uint32_t span() const { return 16 << swizzle; }
  // Faults unless it keeps the rules of cuTensorMapEncodeTiled.
  void check() const;
};

static_assert(sizeof(TensorMap) <= 128);

}  // namespace ptx
