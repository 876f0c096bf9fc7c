// Launches on the tensors' device and the caller's stream. Nothing here allocates or waits, so a
// launch can be captured in a CUDA graph.
#pragma once

#include <cuda_runtime.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "common/params.h"

namespace ff {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed while ") + action + ": " +
                           cudaGetErrorString(status));
}

// 80 for sm_80
inline int capability(int device) {
  int major = 0, minor = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device),
        "naming the chip");
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device),
        "naming the chip");
  return 10 * major + minor;
}

class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "finding the current device");
    // Even for the current device: a new thread has no context until then, and the driver wants
    // one.
    check(cudaSetDevice(device_), "selecting the tensors' device");
  }
  ~OnDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

struct Grid {
  int64_t x;
  int y;

  Grid(int64_t x, int y = 1) : x(x), y(y) {}
};

template <class... Arguments>
void launch(void (*kernel)(Arguments...), Launch where, Grid grid, int threads, int shared_bytes,
            std::type_identity_t<Arguments>... arguments) {
  constexpr int kDefaultShared = 48 << 10;  // the most that a block gets without asking
  if (grid.x > INT32_MAX)
    throw std::runtime_error("the call needs more blocks than a CUDA grid has");
  const OnDevice guard(where.device);
  if (shared_bytes > kDefaultShared)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "reserving shared memory");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(grid.x), grid.y);
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, where.device));
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

template <DType T>
using Type = std::integral_constant<DType, T>;

template <class Body>
void with_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) body(Type<DType::kFloat32>{});
  else if (dtype == DType::kBFloat16) body(Type<DType::kBFloat16>{});
  else body(Type<DType::kFloat16>{});
}

}  // namespace ff
