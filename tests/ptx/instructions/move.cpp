// Instructions that only move bits: mov, selp, cvta and conversions between integers.
#include "instructions/addresses.h"
#include "instructions/formats.h"
#include "instructions/lanewise.h"

namespace ptx {
namespace {

// mov.b32 d, {a, b} and the like. The first element has the lowest bits.
Outcome pack(Warp& warp, const Instruction& instruction, Mask lanes) {
  const int count = instruction.arguments[1].size;
  const Type part{Kind::kBits, instruction.type.bits / count};
  for_lanes(lanes, [&](int lane) {
    uint64_t whole = 0;
    for (int i = 0; i < count; ++i)
      whole |= extend(warp.get(instruction.at(1, i), lane), part) << i * part.bits;
    warp.set(instruction.at(0), lane, whole);
  });
  return Outcome::kDone;
}

Outcome unpack(Warp& warp, const Instruction& instruction, Mask lanes) {
  const int count = instruction.arguments[0].size, bits = instruction.type.bits / count;
  for (int i = 0; i < count; ++i) {
    Plane part = warp.planes(instruction.at(1))[i * bits / 32];
    for (uint32_t& word : part.lane) word >>= i * bits % 32;
    warp.set_plane(instruction.at(0, i).slot, part, lanes);
  }
  return Outcome::kDone;
}

Outcome convert_integer(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Type to = instruction.type, from = instruction.source_type;
  return map_lanes(warp, instruction, lanes,
                   [=](uint64_t a) { return extend(extend(a, from), to); });
}

// `variant` says whether the address is leaving the generic space.
Outcome convert_address(Warp& warp, const Instruction& instruction, Mask lanes) {
  const uint64_t window = window_of(instruction.space),
                 step = instruction.variant ? -window : window;
  return map_lanes(warp, instruction, lanes, [=](uint64_t address) { return address + step; });
}

}  // namespace

Handler decode_move(Opcode& opcode, Instruction& instruction) {
  using U = uint32_t;
  const Type to = instruction.type, from = instruction.source_type;
  if (opcode.name == "mov") {
    if (instruction.arguments[0].size > 1) return unpack;
    if (instruction.arguments[1].size == 2 && to.bits == 32)
      return lanewise([](uint16_t low, U high) { return low | high << 16; });
    if (instruction.arguments[1].size > 1) return pack;
    return to.bits == 64 ? lanewise([](uint64_t a) { return a; }) : lanewise([](U a) { return a; });
  }
  if (opcode.name == "selp")
    return to.bits == 64 ? lanewise([](uint64_t a, uint64_t b, U p) { return p & 1 ? a : b; })
                         : lanewise([](U a, U b, U p) { return p & 1 ? a : b; });
  if (opcode.name == "cvta") {
    instruction.variant = opcode.take("to");
    instruction.space = opcode.take_space();
    return convert_address;
  }
  if (opcode.name != "cvt" || to.floating() || from.floating()) return nullptr;
  if (to.bits != 64 || from.bits != 32) return convert_integer;
  return from.kind == Kind::kSigned ? lanewise([](int32_t a) { return int64_t(a); })
                                    : lanewise([](U a) { return uint64_t(a); });
}

}  // namespace ptx
