// As much of the CUDA runtime as our library calls. It is linked in place of libcudart_static.
#include <cuda_runtime_api.h>

#include <cstring>

#include "stubs/device.h"

using namespace ptx;

namespace {

std::unique_ptr<Module> module;

// Each kernel's name, by the address of its host function. Filled while the library loads.
std::map<const void*, std::string>& names() {
  static std::map<const void*, std::string> registered;
  return registered;
}

Function& function_of(const void* host) { return module->function(names().at(host)); }

}  // namespace

extern "C" {

__attribute__((visibility("default"))) void ptx_load_module(const char* text) {
  module = std::make_unique<Module>(text);
}

// What nvcc's generated code calls.
void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 0; }
void __cudaRegisterFunction(void**, const char* host, char*, const char* name) {
  names()[host] = name;
}

cudaError_t cudaGetDevice(int* device) {
  *device = ptx_settings.current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  ptx_settings.current_device = device;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) { return last_fault.c_str(); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return guarded<cudaError_t>([&] { *value = device_attribute(attribute); });
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

// Fills only the early fields, since the struct grows from release to release.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void* host) {
  return guarded<cudaError_t>([&] {
    const Kernel& kernel = function_of(host).kernel();
    found->sharedSizeBytes = kernel.static_shared_bytes;
    found->maxThreadsPerBlock = kernel.most_threads;
    found->numRegs = kernel.register_allowance();
    found->ptxVersion = found->binaryVersion = ptx_settings.capability;
  });
}

cudaError_t cudaFuncSetAttribute(const void* host, cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributePreferredSharedMemoryCarveout) return cudaSuccess;
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaErrorInvalidValue;
  return guarded<cudaError_t>([&] { allow_shared_bytes(function_of(host), value); });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* host,
                                void** arguments) {
  const dim3 grid = config->gridDim, block = config->blockDim;
  const Launch shape{
      {grid.x, grid.y, grid.z}, {block.x, block.y, block.z}, config->dynamicSmemBytes, arguments};
  return guarded<cudaError_t>([&] {
    if (config->numAttrs) throw Fault("the stub lacks launch attributes");
    launch(function_of(host), shape, config->stream);
  });
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  return guarded<cudaError_t>([&] {
    check_place(stream);
    memset(address, value, bytes);
  });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  if (strcmp(name, "cuTensorMapEncodeTiled")) return cudaErrorInvalidValue;
  *function = reinterpret_cast<void*>(encode_tensor_map);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
}
