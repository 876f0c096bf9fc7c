// The pretended machine that both stubs serve: several GPUs, one of which holds the tensors.
#pragma once

#include <map>

#include "machine/launch.h"

namespace ptx {

struct Function {
  std::string text;
  const std::string* declarations = nullptr;
  size_t allowed_shared_bytes = 0;  // dynamic, if the program has asked for more than the default
  std::unique_ptr<Kernel> parsed;
  int edition = 0;

  // Parsed at first use, and again if the editor has changed.
  const Kernel& kernel();
};

struct Module {
  // A later entry replaces an earlier one of the same name.
  explicit Module(std::string_view text);
  Function& function(const std::string& name);

  std::string declarations;
  std::map<std::string, Function> functions;
};

// Mirrored by `Settings` in executor.py.
struct Settings {
  int capability, shared_bytes, multiprocessors;
  int device;  // that holds the tensors
  int current_device;
  int order;  // an Order, or -1 for each in turn
  int counting, racing;
  int launches;
  void* stream;  // on which launches must come
};

extern "C" Settings ptx_settings;

// These follow the driver's API, whose numbers for attributes the runtime shares, and throw Faults.
int device_attribute(int attribute);
void allow_shared_bytes(Function& function, int bytes);
void launch(Function& function, const Launch& launch, void* stream);
void check_place(void* stream);

// The message of the latest Fault, for cuGetErrorString and cudaGetErrorString.
extern std::string last_fault;

// Both APIs number cudaErrorLaunchFailure so.
constexpr int kLaunchFailed = 719;

template <class Status, class Body>
Status guarded(Body body) {
  try {
    body();
    return Status(0);
  } catch (const std::exception& fault) {
    // Triton copies the message into a buffer of 1,024 bytes.
    last_fault = std::string(fault.what()).substr(0, 900);
    return Status(kLaunchFailed);
  }
}

// cuTensorMapEncodeTiled, which the runtime hands out too.
int encode_tensor_map(void* map, int type, uint32_t rank, void* address, const uint64_t* sizes,
                      const uint64_t* strides, const uint32_t* box, const uint32_t* steps,
                      int interleave, int swizzle, int promotion, int fill);

}  // namespace ptx
