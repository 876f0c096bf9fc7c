// Reads the arguments of a TVM FFI call, and exports functions that take them.
#pragma once

#include <tvm/ffi/c_api.h>

#include <exception>

#include "common/params.h"

namespace ff {

using Tensor = const DLTensor*;

class Arguments {
 public:
  explicit Arguments(const TVMFFIAny* values) : next_(values) {}

  Tensor tensor() {
    const TVMFFIAny& value = *next_++;
    if (value.type_index == kTVMFFINone) return nullptr;
    const Tensor tensor = value.type_index == kTVMFFIDLTensorPtr
                              ? static_cast<Tensor>(value.v_ptr)
                              : TVMFFITensorGetDLTensorPtr(value.v_obj);
    device_ = tensor->device.device_id;
    return tensor;
  }
  int64_t integer() { return next_++->v_int64; }
  float real() { return float(next_++->v_float64); }
  Band band() { return {integer(), integer(), integer() != 0}; }
  Launch launch() { return {int(integer()), device_}; }

 private:
  const TVMFFIAny* next_;
  int device_ = 0;
};

template <class T>
T* data_of(Tensor tensor) {
  if (!tensor) return nullptr;
  return reinterpret_cast<T*>(static_cast<char*>(tensor->data) + tensor->byte_offset);
}

// Axes count from the right: 1 is the last.
inline int64_t size_at(Tensor tensor, int axis) {
  return axis <= tensor->ndim ? tensor->shape[tensor->ndim - axis] : 1;
}

inline int64_t stride_at(Tensor tensor, int axis) {
  return size_at(tensor, axis) == 1 ? 0 : tensor->strides[tensor->ndim - axis];
}

inline DType dtype_of(Tensor tensor) {
  if (tensor->dtype.code == kDLBool) return DType::kBool;
  if (tensor->dtype.code == kDLBfloat) return DType::kBFloat16;
  return tensor->dtype.bits == 16 ? DType::kFloat16 : DType::kFloat32;
}

// A packed tensor is (token, head, column).
inline View view_of(Tensor tensor, bool packed = false) {
  if (!tensor) return {};
  return {{data_of<char>(tensor), stride_at(tensor, packed ? 3 : 2), stride_at(tensor, 1),
           dtype_of(tensor)},
          stride_at(tensor, 4),
          stride_at(tensor, packed ? 2 : 3),
          size_at(tensor, 1) * size_at(tensor, 2) * size_at(tensor, 3) * size_at(tensor, 4),
          int(size_at(tensor, 1))};
}

inline int guarded(void (*binding)(Arguments), const TVMFFIAny* values) {
  try {
    binding(Arguments(values));
    return 0;
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
    return -1;
  }
}

}  // namespace ff

#define FF_EXPORT(name)                                                                       \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* values, int32_t, \
                                                     TVMFFIAny*) {                            \
    return ff::guarded(ff::bind_##name, values);                                              \
  }
