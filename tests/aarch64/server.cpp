// Runs under qemu, and calls the aarch64 library for remote.py: server LIBRARY MEMORY
//
// A request is a function's name, a count, and that many values. Tensors lie in the file MEMORY,
// which both sides map. The reply is a line, empty unless the call failed.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

#include <deque>
#include <iostream>
#include <string>
#include <vector>

namespace {

std::string error;

// What a TVMFFIAny points to.
struct Payload {
  struct {
    TVMFFIObject header;
    TVMFFIByteArray bytes;
  } string;
  std::string text;
  DLTensor tensor;
  std::vector<int64_t> sizes_and_strides;
};

template <class T = int64_t>
T next() {
  T value;
  std::cin >> value;
  return value;
}

TVMFFIAny read_value(Payload& payload, char* memory) {
  TVMFFIAny value{};
  const std::string kind = next<std::string>();
  if (kind == "int" || kind == "bool") {
    value.type_index = kind == "int" ? kTVMFFIInt : kTVMFFIBool;
    value.v_int64 = next();
  } else if (kind == "float") {
    value.type_index = kTVMFFIFloat;
    value.v_float64 = strtod(next<std::string>().c_str(), nullptr);
  } else if (kind == "str") {
    std::getline(std::cin >> std::ws, payload.text);
    payload.string.bytes = {payload.text.data(), payload.text.size()};
    value.type_index = kTVMFFIStr;
    value.v_obj = &payload.string.header;
  } else if (kind == "tensor") {
    DLTensor& tensor = payload.tensor;
    tensor.data = memory + next();
    tensor.dtype = {uint8_t(next()), uint8_t(next()), 1};
    tensor.ndim = next();
    for (int i = 0; i < 2 * tensor.ndim; ++i) payload.sizes_and_strides.push_back(next());
    tensor.shape = payload.sizes_and_strides.data();
    tensor.strides = tensor.shape + tensor.ndim;
    value.type_index = kTVMFFIDLTensorPtr;
    value.v_ptr = &tensor;
  }
  return value;
}

}  // namespace

void TVMFFIErrorSetRaisedFromCStr(const char*, const char* message) { error = message; }

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_LAZY);
  if (!library) return std::cerr << dlerror() << std::endl, 1;
  const int file = open(arguments[2], O_RDWR);
  void* memory =
      mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  for (std::string name; std::cin >> name; error.clear()) {
    std::deque<Payload> payloads(next());
    std::vector<TVMFFIAny> values;
    for (Payload& payload : payloads)
      values.push_back(read_value(payload, static_cast<char*>(memory)));
    const auto function =
        reinterpret_cast<TVMFFISafeCallType>(dlsym(library, ("__tvm_ffi_" + name).c_str()));
    TVMFFIAny result{};
    function(nullptr, values.data(), values.size(), &result);
    std::cout << error << std::endl;
  }
}
