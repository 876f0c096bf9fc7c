// Vector clocks: what a warp knows to have happened. Two accesses race if neither knows the other.
#pragma once

#include <algorithm>

#include "machine/program.h"

namespace ptx {

constexpr int kMostMbarriers = 64;

// A moment in one warp. The low bits name the warp, and the rest count up through a launch.
using Time = uint32_t;
constexpr int warp_of(Time time) { return time % kMostWarps; }

struct Clock {
  Time seen[kMostWarps] = {};
  // The part of `seen` that a fence.proxy.async has passed on to wgmma and TMA.
  Time fenced[kMostWarps] = {};
  // How many phases of each mbarrier are known to be complete.
  uint32_t phases[kMostMbarriers] = {};

  void join(const Clock& other) {
    for (int i = 0; i < kMostWarps; ++i) seen[i] = std::max(seen[i], other.seen[i]);
    for (int i = 0; i < kMostWarps; ++i) fenced[i] = std::max(fenced[i], other.fenced[i]);
    for (int i = 0; i < kMostMbarriers; ++i) phases[i] = std::max(phases[i], other.phases[i]);
  }
};

// Who makes an access to memory.
struct Accessor {
  // Warp-wide instructions, and several lanes at one moment.
  static constexpr int kSeveralLanes = kLanes;

  const Clock& clock;
  Time now;
  Time lanes_met;  // when the warp's lanes last passed a barrier together
  int lane;
  bool async_proxy = false;

  bool knows(Time time) const { return time <= clock.seen[warp_of(time)]; }
  bool knows_fenced(Time time) const { return time <= clock.fenced[warp_of(time)]; }
};

}  // namespace ptx
