#include "stubs/device.h"

#include <cuda.h>

#include <cstring>
#include <utility>

#include "instructions/decoding.h"
#include "instructions/tensor_map.h"

namespace ptx {

Settings ptx_settings;
std::string last_fault;

namespace {

constexpr size_t kDefaultSharedBytes = 48 << 10;
constexpr const char* kOrderNames[] = {"first to last", "last to first", "shuffled"};

using Editor = const char* (*)(const char* entry);
Editor editor = nullptr;
int edition = 1;
std::vector<Span> tensors;
// Tab-separated lines, one for each launch and each instruction that it executed.
std::string count_lines;

void record_counts(const Kernel& kernel, const Launch& launch) {
  const auto text = [](uint64_t number) { return "\t" + std::to_string(number); };
  count_lines += kernel.name + text(uint64_t(launch.grid[0]) * launch.grid[1] * launch.grid[2]) +
                 text(launch.threads[0] * launch.threads[1] * launch.threads[2]) +
                 text(kernel.static_shared_bytes + launch.dynamic_shared_bytes) + "\n";
  for (const Instruction& instruction : kernel.code) {
    const Counts counts = std::exchange(instruction.counts, {});
    if (!counts.executed) continue;
    count_lines += "\t" + instruction.opcode + "\t" + instruction.source_line +
                   text(counts.executed) + text(counts.global_bytes) + text(counts.sectors) +
                   text(counts.shared_bytes) + text(counts.bank_conflicts) + "\n";
  }
}

void check_shape(const Function& function, const Kernel& kernel, const Launch& launch) {
  const auto [x, y, z] = launch.grid;
  if (!x || !y || !z || x > INT32_MAX || y > 65535 || z > 65535) throw Fault("an invalid grid");
  const int threads = launch.threads[0] * launch.threads[1] * launch.threads[2];
  if (threads < std::max(kernel.required_threads, 1) || threads > kernel.most_threads)
    throw Fault("a block of " + std::to_string(threads) +
                " threads is outside the kernel's bounds");
  const size_t allowed = function.allowed_shared_bytes
                             ? function.allowed_shared_bytes
                             : kDefaultSharedBytes - kernel.static_shared_bytes;
  if (launch.dynamic_shared_bytes > allowed)
    throw Fault("more shared memory than the kernel was allowed");
}

}  // namespace

const Kernel& Function::kernel() {
  if (edition != ptx::edition)
    parsed = parse_kernel(*declarations, editor ? editor(text.c_str()) : text);
  edition = ptx::edition;
  return *parsed;
}

Module::Module(std::string_view text) {
  // Cut at entries, each of which ends where its braces balance.
  for (size_t start; (start = text.find(".entry ")) != text.npos;) {
    size_t end = text.find('{', start) + 1;
    for (int depth = 1; depth && end < text.size(); ++end)
      depth += (text[end] == '{') - (text[end] == '}');
    const size_t name = start + strlen(".entry ");
    declarations += text.substr(0, start);
    functions[std::string(text.substr(name, text.find('(', name) - name))] = {
        std::string(text.substr(start, end - start)), &declarations};
    text.remove_prefix(end);
  }
  declarations += text.substr(0, text.find(".section"));
}

Function& Module::function(const std::string& name) {
  if (!functions.contains(name)) throw Fault("there is no PTX for this chip of " + name);
  return functions[name];
}

int device_attribute(int attribute) {
  const Settings& chip = ptx_settings;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return chip.capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return chip.capability % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return chip.multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return chip.shared_bytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return chip.shared_bytes + 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
      return 65536;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return 32;
    // Triton reads these, and only its benchmarks use them.
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
      return 0;
  }
  throw Fault("the stub lacks the device attribute " + std::to_string(attribute));
}

void allow_shared_bytes(Function& function, int bytes) {
  if (ptx_settings.current_device != ptx_settings.device)
    throw Fault("shared memory is reserved on another device than the tensors'");
  if (bytes + function.kernel().static_shared_bytes > ptx_settings.shared_bytes)
    throw Fault("more shared memory than the chip has");
  function.allowed_shared_bytes = bytes;
}

void check_place(void* stream) {
  if (ptx_settings.current_device != ptx_settings.device)
    throw Fault("a launch on another device than the tensors'");
  if (stream != ptx_settings.stream) throw Fault("a launch on another stream than the caller's");
}

void launch(Function& function, const Launch& launch, void* stream) {
  const Kernel& kernel = function.kernel();
  const int turn = ptx_settings.launches++;
  const int order = ptx_settings.order < 0 ? turn % std::size(kOrderNames) : ptx_settings.order;
  try {
    check_place(stream);
    check_shape(function, kernel, launch);
    execute(kernel, launch, tensors,
            {Order(order), ptx_settings.counting != 0, !ptx_settings.racing});
  } catch (const Fault& fault) {
    throw Fault(std::string(fault.what()) + " (order: " + kOrderNames[order] + ") of " +
                kernel.name);
  }
  if (ptx_settings.counting) record_counts(kernel, launch);
}

int encode_tensor_map(void* map, int type, uint32_t rank, void* address, const uint64_t* sizes,
                      const uint64_t* strides, const uint32_t* box, const uint32_t* steps,
                      int interleave, int swizzle, int, int fill) {
  // In the order of CUtensorMapDataType.
  constexpr const char* kElements[] = {"u8",  "u16", "u32", "s32", "u64",
                                       "s64", "f16", "f32", "f64", "bf16"};
  return guarded<int>([&] {
    if (reinterpret_cast<uintptr_t>(map) % 64)
      throw Fault("a CUtensorMap must be aligned to 64 bytes");
    if (rank > TensorMap::kMostAxes || type >= int(std::size(kElements)) || interleave ||
        std::count(steps, steps + rank, 1) != rank)
      throw Fault("the executor lacks this kind of tensor map");
    TensorMap encoded{.address = reinterpret_cast<uint64_t>(address),
                      .rank = rank,
                      .swizzle = uint32_t(swizzle),
                      .element = *type_named(kElements[type]),
                      .fills_nan = fill != 0};
    std::copy_n(sizes, rank, encoded.sizes);
    std::copy_n(box, rank, encoded.box);
    std::copy_n(strides, int(rank) - 1, encoded.strides);
    encoded.check();
    memcpy(map, &encoded, sizeof encoded);
  });
}

// What executor.py calls.
extern "C" {

void ptx_set_tensors(const Span* spans, int count) { tensors.assign(spans, spans + count); }

void ptx_set_editor(Editor replacement) {
  editor = replacement;
  ++edition;
}

const char* ptx_take_counts() {
  static std::string taken;
  taken = std::exchange(count_lines, {});
  return taken.c_str();
}

// Runs the only entry of `text` in one dimension, and returns null or the fault.
const char* ptx_run(const char* text, uint32_t blocks, uint32_t threads, void** arguments) {
  const bool failed = guarded<int>([&] {
    Module module(text);
    launch(module.functions.begin()->second, {{blocks, 1, 1}, {threads, 1, 1}, 0, arguments},
           ptx_settings.stream);
  });
  return failed ? last_fault.c_str() : nullptr;
}
}

}  // namespace ptx
