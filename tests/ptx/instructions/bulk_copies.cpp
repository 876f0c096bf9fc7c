// TMA: copies of boxes of a tensor, or of plain ranges, between global and shared memory.
#include <cstring>

#include "instructions/formats.h"
#include "instructions/memory.h"
#include "instructions/tensor_map.h"

namespace ptx {

void TensorMap::check() const {
  const auto require = [](bool holds, const char* rule) {
    if (!holds) throw Fault(std::string("in a tensor map, ") + rule);
  };
  require(1 <= rank && rank <= kMostAxes, "the rank must be from 1 to 5");
  require(address % 16 == 0, "the address must be a multiple of 16");
  for (uint32_t axis = 0; axis < rank; ++axis) {
    require(sizes[axis] > 0, "no size may be 0");
    require(1 <= box[axis] && box[axis] <= 256, "a box's sides must be from 1 to 256");
    require(!axis || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40),
            "strides must be multiples of 16 bytes, below 2^40");
  }
  const uint32_t row = box[0] * element.bytes();
  require(row % 16 == 0, "a box's rows must be multiples of 16 bytes");
  require(swizzle <= 3 && (!swizzle || row == span()),
          "the executor wants a box's rows to be as wide as the swizzle");
}

namespace {

constexpr int kPiece = SharedMemory::kCell;
constexpr int kPlainStore = -1;

// Sixteen bytes of a copy. Only the first `inside` of them are in the tensor.
struct Piece {
  uint32_t shared;
  uint64_t global;
  int inside;
};

struct Copy {
  Type element;
  bool fills_nan;
  std::vector<Piece> pieces;
};

TensorMap read_map(Warp& warp, uint64_t address, int lane) {
  const Location at = locate(Space::kGeneric, address);
  if (at.address % 64 || at.space == Space::kShared || at.space == Space::kLocal)
    throw Fault("a tensor map must be a __grid_constant__ or global, and aligned to 64 bytes");
  char bytes[128];
  for (int i = 0; i < 128; i += kPiece)
    memcpy(bytes + i, read(warp, {at.space, at.address + i}, kPiece, lane), kPiece);
  TensorMap map;
  memcpy(&map, bytes, sizeof map);
  map.check();
  return map;
}

// The tensor's argument is [map, {coordinates}].
Copy plan_box(Warp& warp, const Instruction& instruction, int argument, uint32_t shared, int lane) {
  const TensorMap map = read_map(warp, warp.address(instruction, argument, lane), lane);
  if (int(map.rank) != instruction.arguments[argument].size - 1)
    throw Fault("the coordinates do not match the tensor map's rank");
  if (shared % 128) throw Fault("a box in shared memory must be aligned to 128 bytes");
  const auto corner = [&](int axis) {
    return int64_t(warp.get<int32_t>(instruction.at(argument, 1 + axis), lane));
  };
  const int64_t each = map.element.bytes(), left = corner(0) * each, width = map.sizes[0] * each;
  if (left % 16) throw Fault("a box must start at a multiple of 16 bytes");
  uint32_t rows = 1;
  for (uint32_t axis = 1; axis < map.rank; ++axis) rows *= map.box[axis];
  Copy copy{map.element, map.fills_nan};
  for (uint32_t row = 0; row < rows; ++row) {
    uint64_t start = map.address;
    bool inside = true;
    for (uint32_t axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      const int64_t index = corner(axis) + rest % map.box[axis];
      inside &= 0 <= index && index < map.sizes[axis];
      start += index * map.strides[axis - 1];
    }
    for (int64_t at = left; at < left + map.box[0] * each; at += kPiece, shared += kPiece) {
      const int size = inside && at >= 0 ? std::clamp<int64_t>(width - at, 0, kPiece) : 0;
      copy.pieces.push_back({swizzled(shared, map.span()), start + at, size});
    }
  }
  return copy;
}

Copy plan(Warp& warp, const Instruction& instruction, int global_argument, int lane) {
  const uint32_t shared = warp.address(instruction, 1 - global_argument, lane);
  Copy copy{instruction.type.bits ? instruction.type : Type{Kind::kBits, 8}};
  if (instruction.arguments[global_argument].size > 1)
    copy = plan_box(warp, instruction, global_argument, shared, lane);
  else {
    const uint64_t global = warp.address(instruction, global_argument, lane);
    const uint32_t bytes = warp.get(instruction.at(2), lane);
    if ((global | bytes) % kPiece) throw Fault("a bulk copy must be aligned to 16 bytes");
    for (uint32_t at = 0; at < bytes; at += kPiece)
      copy.pieces.push_back({shared + at, global + at, kPiece});
  }
  if (warp.block->counting) {
    for (const Piece& piece : copy.pieces) instruction.counts.global_bytes += piece.inside;
    instruction.counts.sectors = instruction.counts.global_bytes / 32;
    instruction.counts.shared_bytes += copy.pieces.size() * kPiece;
  }
  return copy;
}

// A whole piece goes at once, and a ragged one by elements.
int step_for(const Copy& copy, const Piece& piece) {
  return piece.inside == kPiece ? kPiece : copy.element.bytes();
}

Outcome load(Warp& warp, const Instruction& instruction, Mask lanes) {
  Block& block = *warp.block;
  for_lanes(lanes, [&](int lane) {
    const Copy copy = plan(warp, instruction, 1, lane);
    const int signalled = instruction.arguments[2].address ? 2 : 3;
    Mbarrier& barrier = find_mbarrier(warp, warp.address(instruction, signalled, lane));
    const int index = &barrier - block.mbarriers.data();
    for (const Piece& piece : copy.pieces) {
      char data[kPiece];
      memset(data, copy.fills_nan ? 0xff : 0, kPiece);
      for (int at = 0, step = step_for(copy, piece); at < piece.inside; at += step)
        memcpy(data + at, block.global.read(piece.global + at, step, warp.as(lane)), step);
      block.shared.deliver(piece.shared, data, index, barrier.phases + 1, warp.as());
    }
    count_off(barrier, index, 0, copy.pieces.size() * kPiece);
  });
  return Outcome::kSignalled;
}

// `variant` is the reduction.
Outcome store(Warp& warp, const Instruction& instruction, Mask lanes) {
  Block& block = *warp.block;
  for_lanes(lanes, [&](int lane) {
    const Copy copy = plan(warp, instruction, 0, lane);
    const bool plain = instruction.variant == kPlainStore;
    for (const Piece& piece : copy.pieces) {
      const char* data = block.shared.borrow(piece.shared, warp.as_async_proxy());
      warp.bulk_stores.add(piece.shared, kPiece, lane);
      const int step = plain ? step_for(copy, piece) : copy.element.bytes();
      for (int at = 0; at < piece.inside; at += step) {
        if (plain) {
          block.global.write(piece.global + at, step, data + at, warp.as(lane));
          continue;
        }
        uint64_t value = 0;
        memcpy(&value, data + at, step);
        reduce_into(block.global.modify(piece.global + at, step, warp.as(lane)), value,
                    copy.element, Reduction(instruction.variant));
      }
    }
  });
  return Outcome::kDone;
}

Outcome wait_for_stores(Warp& warp, const Instruction& instruction, Mask lanes) {
  warp.bulk_stores.wait(lanes, warp.get(instruction.at(0), 0), [&](const Pending& piece) {
    warp.block->shared.give_back(piece.address, warp.as());
  });
  return Outcome::kDone;
}

enum Field { kAddress, kRank, kBox, kSize, kStride, kStep, kElement, kSwizzle, kInterleave, kFill };

// tensormap.replace [map]{, axis}, value: how a kernel builds a map in shared memory.
Outcome replace_field(Warp& warp, const Instruction& instruction, Mask lanes) {
  constexpr const char* kElements[] = {"u8",  "u16", "u32", "s32", "u64", "s64",
                                       "f16", "f32", "f32", "f64", "bf16"};
  for_lanes(lanes, [&](int lane) {
    const uint32_t address = warp.address(instruction, 0, lane);
    const uint32_t axis = warp.get(instruction.at(1), lane);
    const uint64_t value = warp.bits(instruction.operands.back(), lane);
    warp.block->shared.modify(address + 128 - kPiece, kPiece, warp.as());
    auto& map =
        *reinterpret_cast<TensorMap*>(warp.block->shared.modify(address, kPiece, warp.as()));
    const int field = instruction.variant;
    if (field == kAddress) map.address = value;
    else if (field == kRank) map.rank = value + 1;
    else if (field == kBox) map.box[axis] = value;
    else if (field == kSize) map.sizes[axis] = value;
    else if (field == kStride) map.strides[axis] = value;
    else if (field == kSwizzle) map.swizzle = value;
    else if (field == kFill) map.fills_nan = value;
    else if (field == kElement && value < std::size(kElements))
      map.element = *type_named(kElements[value]);
    else if (value != (field == kStep)) throw Fault("the executor lacks this kind of tensor map");
  });
  return Outcome::kDone;
}

Outcome publish_map(Warp& warp, const Instruction& instruction, Mask lanes) {
  const int lane = std::countr_zero(lanes);
  for (int at = 0; at < 128; at += kPiece) {
    const char* data =
        warp.block->shared.read(warp.address(instruction, 1, lane) + at, kPiece, warp.as());
    warp.block->global.write(warp.address(instruction, 0, lane) + at, kPiece, data, warp.as());
  }
  return Outcome::kDone;
}

}  // namespace

