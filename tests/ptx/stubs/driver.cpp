// As much of libcuda as Triton's launcher calls. A module's image is its PTX.
#include <cuda.h>

#include "stubs/device.h"

using namespace ptx;

namespace {

Function& function_of(CUfunction handle) { return *reinterpret_cast<Function*>(handle); }

template <class T, class Value>
CUresult answer(T* place, Value value) {
  *place = T(value);
  return CUDA_SUCCESS;
}

}  // namespace

// A context is its device's number plus one.
CUresult cuCtxGetCurrent(CUcontext* context) {
  return answer(context, ptx_settings.current_device + 1l);
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return answer(context, device + 1l);
}
CUresult cuCtxSetCurrent(CUcontext context) {
  return answer(&ptx_settings.current_device, reinterpret_cast<intptr_t>(context) - 1);
}
CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, ptx_settings.current_device); }
CUresult cuDeviceGet(CUdevice* device, int number) { return answer(device, number); }
CUresult cuDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
CUresult cuGetErrorString(CUresult, const char** text) { return answer(text, last_fault.c_str()); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return guarded<CUresult>([&] { *value = device_attribute(attribute); });
}

// Every pointer counts as the device's own. The launch then checks it against the tensors.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  return answer(static_cast<CUdeviceptr*>(value), pointer);
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return answer(module, new Module(static_cast<const char*>(image)));
}

CUresult cuModuleUnload(CUmodule module) {
  delete reinterpret_cast<Module*>(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return guarded<CUresult>(
      [&] { answer(function, &reinterpret_cast<Module*>(module)->function(name)); });
}

// Registers and spills are ptxas's to know, and read as zero.
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  return answer(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  return guarded<CUresult>([&] { allow_shared_bytes(function_of(function), value); });
}

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  const Launch shape{{config->gridDimX, config->gridDimY, config->gridDimZ},
                     {config->blockDimX, config->blockDimY, config->blockDimZ},
                     config->sharedMemBytes,
                     arguments};
  return guarded<CUresult>([&] {
    if (config->numAttrs) throw Fault("the stub lacks launch attributes");
    launch(function_of(function), shape, config->hStream);
  });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  return CUresult(encode_tensor_map(map, type, rank, address, sizes, strides, box, steps,
                                    interleave, swizzle, promotion, fill));
}

// Triton links against these, for printing and graphs.
CUresult cuCtxGetLimit(size_t*, CUlimit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return answer(status, CU_STREAM_CAPTURE_STATUS_NONE);
}
