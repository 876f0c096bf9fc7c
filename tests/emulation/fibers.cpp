// The scheduler behind cuda_runtime.h.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

namespace emulation {
namespace {

constexpr unsigned kMostThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;
// The least that any chip from sm_80 on offers.
constexpr size_t kMostShared = 99 << 10;
// All ones is NaN in every float type.
constexpr int kPoison = 0xff;

enum class State { kReady, kAtWarpBarrier, kAtBlockBarrier, kFinished };

struct Copy {
  void* target;
  const void* source;
  int group;
};

// ucontext starts a fiber; after that the compiler's own jumps switch without a system call.
using JumpBuffer = void* [5];

struct Fiber {
  JumpBuffer resume_point;
  bool started = false;
  State state;
  int exchanges, groups;
  std::vector<Copy> copies;
};

Fiber fibers[kMostThreads];
JumpBuffer scheduler_point;
// Two sets of slots, so that a lane may offer again while others still read the last offers.
alignas(16) char slots[2][kMostThreads][kSlotBytes];
char* shared;
size_t shared_size;
const std::function<void()>* body;
const char* failure;
std::mt19937 order_generator;

#define UNINSTRUMENTED __attribute__((noinline, noipa, no_sanitize_address))

UNINSTRUMENTED void jump(JumpBuffer point) { __builtin_longjmp(point, 1); }

UNINSTRUMENTED void pause(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  if (!__builtin_setjmp(fiber.resume_point)) jump(scheduler_point);
}

void fiber_main() {
  for (;;) {
    (*body)();
    if (!fibers[threadIdx.x].copies.empty()) fail("a thread ended with copies in flight");
    pause(State::kFinished);
  }
}

UNINSTRUMENTED void resume(unsigned thread) {
  static char* stacks =
      static_cast<char*>(mmap(nullptr, kMostThreads * kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  static ucontext_t start;
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler_point)) return;
  if (fibers[thread].started) jump(fibers[thread].resume_point);
  fibers[thread].started = true;
  getcontext(&start);
  start.uc_stack = {stacks + thread * kStackBytes, 0, kStackBytes};
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), order_generator);
  return order;
}

// Runs a warp up to the block's next barrier or its end, and says which.
State run_warp(unsigned warp) {
  for (;;) {
    const unsigned twist = order_generator() % 32;
    for (unsigned lane = 0; lane < 32 && !failure; ++lane) resume(32 * warp + (lane ^ twist));
    const Fiber* lanes = fibers + 32 * warp;
    if (!failure && std::any_of(lanes, lanes + 32,
                                [&](const Fiber& lane) { return lane.state != lanes->state; }))
      failure = "the lanes of a warp diverged at a barrier";
    if (failure || lanes->state != State::kAtWarpBarrier) return lanes->state;
  }
}

void run_block(unsigned threads) {
  std::memset(shared, kPoison, shared_size);
  for (unsigned thread = 0; thread < threads; ++thread)
    fibers[thread].exchanges = fibers[thread].groups = 0;
  for (unsigned finished = 0; !finished && !failure;) {
    for (const unsigned warp : shuffled(threads / 32))
      finished += run_warp(warp) == State::kFinished;
    if (!failure && finished && finished < threads / 32)
      failure = "some warps ended while others wait at a barrier";
  }
}

}  // namespace

void fail(const char* message) {
  failure = message;
  pause(State::kFinished);
  std::abort();
}

void block_barrier() { pause(State::kAtBlockBarrier); }

const char* exchange_bytes(const void* offer, int size) {
  const unsigned thread = threadIdx.x;
  auto& set = slots[fibers[thread].exchanges++ % 2];
  std::memcpy(set[thread], offer, size);
  pause(State::kAtWarpBarrier);
  return set[thread / 32 * 32];
}

char* shared_bytes() { return shared; }

bool in_shared_memory(const void* pointer, int size) {
  return pointer >= shared && static_cast<const char*>(pointer) + size <= shared + shared_size;
}

// Until its wait, a copy's target holds neither the old bytes nor the new.
void start_copy(void* target, const void* source, bool valid) {
  Fiber& fiber = fibers[threadIdx.x];
  std::memset(target, kPoison, 16);
  fiber.copies.push_back({target, valid ? source : nullptr, fiber.groups});
}

void close_copy_group() { ++fibers[threadIdx.x].groups; }

void finish_copies(int pending_groups) {
  Fiber& fiber = fibers[threadIdx.x];
  std::erase_if(fiber.copies, [&](const Copy& copy) {
    if (copy.group >= fiber.groups - pending_groups) return false;
    if (copy.source) std::memcpy(copy.target, copy.source, 16);
    else std::memset(copy.target, 0, 16);
    return true;
  });
}

const char* last_failure() { return failure; }

bool run_grid(unsigned blocks, unsigned threads, size_t bytes, size_t limit,
              const std::function<void()>& kernel) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  failure = nullptr;
  if (!blocks || !threads || threads > kMostThreads || threads % 32)
    failure = "invalid grid or block size";
  if (bytes > std::min(limit, kMostShared)) failure = "too much shared memory";
  void* allocation = nullptr;
  if (failure || posix_memalign(&allocation, 128, bytes)) return false;
  shared = static_cast<char*>(allocation);
  shared_size = bytes;
  body = &kernel;
  gridDim.x = blocks;
  blockDim.x = threads;
  for (const unsigned block : shuffled(blocks)) {
    blockIdx.x = block;
    if (!failure) run_block(threads);
  }
  std::free(shared);
  if (failure) std::fill_n(fibers, kMostThreads, Fiber{});
  return !failure;
}

}  // namespace emulation
