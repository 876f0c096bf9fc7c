// Generic addresses: a global one is the host's own, and another has its space in the top byte.
#pragma once

#include "machine/program.h"

namespace ptx {

constexpr uint64_t window_of(Space space) {
  return space == Space::kGlobal ? 0 : uint64_t(space) << 56;
}

struct Location {
  Space space;
  uint64_t address;
};

inline Location locate(Space space, uint64_t address) {
  if (space == Space::kGeneric) {
    space = Space(address >> 56);
    if (space < Space::kShared || space > Space::kParameter) space = Space::kGlobal;
  }
  return {space, space == Space::kGlobal ? address : uint32_t(address)};
}

}  // namespace ptx
