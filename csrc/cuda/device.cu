// Tells Python whether this library's code can run on a device.
#include "common/arguments.h"
#include "cuda/launch.cuh"

namespace ff {
namespace {

// Compiled for the same chips as every other kernel.
__global__ void probe_kernel() {}

// Fails as a launch would: if the driver is older than the runtime or than the PTX, or if the
// build has no code for the chip.
void check_device(int device) {
  const OnDevice guard(device);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe_kernel), "loading a kernel");
}

}  // namespace
}  // namespace ff

extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_check_device(void*, const TVMFFIAny* device, int32_t,
                                                         TVMFFIAny*) {
  return ff::reporting_errors([&] { ff::check_device(device->v_int64); });
}
