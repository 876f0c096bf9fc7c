// The state of a running block and of its warps.
#pragma once

#include <bit>
#include <optional>
#include <type_traits>

#include "machine/global_memory.h"
#include "machine/shared_memory.h"

namespace ptx {

// One 32-bit word of a register, in every lane. A predicate is its lowest bit.
struct alignas(64) Plane {
  uint32_t lane[kLanes];
};

template <class Body>
void for_lanes(Mask lanes, Body body) {
  for (; lanes; lanes &= lanes - 1) body(std::countr_zero(lanes));
}

// Lanes that are at one instruction.
struct Path {
  int next;
  Mask lanes;
  bool stuck = false;
};

// An access to shared memory that lasts until the wait for its group.
struct Pending {
  uint32_t address;
  uint16_t size, lane;
  uint32_t group;
};

// cp.async, TMA stores and wgmma each commit their work in groups, and wait for all but the latest.
struct Groups {
  uint32_t committed[kLanes] = {};
  std::vector<Pending> pending;

  void add(uint32_t address, int size, int lane) {
    pending.push_back({address, uint16_t(size), uint16_t(lane), committed[lane]});
  }
  void commit(Mask lanes) {
    for_lanes(lanes, [&](int lane) { ++committed[lane]; });
  }
  template <class Finish>
  void wait(Mask lanes, uint32_t left, Finish finish) {
    std::erase_if(pending, [&](const Pending& access) {
      const bool due = lanes >> access.lane & 1 && access.group + left < committed[access.lane];
      if (due) finish(access);
      return due;
    });
  }
};

// For each register, how many groups of wgmma must be complete before it may be read, and written.
struct Reservation {
  uint32_t read = 0, written = 0;
};

struct NamedBarrier {
  int expected = 0, arrived = 0;  // threads; none expected means all that have not exited
  int votes = 0;
  Clock gathered;
};

struct Mbarrier {
  uint32_t address = 0;
  bool valid = false;
  int expected = 0, missing = 0, missing_bytes = 0;
  // `phases` goes on counting when the barrier is initialised again, from `first_phase`.
  uint32_t phases = 0, first_phase = 0;
  Clock gathered, released;
};

struct Block;

struct Warp {
  Block* block = nullptr;
  int index = 0;
  std::vector<Plane> registers;
  std::vector<char> local_memory;
  std::vector<Path> paths;

  Clock clock;
  Time lanes_met = 0;
  // The named barrier that it waits at, and what that said when it let the warp go.
  NamedBarrier* waiting_at = nullptr;
  bool let_go = false;
  int barrier_votes = 0;

  Groups copies, bulk_stores, products;
  std::vector<Reservation> reservations;
  uint32_t products_complete = 0;
  bool products_in_flight = false, products_fenced = false;
  int register_allowance = 0;

  Time now() const { return clock.seen[index]; }
  // Whatever the warp does from here on is unknown to those who have seen its clock.
  void tick();

  Accessor as(int lane = Accessor::kSeveralLanes) const { return {clock, now(), lanes_met, lane}; }
  Accessor as_async_proxy() const {
    return {clock, now(), lanes_met, Accessor::kSeveralLanes, true};
  }

  const Plane* planes(const Operand& operand) const { return &registers[operand.slot]; }

  template <class T>
  static T from(const Plane* planes, int lane) {
    const uint32_t low = planes[0].lane[lane];
    if constexpr (std::is_same_v<T, bool>) return low & 1;
    else if constexpr (sizeof(T) == 8)
      return std::bit_cast<T>(low | uint64_t(planes[1].lane[lane]) << 32);
    else if constexpr (sizeof(T) == 4) return std::bit_cast<T>(low);
    else return T(low);
  }

  template <class T = uint32_t>
  T get(const Operand& operand, int lane) const {
    return from<T>(planes(operand), lane);
  }

  // All of a register, whatever its width.
  uint64_t bits(const Operand& operand, int lane) const {
    return operand.wide ? get<uint64_t>(operand, lane) : get(operand, lane);
  }

  void set(const Operand& operand, int lane, uint64_t bits) {
    registers[operand.slot].lane[lane] = bits;
    if (operand.wide) registers[operand.slot + 1].lane[lane] = bits >> 32;
  }

  void set_plane(uint32_t slot, const Plane& values, Mask lanes) {
    if (lanes == kAllLanes) registers[slot] = values;
    else blend(registers[slot], values, lanes);
  }

  Mask where(const Operand& predicate) const {
    Mask lanes = 0;
    for (int lane = 0; lane < kLanes; ++lane) lanes |= (get(predicate, lane) & 1) << lane;
    return predicate.negated ? ~lanes : lanes;
  }

  uint64_t address(const Instruction& instruction, int argument, int lane) const {
    return bits(instruction.at(argument), lane) + instruction.arguments[argument].offset;
  }

 private:
  static void blend(Plane& into, const Plane& values, Mask lanes);
};

struct Block {
  SharedMemory shared;
  GlobalMemory global;
  std::vector<char> parameters;
  std::vector<Warp> warps;
  int running_warps = 0, free_registers = 0;
  uint32_t ticks = 0;
  bool counting = false;
  NamedBarrier barriers[16];
  std::vector<Mbarrier> mbarriers;
};

inline void Warp::tick() { clock.seen[index] = ++block->ticks * kMostWarps + index; }

// Lets the waiting warps go, if all have come.
void release_if_complete(Block& block, NamedBarrier& barrier);

// Faults if the instruction touches a register that an unfinished wgmma uses.
void check_reservations(Warp& warp, const Instruction& instruction);

}  // namespace ptx
