// Loading on Hopper. One warp produces tiles with TMA, and two warpgroups consume them.
#pragma once

#include <cudaTypedefs.h>

#include "cuda/attention/hopper/ptx.cuh"
#include "cuda/attention/tile.cuh"
#include "cuda/attention/walk.cuh"

namespace ff {

constexpr int kConsumerWarps = 8, kConsumerThreads = 32 * kConsumerWarps;
// Registers move between whole warpgroups, so the producer has three idle companions.
constexpr int kPipelineThreads = kConsumerThreads + 128;

// Buffers that the producer fills and the consumers read, in turn. Each side counts its own turns.
template <class Slot, int Stages>
class Ring {
 public:
  FF_DEVICE void initialise() {
    unrolled<Stages>([&](int stage) {
      full_[stage].initialise(1);
      empty_[stage].initialise(kConsumerWarps);
    });
  }

  // One lane calls load(slot, barrier), which must start copies into all of the slot.
  template <class Load>
  FF_DEVICE void fill(unsigned turn, Load load) {
    empty_[turn % Stages].wait(turn / Stages % 2 ^ 1);
    __syncwarp();
    if (lane_id() > 0) return;
    full_[turn % Stages].arrive_expecting(sizeof(Slot));
    load(slots_[turn % Stages], full_[turn % Stages]);
  }

  FF_DEVICE const Slot& acquire(unsigned turn) {
    full_[turn % Stages].wait(turn / Stages % 2);
    return slots_[turn % Stages];
  }

  FF_DEVICE void release(unsigned turn) {
    __syncwarp();
    if (lane_id() == 0) empty_[turn % Stages].arrive();
  }

 private:
  Slot slots_[Stages];
  Barrier full_[Stages], empty_[Stages];
};

// A tensor as TMA reads it, `Rows` rows at a time.
//
// TMA gives zeros only outside a tensor's axes, but a packed sequence ends in the middle of one. So
// rows get two axes with the same stride: one of `Rows` rows, and one that says where those end. A
// box that starts part of the way along the first runs off it where the sequence ends.
template <int Rows>
class TensorMap {
 public:
  TensorMap(const View& view, int64_t batch, int heads, int64_t rows)
      : has_heads_(view.head_stride), has_batch_(view.batch_stride) {
    const auto bytes = [&](int64_t stride) {
      return cuuint64_t(2 * (stride ? stride : view.row_stride));
    };
    const cuuint64_t sizes[] = {cuuint64_t(view.width), Rows, cuuint64_t(rows + 1),
                                cuuint64_t(has_heads_ ? heads : 1),
                                cuuint64_t(has_batch_ ? batch : 1)};
    const cuuint64_t strides[] = {bytes(view.row_stride), bytes(view.row_stride),
                                  bytes(view.head_stride), bytes(view.batch_stride)};
    const cuuint32_t box[] = {64, Rows, 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
    const CUresult status =
        encoder()(&map_, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, view.data - Rows * strides[0], sizes,
                  strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS)
      throw std::runtime_error("CUDA refused a tensor map, with error " + std::to_string(status));
  }

  // Starts filling a tile with up to `rows` rows, and zeros after them.
  template <int Width>
  FF_DEVICE void load(Tile<Rows, Width>& tile, int batch, int head, int first, int rows,
                      Barrier& barrier) const {
    const int count = lesser(rows, Rows);
    unrolled<Width / 64>([&](int panel) {
      copy_box(
          tile.bytes + panel * tile.kPanelBytes, map_,
          {64 * panel, Rows - count, first + count, has_heads_ ? head : 0, has_batch_ ? batch : 0},
          barrier);
    });
  }

 private:
  // Looked up through the runtime, so that the library loads where there is no driver.
  static PFN_cuTensorMapEncodeTiled_v12000 encoder() {
    static void* const found = [] {
      void* function = nullptr;
      check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                             cudaEnableDefault),
            "looking up cuTensorMapEncodeTiled");
      return function;
    }();
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(found);
  }

  CUtensorMap map_;
  bool has_heads_, has_batch_;  // an axis that broadcasts has size 1 here
};

template <int Rows>
struct QueryMap : TensorMap<Rows> {
  QueryMap(const Attention& call, const View& view)
      : TensorMap<Rows>(view, call.batch, call.heads, call.queries) {}

  template <class Target>
  FF_DEVICE void fetch(Target& tile, const Work& work, int head, int query,
                       Barrier& barrier) const {
    const Sequence& sequence = work.sequence;
    this->load(tile, sequence.batch, head, sequence.first_query + query, sequence.queries - query,
               barrier);
  }
};

template <int Rows>
struct KeyMap : TensorMap<Rows> {
  KeyMap(const Attention& call, const View& view)
      : TensorMap<Rows>(view, call.batch, call.kv_heads, call.keys) {}

  template <class Target>
  FF_DEVICE void fetch(Target& tile, const Work& work, int key, Barrier& barrier) const {
    const Sequence& sequence = work.sequence;
    this->load(tile, sequence.batch, work.kv_head, sequence.first_key + key, sequence.keys - key,
               barrier);
  }
};

// Replaces what one warp reads. The producer runs ahead, so each warp has its own `Work`.
FF_DEVICE void publish_to_warp(Work& shared, const Work& work) {
  __syncwarp();
  if (lane_id() == 0) shared = work;
  __syncwarp();
}

// Gives each warp its role: produce(warp) or consume(warp). Consumers come first.
template <int ProducerRegisters, class Shared, class Produce, class Consume>
FF_DEVICE void run_pipeline(Shared& shared, Produce produce, Consume consume) {
  if (threadIdx.x == 0) {
    shared.initialise();
    fence_for_async_proxy();
  }
  __syncthreads();
  const int warp = uniform_warp_id();
  constexpr int kLaunchRegisters = 65536 / kPipelineThreads / 8 * 8;
  if (warp < kConsumerWarps) {
    grow_registers<(3 * kLaunchRegisters - ProducerRegisters) / 2>();
    consume(warp);
  } else {
    shrink_registers<ProducerRegisters>();
    if (warp == kConsumerWarps) produce(warp);
  }
}

}  // namespace ff
