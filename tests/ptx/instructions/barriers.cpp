// What makes warps wait for each other: named barriers, mbarriers, fences and setmaxnreg.
#include "instructions/memory.h"

namespace ptx {
namespace {

void meet_lanes(Warp& warp) {
  warp.tick();
  warp.lanes_met = warp.now();
}

enum Visit { kSync, kArrive, kCountVotes, kAnyVote, kAllVotes };

// bar{.red d,} number{, threads}{, vote}
void arrive(Warp& warp, const Instruction& instruction, Mask lanes) {
  const bool votes = instruction.variant >= kCountVotes;
  const int first = std::countr_zero(lanes);
  const uint32_t number = warp.get(instruction.at(votes), first);
  const bool counted = int(instruction.arguments.size()) > 1 + 2 * votes;
  const int expected = counted ? warp.get(instruction.at(votes + 1), first) : 0;
  if (number >= std::size(warp.block->barriers) || expected % kLanes)
    throw Fault("a barrier's number is above 15, or its count is not one of whole warps");
  NamedBarrier& barrier = warp.block->barriers[number];
  if (barrier.arrived && barrier.expected != expected)
    throw Fault("warps disagree on how many threads a barrier expects");
  barrier.expected = expected;
  barrier.arrived += kLanes;
  if (votes) {
    const Mask ayes = warp.where(instruction.operands.back());
    barrier.votes += std::popcount(lanes & (instruction.variant == kAllVotes ? ~ayes : ayes));
  }
  barrier.gathered.join(warp.clock);
  meet_lanes(warp);
  if (instruction.variant != kArrive) warp.waiting_at = &barrier;
  release_if_complete(*warp.block, barrier);
}

Outcome named_barrier(Warp& warp, const Instruction& instruction, Mask lanes) {
  if (!warp.waiting_at && !warp.let_go) arrive(warp, instruction, lanes);
  if (warp.waiting_at) return Outcome::kBlocked;
  warp.let_go = false;
  if (instruction.results) {
    const int votes = warp.barrier_votes, by_visit[] = {votes, votes > 0, votes == 0};
    for_lanes(lanes, [&](int lane) {
      warp.set(instruction.at(0), lane, by_visit[instruction.variant - kCountVotes]);
    });
  }
  return Outcome::kSignalled;
}

Handler decode_named_barrier(Opcode& opcode, Instruction& instruction) {
  opcode.ignore({"cta", "aligned"});
  const bool votes = opcode.take("red");
  instruction.results = votes;
  instruction.variant = opcode.take_one({"sync", "arrive", "popc", "or", "and"});
  instruction.together = opcode.take("warp") ? Together::kNamedLanes : Together::kWholeWarp;
  if (instruction.together == Together::kWholeWarp) return named_barrier;
  return [](Warp& warp, const Instruction&, Mask) {
    meet_lanes(warp);
    return Outcome::kDone;
  };
}

int index_of(const Warp& warp, const Mbarrier& barrier) {
  return &barrier - warp.block->mbarriers.data();
}

Mbarrier& mbarrier_at(Warp& warp, uint32_t address) {
  std::vector<Mbarrier>& all = warp.block->mbarriers;
  const auto found = std::ranges::find(all, address, &Mbarrier::address);
  if (found != all.end()) return *found;
  if (all.size() == kMostMbarriers) throw Fault("more mbarriers than the executor follows");
  return all.emplace_back(Mbarrier{address});
}

// Initialising and invalidating count as writes, and every other use as a read.
Outcome initialise(Warp& warp, const Instruction& instruction, Mask lanes) {
  for_lanes(lanes, [&](int lane) {
    const uint32_t address = warp.address(instruction, 0, lane);
    Mbarrier& barrier = mbarrier_at(warp, address);
    barrier.valid = instruction.arguments.size() > 1;
    barrier.expected = barrier.missing = barrier.valid ? warp.get(instruction.at(1), lane) : 0;
    barrier.missing_bytes = 0;
    barrier.first_phase = barrier.phases;
    const uint64_t opaque = ~uint64_t(barrier.expected + 1);
    warp.block->shared.write(address, sizeof opaque, &opaque, warp.as());
  });
  return Outcome::kDone;
}

enum Signal { kArrives = 1, kExpectsBytes = 2 };

// mbarrier.arrive state, [barrier]{, count}, where expect_tx makes the count one of bytes.
Outcome signal(Warp& warp, const Instruction& instruction, Mask lanes) {
  const bool arrives = instruction.variant & kArrives, bytes = instruction.variant & kExpectsBytes;
  const int target = instruction.results;
  for_lanes(lanes, [&](int lane) {
    Mbarrier& barrier = find_mbarrier(warp, warp.address(instruction, target, lane));
    const bool counted = int(instruction.arguments.size()) > target + 1;
    const int count = counted ? warp.get(instruction.at(target + 1), lane) : 1;
    if (target) warp.set(instruction.at(0), lane, barrier.phases - barrier.first_phase);
    if (arrives) barrier.gathered.join(warp.clock);
    count_off(barrier, index_of(warp, barrier), bytes ? arrives : count, bytes ? -count : 0);
  });
  warp.tick();
  return Outcome::kSignalled;
}

// The arrival happens when this lane's cp.async copies have landed.
Outcome signal_after_copies(Warp& warp, const Instruction& instruction, Mask lanes) {
  warp.copies.commit(lanes);
  land_copies(warp, lanes, 0);
  return signal(warp, instruction, lanes);
}

// A try_wait may block, so it does, and never fails. A state's low bit is its phase's parity.
Outcome wait(Warp& warp, const Instruction& instruction, Mask lanes) {
  bool complete = true;
  for_lanes(lanes, [&](int lane) {
    if (!complete) return;
    const Mbarrier& barrier = find_mbarrier(warp, warp.address(instruction, 1, lane));
    complete = (barrier.phases - barrier.first_phase - warp.get(instruction.at(2), lane)) % 2;
    if (complete) warp.clock.join(barrier.released);
  });
  if (!complete) return Outcome::kBlocked;
  for_lanes(lanes, [&](int lane) { warp.set(instruction.at(0), lane, 1); });
  meet_lanes(warp);
  return Outcome::kDone;
}

Handler decode_mbarrier(Opcode& opcode, Instruction& instruction) {
  opcode.take_space();
  opcode.ignore_ordering();
  if (opcode.take_one({"init", "inval"}) >= 0) return initialise;
  if (opcode.take("try_wait")) return opcode.take("parity"), wait;
  instruction.variant = opcode.take("arrive") * kArrives + opcode.take("expect_tx") * kExpectsBytes;
  if (opcode.name == "mbarrier") return instruction.variant ? signal : nullptr;
  opcode.ignore({"async", "mbarrier"});
  return opcode.take("noinc") ? signal_after_copies : nullptr;
}

Outcome fence_async_proxy(Warp& warp, const Instruction&, Mask) {
  std::ranges::copy(warp.clock.seen, warp.clock.fenced);
  warp.tick();
  return Outcome::kDone;
}

// Registers that warps give up go to a pool, and a warp that wants more waits for them.
Outcome set_register_allowance(Warp& warp, const Instruction& instruction, Mask) {
  const int wanted = warp.get(instruction.at(0), 0), more = wanted - warp.register_allowance;
  if (instruction.variant ? more < 0 : more > 0)
    throw Fault("setmaxnreg goes the wrong way from " + std::to_string(warp.register_allowance));
  if (more > warp.block->free_registers) return Outcome::kBlocked;
  warp.block->free_registers -= more;
  warp.register_allowance = wanted;
  return Outcome::kSignalled;
}

}  // namespace

void release_if_complete(Block& block, NamedBarrier& barrier) {
  const int expected = barrier.expected ? barrier.expected : block.running_warps * kLanes;
  if (!barrier.arrived || barrier.arrived < expected) return;
  for (Warp& warp : block.warps) {
    if (warp.waiting_at != &barrier) continue;
    warp.clock.join(barrier.gathered);
    warp.waiting_at = nullptr;
    warp.let_go = true;
    warp.barrier_votes = barrier.votes;
  }
  barrier = {};
}

Mbarrier& find_mbarrier(Warp& warp, uint32_t address) {
  warp.block->shared.read(address, sizeof(uint64_t), warp.as());
  Mbarrier& barrier = mbarrier_at(warp, address);
  if (!barrier.valid) throw Fault("an mbarrier is used before it is initialised");
  return barrier;
}

void count_off(Mbarrier& barrier, int index, int arrivals, int bytes) {
  barrier.missing -= arrivals;
  barrier.missing_bytes -= bytes;
  if (barrier.missing < 0) throw Fault("more arrivals than a phase of the mbarrier expects");
  if (barrier.missing || barrier.missing_bytes) return;
  barrier.missing = barrier.expected;
  barrier.gathered.phases[index] = ++barrier.phases;
  barrier.released = barrier.gathered;
}

Handler decode_barrier(Opcode& opcode, Instruction& instruction) {
  const std::string_view name = opcode.name;
  if (name == "bar" || name == "barrier") return decode_named_barrier(opcode, instruction);
  if (name == "mbarrier" || name == "cp") return decode_mbarrier(opcode, instruction);
  if (name == "setmaxnreg") {
    opcode.ignore({"sync", "aligned"});
    instruction.variant = opcode.take_one({"dec", "inc"});
    instruction.together = Together::kWholeWarp;
    return set_register_allowance;
  }
  if (name == "trap")
    return [](Warp&, const Instruction&, Mask) -> Outcome { throw Fault("the kernel trapped"); };
  if (name != "fence" && name != "membar") return nullptr;
  opcode.ignore_ordering();
  opcode.ignore({"gl", "proxy", "mbarrier_init", "tensormap::generic"});
  const bool covers_shared = opcode.take_space() != Space::kGlobal;
  return opcode.take("async") && covers_shared ? fence_async_proxy : do_nothing;
}

}  // namespace ptx
