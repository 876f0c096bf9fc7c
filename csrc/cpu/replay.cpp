// Runs a recorded step over and over, on the items that are still going.
#include <algorithm>

#include "common/arguments.h"
#include "cpu/workers.h"

namespace ff {
namespace {

// The arguments of a replay. The first axis of each tensor of the state counts the items, and the
// first tensor, of int32, is nonzero for those that are still going.
struct Replay {
  int64_t live, steps, items_per_thread;
  int workers;
  std::vector<Tensor> state;

  int64_t items() const { return state[0]->shape[0]; }

  void swap_items(int64_t a, int64_t b) const {
    for (const Tensor tensor : state) {
      const int64_t bytes =
          count_rows(tensor) * size_at(tensor, 1) / items() * tensor->dtype.bits / 8;
      char* data = data_of<char>(tensor);
      std::swap_ranges(data + a * bytes, data + (a + 1) * bytes, data + b * bytes);
    }
  }

  void move_finished_to_the_back() {
    const int32_t* going = data_of<int32_t>(state[0]);
    for (int64_t item = live - 1; item >= 0; --item)
      if (!going[item] && item != --live) swap_items(item, live);
  }

  // With enough items, each thread takes its own through the whole step and waits for no other.
  // With few, reading the weights is the work, and the threads share each call.
  void step(const Recording& recording) const {
    const int shares = live >= items_per_thread * workers ? workers : 1;
    parallel_for(shares, shares, [&](int64_t index) {
      const Share share(live, index, shares);
      for (const auto& call : recording.calls)
        call({share.begin, share.end, items()}, {workers / shares, 0});
    });
  }
};

int replay(void* recording, const TVMFFIAny* values, int32_t count, TVMFFIAny* result) {
  return reporting_errors([&] {
    Replay run{values[0].v_int64, values[1].v_int64, values[2].v_int64, int(values[3].v_int64)};
    for (int index = 4; index < count; ++index)
      run.state.push_back(TVMFFITensorGetDLTensorPtr(values[index].v_obj));
    for (; run.live && run.steps; --run.steps) {
      run.step(*static_cast<const Recording*>(recording));
      run.move_finished_to_the_back();
    }
    result->type_index = kTVMFFIInt;
    result->v_int64 = run.live;
  });
}

}  // namespace
}  // namespace ff

// Gives the function that replays the recording, and owns it.
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_start_recording(void*, const TVMFFIAny*, int32_t,
                                                            TVMFFIAny* result) {
  ff::open_recording = new ff::Recording;
  result->type_index = kTVMFFIFunction;
  return TVMFFIFunctionCreate(
      ff::open_recording, ff::replay, [](void* self) { delete static_cast<ff::Recording*>(self); },
      reinterpret_cast<TVMFFIObjectHandle*>(&result->v_obj));
}

extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_stop_recording(void*, const TVMFFIAny*, int32_t,
                                                           TVMFFIAny*) {
  ff::open_recording = nullptr;
  return 0;
}