Handler decode_bulk_copy(Opcode& opcode, Instruction& instruction) {
  if (opcode.name == "tensormap") {
    opcode.ignore(
        {"tile", "global", "shared::cta", "b1024", "tensormap::generic", "sync", "aligned"});
    opcode.ignore_ordering();
    if (opcode.take("cp_fenceproxy")) return publish_map;
    instruction.variant = opcode.take_one({"global_address", "rank", "box_dim", "global_dim",
                                           "global_stride", "element_stride", "elemtype",
                                           "swizzle_mode", "interleave_layout", "fill_mode"});
    return opcode.take("replace") ? replace_field : nullptr;
  }
  if (opcode.name != "cp" || !opcode.take("bulk")) return nullptr;
  opcode.ignore({"async", "tensor", "1d", "2d", "3d", "4d", "5d", "tile", "global", "shared::cta",
                 "shared::cluster", "L2::cache_hint", "reduce", "noftz", "read"});
  if (opcode.take("prefetch")) return opcode.take("L2"), do_nothing;
  if (opcode.take("wait_group")) return wait_for_stores;
  if (opcode.take("commit_group"))
    return [](Warp& warp, const Instruction&, Mask lanes) {
      warp.bulk_stores.commit(lanes);
      return Outcome::kDone;
    };
  instruction.variant = take_reduction(opcode);
  if (opcode.take("bulk_group")) return store;
  return opcode.take("mbarrier::complete_tx::bytes") ? load : nullptr;
}

}  // namespace ptx
