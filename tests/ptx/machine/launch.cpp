#include "machine/launch.h"

#include <cstring>
#include <utility>

#include "machine/warp.h"

namespace ptx {

void Warp::blend(Plane& into, const Plane& values, Mask lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const uint32_t chosen = -(lanes >> lane & 1);
    into.lane[lane] = (values.lane[lane] & chosen) | (into.lane[lane] & ~chosen);
  }
}

namespace {

using Triple = std::array<uint32_t, 3>;

// A block that branches this often is taken to loop for ever.
constexpr int64_t kMostBranches = 1 << 26;

uint64_t volume(const Triple& size) { return uint64_t(size[0]) * size[1] * size[2]; }

Triple coordinates(uint64_t index, const Triple& size) {
  return {uint32_t(index % size[0]), uint32_t(index / size[0] % size[1]),
          uint32_t(index / size[0] / size[1])};
}

std::string describe(const Instruction& instruction) {
  std::string text = instruction.text.size() > 160 ? instruction.opcode : instruction.text;
  return "`" + text + "`" + (instruction.source_line.empty() ? "" : ", " + instruction.source_line);
}

class Run {
 public:
  Run(Block& block, const Kernel& kernel, const Launch& launch, Order order)
      : block_(block), kernel_(kernel), launch_(launch), order_(order) {
    block.ticks = 0;
    block.parameters.resize(kernel.parameter_bytes);
    for (size_t i = 0; i < kernel.parameters.size(); ++i)
      memcpy(&block.parameters[kernel.parameters[i].offset], launch.arguments[i],
             kernel.parameters[i].bytes);
    block.warps.resize((volume(launch.threads) + kLanes - 1) / kLanes);
    for (Warp& warp : block.warps) {
      warp.block = &block;
      warp.index = &warp - block.warps.data();
      warp.registers.resize(std::max<size_t>(warp.registers.size(), kernel.slots + 1));
      for (const auto& [slot, value] : kernel.constants)
        for (int lane = 0; lane < kLanes; ++lane) warp.set({slot, true}, lane, value);
    }
  }

  void run_grid() {
    const uint64_t blocks = volume(launch_.grid), start = random() % blocks;
    for (uint64_t i = 0; i < blocks; ++i) {
      index_ = order_ == Order::kFirstToLast   ? i
               : order_ == Order::kLastToFirst ? blocks - 1 - i
                                               : (start + i) % blocks;
      begin_block();
      run_block();
    }
  }

 private:
  uint32_t random() { return (seed_ = seed_ * 6364136223846793005 + 1442695040888963407) >> 33; }

  Plane special(const std::string& name, int warp) const {
    const int axis = name.back() - 'x';
    const auto each = [](auto value) {
      Plane plane;
      for (int lane = 0; lane < kLanes; ++lane) plane.lane[lane] = value(lane);
      return plane;
    };
    const auto all = [&](uint32_t value) { return each([=](int) { return value; }); };
    if (name.starts_with("%tid."))
      return each(
          [&](int lane) { return coordinates(warp * kLanes + lane, launch_.threads)[axis]; });
    if (name.starts_with("%ntid.")) return all(launch_.threads[axis]);
    if (name.starts_with("%ctaid.")) return all(coordinates(index_, launch_.grid)[axis]);
    if (name.starts_with("%nctaid.")) return all(launch_.grid[axis]);
    if (name == "%laneid") return each([](int lane) { return lane; });
    throw Fault("the executor lacks the register " + name);
  }

  void begin_block() {
    const int threads = volume(launch_.threads);
    block_.shared.reset(kernel_.static_shared_bytes + launch_.dynamic_shared_bytes,
                        block_.warps.size());
    block_.global.begin_block((block_.ticks + 1) * kMostWarps);
    block_.running_warps = block_.warps.size();
    block_.free_registers = 0;
    block_.mbarriers.clear();
    std::ranges::fill(block_.barriers, NamedBarrier{});
    branches_ = 0;
    for (Warp& warp : block_.warps) {
      for (const auto& [slot, name] : kernel_.specials)
        warp.registers[slot] = special(name, warp.index);
      warp.local_memory.assign(kernel_.local_bytes * kLanes, char(0xff));
      warp.paths = {{0, kAllLanes >> (kLanes - std::min(kLanes, threads - warp.index * kLanes))}};
      warp.clock = {};
      warp.tick();
      warp.lanes_met = warp.now();
      warp.waiting_at = nullptr;
      warp.let_go = warp.products_in_flight = warp.products_fenced = false;
      warp.copies = warp.bulk_stores = warp.products = {};
      warp.reservations.assign(kernel_.has_wgmma ? kernel_.slots : 0, {});
      warp.products_complete = 0;
      warp.register_allowance = kernel_.register_allowance();
    }
  }

  // The favoured warp runs as far ahead as it can: the others move only while it is blocked.
  void run_block() {
    const int count = block_.warps.size();
    while (block_.running_warps) {
      const int start = order_ == Order::kShuffled ? random() % count : 0;
      bool moved = false;
      for (int i = 0; i < count && !moved; ++i)
        moved = advance(
            block_.warps[order_ == Order::kLastToFirst ? count - 1 - i : (start + i) % count]);
      if (!moved) throw Fault(deadlock());
    }
  }

