// Exchanges between the lanes of a warp. The last operand of each names the lanes that take part.
#include "instructions/memory.h"

namespace ptx {
namespace {

enum Shuffle { kUp, kDown, kButterfly, kIndex };

// shfl d|p, value, lane or distance, segment mask << 8 | last lane, members
Outcome shuffle(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Plane &values = *warp.planes(instruction.at(1)), &steps = *warp.planes(instruction.at(2));
  const Plane& limits = *warp.planes(instruction.at(3));
  const int mode = instruction.variant;
  Plane shuffled, in_range;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int step = steps.lane[lane] & 31, segment = limits.lane[lane] >> 8 & 31;
    const int bound = (lane & segment) | (limits.lane[lane] & 31 & ~segment);
    const int source = mode == kUp          ? lane - step
                       : mode == kDown      ? lane + step
                       : mode == kButterfly ? lane ^ step
                                            : (lane & segment) | (step & ~segment);
    in_range.lane[lane] = mode == kUp ? source >= bound : source <= bound;
    const int chosen = in_range.lane[lane] ? source : lane;
    // What an absent lane would give is undefined.
    shuffled.lane[lane] = lanes >> chosen & 1 ? values.lane[chosen] : ~0u;
  }
  warp.set_plane(instruction.at(0).slot, shuffled, lanes);
  if (instruction.results == 2) warp.set_plane(instruction.at(0, 1).slot, in_range, lanes);
  return Outcome::kDone;
}

Mask members(const Warp& warp, const Instruction& instruction, Mask lanes, int lane) {
  return lanes & warp.get(instruction.operands.back(), lane);
}

Outcome vote(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Mask all_ayes = warp.where(instruction.at(1));
  for_lanes(lanes, [&](int lane) {
    const Mask voters = members(warp, instruction, lanes, lane), ayes = all_ayes & voters;
    const uint32_t by_mode[] = {ayes == voters, ayes != 0, ayes == voters || !ayes, ayes};
    warp.set(instruction.at(0), lane, by_mode[instruction.variant]);
  });
  return Outcome::kDone;
}

Outcome reduce(Warp& warp, const Instruction& instruction, Mask lanes) {
  Plane totals = *warp.planes(instruction.at(1));
  for_lanes(lanes, [&](int lane) {
    for_lanes(members(warp, instruction, lanes, lane) & ~(1u << lane), [&](int other) {
      reduce_into(reinterpret_cast<char*>(&totals.lane[lane]), warp.get(instruction.at(1), other),
                  instruction.type, Reduction(instruction.variant));
    });
  });
  warp.set_plane(instruction.at(0).slot, totals, lanes);
  return Outcome::kDone;
}

Outcome elect(Warp& warp, const Instruction& instruction, Mask lanes) {
  for_lanes(lanes, [&](int lane) {
    const int leader = std::countr_zero(members(warp, instruction, lanes, lane));
    warp.set(instruction.at(0, 0), lane, leader);
    warp.set(instruction.at(0, 1), lane, lane == leader);
  });
  return Outcome::kDone;
}

}  // namespace

Handler decode_collective(Opcode& opcode, Instruction& instruction) {
  Handler handler = nullptr;
  int variant = 0;
  if (opcode.name == "shfl")
    handler = shuffle, variant = opcode.take_one({"up", "down", "bfly", "idx"});
  if (opcode.name == "vote")
    handler = vote, variant = opcode.take_one({"all", "any", "uni", "ballot"});
  if (opcode.name == "redux") handler = reduce, variant = take_reduction(opcode);
  if (opcode.name == "elect") handler = elect;
  if (!handler || variant < 0 || !opcode.take("sync")) return nullptr;
  instruction.variant = variant;
  instruction.together = Together::kNamedLanes;
  return handler;
}

}  // namespace ptx
