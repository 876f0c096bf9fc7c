// A call that has been checked, kept so that it can run again on other tensors of the same kind.
#include <algorithm>
#include <vector>

#include "common/arguments.h"

namespace ff {
namespace {

// All that checks and dispatch saw of a tensor.
class Kind {
 public:
  explicit Kind(Tensor tensor)
      : device_(tensor->device.device_type),
        dtype_(tensor->dtype),
        shape_(tensor->shape, tensor->shape + tensor->ndim),
        strides_(tensor->strides, tensor->strides + tensor->ndim) {}

  bool matches(Tensor tensor) const {
    return tensor->device.device_type == device_ && tensor->dtype.code == dtype_.code &&
           tensor->dtype.bits == dtype_.bits && tensor->dtype.lanes == dtype_.lanes &&
           std::equal(shape_.begin(), shape_.end(), tensor->shape, tensor->shape + tensor->ndim) &&
           std::equal(strides_.begin(), strides_.end(), tensor->strides);
  }

 private:
  DLDeviceType device_;
  DLDataType dtype_;
  std::vector<int64_t> shape_, strides_;
};

class Shortcut {
 public:
  // The first value is the function, and the others are its arguments. No tensor is kept alive.
  Shortcut(const TVMFFIAny* values, int count) : values_(values, values + count) {
    for (int place = 0; place < count; ++place) {
      if (const Tensor tensor = as_tensor(values[place])) {
        tensors_.emplace_back(place, Kind(tensor));
        values_[place] = {};
      } else if (is_object(values[place])) {
        TVMFFIObjectIncRef(values[place].v_obj);
      }
    }
  }
  Shortcut(const Shortcut&) = delete;
  ~Shortcut() {
    for (const TVMFFIAny& value : values_)
      if (is_object(value)) TVMFFIObjectDecRef(value.v_obj);
  }

  // Takes the tensors in their order, and passes over None. Gives whether they fit, and so it ran.
  int run(const TVMFFIAny* given, int count, TVMFFIAny* result) const {
    TVMFFIAny values[Arguments::kMost + 2];
    std::copy(values_.begin(), values_.end(), values);
    result->type_index = kTVMFFIBool;
    result->v_int64 = false;
    auto next = tensors_.begin();
    for (const TVMFFIAny* value = given; value < given + count; ++value) {
      if (value->type_index == kTVMFFINone) continue;
      const Tensor tensor = as_tensor(*value);
      if (!tensor || next == tensors_.end() || !next->second.matches(tensor)) return 0;
      values[next++->first] = *value;
    }
    if (next != tensors_.end()) return 0;
    result->v_int64 = true;
    TVMFFIAny nothing{};
    return TVMFFIFunctionCall(values[0].v_obj, values + 1, values_.size() - 1, &nothing);
  }

 private:
  static bool is_object(const TVMFFIAny& value) {
    return value.type_index >= kTVMFFIStaticObjectBegin;
  }

  std::vector<TVMFFIAny> values_;
  std::vector<std::pair<int, Kind>> tensors_;
};

}  // namespace
}  // namespace ff

extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_shortcut(void*, const TVMFFIAny* values, int32_t count,
                                                     TVMFFIAny* result) {
  using ff::Shortcut;
  if (count < 1 || count > ff::Arguments::kMost + 2 || values->type_index != kTVMFFIFunction) {
    TVMFFIErrorSetRaisedFromCStr("TypeError", "a shortcut needs a function and its arguments");
    return -1;
  }
  result->type_index = kTVMFFIFunction;
  return TVMFFIFunctionCreate(
      new Shortcut(values, count),
      [](void* self, const TVMFFIAny* given, int32_t number, TVMFFIAny* ran) {
        return static_cast<Shortcut*>(self)->run(given, number, ran);
      },
      [](void* self) { delete static_cast<Shortcut*>(self); },
      reinterpret_cast<TVMFFIObjectHandle*>(&result->v_obj));
}