  std::string deadlock() const {
    std::string message = "a deadlock in block " + std::to_string(index_);
    int previous = -1;
    for (const Warp& warp : block_.warps)
      for (const Path& path : warp.paths)
        if (std::exchange(previous, path.next) != path.next)
          message += "; warp " + std::to_string(warp.index) + " waits at " +
                     describe(kernel_.code[path.next]);
    return message;
  }

  // Runs a warp until it is blocked or has signalled, and returns whether it moved.
  bool advance(Warp& warp) {
    bool moved = false;
    for (Path& path : warp.paths) path.stuck = false;
    while (true) {
      // The path that is furthest behind goes first, so that lanes meet again after a branch.
      std::ranges::sort(warp.paths, {}, &Path::next);
      merge_paths(warp);
      const auto chosen = std::ranges::find(warp.paths, false, &Path::stuck);
      if (chosen == warp.paths.end()) return moved;
      Path path = *chosen;
      const auto ahead = warp.paths.erase(chosen);
      Outcome outcome;
      try {
        outcome = follow(warp, path, ahead == warp.paths.end() ? INT32_MAX : ahead->next, moved);
        if (path.lanes) warp.paths.push_back(path);
        if (warp.paths.empty()) retire(warp);
      } catch (const Fault& fault) {
        throw Fault(std::string(fault.what()) + ", at " + describe(kernel_.code[path.next]) +
                    ", in warp " + std::to_string(warp.index) + " of block " +
                    std::to_string(index_));
      }
      if (outcome == Outcome::kSignalled) return true;
    }
  }

  static void merge_paths(Warp& warp) {
    for (size_t i = warp.paths.size(); i-- > 1;) {
      if (warp.paths[i - 1].next != warp.paths[i].next) continue;
      warp.paths[i - 1] = {warp.paths[i].next, warp.paths[i - 1].lanes | warp.paths[i].lanes};
      warp.paths.erase(warp.paths.begin() + i);
    }
  }

  void retire(Warp& warp) {
    if (!warp.bulk_stores.pending.empty())
      throw Fault("an exit before the wait for a TMA store that reads shared memory");
    --block_.running_warps;
    for (NamedBarrier& barrier : block_.barriers) release_if_complete(block_, barrier);
  }

  // Whether every lane that the instruction needs is here. Exited lanes excuse themselves.
  static bool assembled(const Warp& warp, const Instruction& instruction, Mask here, Mask active) {
    const bool whole = instruction.together == Together::kWholeWarp;
    const Mask needed =
        whole ? kAllLanes : warp.get(instruction.operands.back(), std::countr_zero(active));
    for (const Path& other : warp.paths)
      if (other.lanes & needed) return false;
    if (here & needed & ~active) throw Fault("divergence: only some lanes execute it");
    return true;
  }

  // Follows one path until it splits, ends, is blocked, signals, or comes to `limit`.
  Outcome follow(Warp& warp, Path& path, int limit, bool& moved) {
    while (path.next < limit) {
      const Instruction& instruction = kernel_.code[path.next];
      const Mask active =
          path.lanes & (instruction.guarded ? warp.where(instruction.guard) : kAllLanes);
      Outcome outcome = Outcome::kDone;
      if (active && instruction.flow == Flow::kStraight) {
        if (warp.products_in_flight) check_reservations(warp, instruction);
        const bool ready = instruction.together == Together::kNo ||
                           assembled(warp, instruction, path.lanes, active);
        if (!ready) check_divergence(warp);
        outcome = ready ? instruction.handler(warp, instruction, active) : Outcome::kBlocked;
        if ((path.stuck = outcome == Outcome::kBlocked)) return outcome;
      }
      moved = true;
      if (block_.counting) ++instruction.counts.executed;
      if (!active || instruction.flow == Flow::kStraight) {
        ++path.next;
        if (outcome == Outcome::kSignalled) return outcome;
        continue;
      }
      if (instruction.flow == Flow::kBranch && ++branches_ > kMostBranches)
        throw Fault("an endless loop");
      if (instruction.flow == Flow::kBranch && active == path.lanes) {
        path.next = instruction.target;
        if (warp.paths.empty()) continue;
        return outcome;
      }
      if (instruction.flow == Flow::kBranch) warp.paths.push_back({instruction.target, active});
      for (Path& other : warp.paths) other.stuck = false;
      if ((path.lanes &= ~active)) ++path.next;
      return outcome;
    }
    return Outcome::kDone;
  }

  // Called when lanes wait for others. Those will never come if they wait for these in turn.
  void check_divergence(const Warp& warp) const {
    for (const Path& other : warp.paths)
      if (!other.stuck || kernel_.code[other.next].together == Together::kNo) return;
    throw Fault("divergence: other lanes wait at " + describe(kernel_.code[warp.paths[0].next]));
  }

  Block& block_;
  const Kernel& kernel_;
  const Launch& launch_;
  const Order order_;
  uint64_t index_ = 0, seed_ = 1;
  int64_t branches_ = 0;
};

}  // namespace

void execute(const Kernel& kernel, const Launch& launch, const std::vector<Span>& tensors,
             Options options) {
  static Block block;  // kept, since its buffers are large
  block.counting = options.counting;
  block.global.reset(tensors, options.finds_global_races);
  Run(block, kernel, launch, options.order).run_grid();
}

}  // namespace ptx
