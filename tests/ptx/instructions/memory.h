// What the kinds of copy have in common.
#pragma once

#include "instructions/addresses.h"
#include "instructions/decoding.h"

namespace ptx {

// Reads any space.
const char* read(Warp& warp, Location from, int size, int lane);

enum class Reduction { kAdd, kMin, kMax, kAnd, kOr, kXor, kExchange };

// Returns -1 if the opcode names none.
inline int take_reduction(Opcode& opcode) {
  return opcode.take_one({"add", "min", "max", "and", "or", "xor", "exch"});
}

// Combines one element of `type` in memory with `value`, and returns what was there.
uint64_t reduce_into(char* element, uint64_t value, Type type, Reduction reduction);

// Finishes the cp.async copies of `lanes`, but for the latest `left` groups.
void land_copies(Warp& warp, Mask lanes, uint32_t left);

// The mbarrier at a shared address, which must have been initialised.
Mbarrier& find_mbarrier(Warp& warp, uint32_t address);
// Counts arrivals and bytes off the current phase, and completes it if none are missing.
void count_off(Mbarrier& barrier, int index, int arrivals, int bytes);

// Exchanges the 16-byte pieces of rows of `span` bytes, as TMA and wgmma both do.
inline uint32_t swizzled(uint32_t address, uint32_t span) {
  return address ^ (address >> 3 & (span - 16));
}

}  // namespace ptx
