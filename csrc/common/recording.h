// A list of calls that have been checked and parsed, to be run many times on the same buffers.
#pragma once

#include <tvm/ffi/c_api.h>

#include <functional>
#include <memory>
#include <vector>

#include "common/params.h"

namespace ff {

// The leading axis of every recorded call is divided evenly among `items` that are independent of
// each other, such as sentences. This names those from `begin` to `end`.
struct Part {
  int64_t begin, end, items;

  int64_t first_of(int64_t rows) const { return rows / items * begin; }
  int64_t count_of(int64_t rows) const { return rows / items * (end - begin); }
};

// Each kind of call that can be recorded has such a function.
inline LayerNorm narrowed(LayerNorm call, Part part) {
  const int64_t first = part.first_of(call.rows);
  for (Matrix* rows : {&call.x, &call.residual, &call.out, &call.sum})
    if (*rows) *rows = rows->from(first);
  if (call.moments) call.moments += first;
  call.rows = part.count_of(call.rows);
  return call;
}

// For attention over pages, which all items share.
inline Attention narrowed(Attention call, Part part) {
  const int64_t first = part.first_of(call.batch);
  for (View* view : {&call.q, &call.out}) view->data = view->matrix(first, 0).data;
  call.pages.table += first * call.pages.blocks;
  if (call.key_lengths) call.key_lengths += first;
  call.row_max = call.inverse_sum = nullptr;  // only a backward pass would read them
  call.batch = call.sequences = part.count_of(call.batch);
  return call;
}

template <class Call>
bool can_narrow(const Call&) {
  return true;
}
inline bool can_narrow(const LayerNorm& call) { return !call.dropout; }
inline bool can_narrow(const Attention& call) {
  return call.pages && !(call.mask || call.bias || call.alibi_slopes || call.dropout || call.lse);
}

struct Recording {
  std::vector<std::function<void(Part, Launch)>> calls;
  std::vector<std::shared_ptr<void>> tensors;  // keeps the calls' buffers alive

  void hold(TVMFFIObjectHandle tensor) {
    TVMFFIObjectIncRef(tensor);
    tensors.emplace_back(tensor, [](void* held) { TVMFFIObjectDecRef(held); });
  }
};

// While this is set, the thread's calls are added to it and do not run.
inline thread_local Recording* open_recording = nullptr;

}  // namespace ff
