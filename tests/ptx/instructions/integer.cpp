// Integer and bit operations. Results wrap, since this is compiled with -fwrapv.
#include "instructions/lanewise.h"

namespace ptx {
namespace {

template <class T>
using Doubled = std::conditional_t<
    std::is_signed_v<T>,
    std::conditional_t<sizeof(T) == 2, int32_t,
                       std::conditional_t<sizeof(T) == 4, int64_t, __int128>>,
    std::conditional_t<sizeof(T) == 2, uint32_t,
                       std::conditional_t<sizeof(T) == 4, uint64_t, unsigned __int128>>>;

uint64_t low_bits(uint32_t count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

// Those for which the sign makes no difference.
template <class T>
Handler decode_signless(Opcode& opcode) {
  const std::string_view name = opcode.name;
  if (name == "add") return lanewise([](T a, T b) -> T { return a + b; });
  if (name == "sub") return lanewise([](T a, T b) -> T { return a - b; });
  if (name == "neg") return lanewise([](T a) -> T { return -a; });
  if (name == "and") return lanewise([](T a, T b) -> T { return a & b; });
  if (name == "or") return lanewise([](T a, T b) -> T { return a | b; });
  if (name == "xor") return lanewise([](T a, T b) -> T { return a ^ b; });
  if (name == "not") return lanewise([](T a) -> T { return ~a; });
  if (name == "shl")
    return lanewise(
        [](T a, uint32_t count) -> T { return count < 8 * sizeof(T) ? a << count : 0; });
  if (name == "mul" && opcode.take("lo")) return lanewise([](T a, T b) -> T { return a * b; });
  if (name == "mad" && opcode.take("lo"))
    return lanewise([](T a, T b, T c) -> T { return a * b + c; });
  if (name == "popc") return lanewise([](T a) { return std::popcount(a); });
  if (name == "clz") return lanewise([](T a) { return std::countl_zero(a); });
  if (name == "brev")
    return lanewise([](T a) {
      T reversed = 0;
      for (size_t bit = 0; bit < 8 * sizeof(T); ++bit) reversed = reversed << 1 | (a >> bit & 1);
      return reversed;
    });
  if (name == "bfi")
    return lanewise([](T field, T base, uint8_t start, uint8_t size) -> T {
      if (start >= 8 * sizeof(T)) return base;
      const T place = low_bits(size) << start;
      return (base & ~place) | (field << start & place);
    });
  return nullptr;
}

template <class T>
Outcome compare(Warp& warp, const Instruction& instruction, Mask lanes) {
  const int relation = instruction.variant;
  return map_lanes(warp, instruction, lanes, [=](T a, T b) { return related(a, b, relation); });
}

template <class T>
Handler decode_typed(Opcode& opcode, Instruction& instruction) {
  using Wide = Doubled<T>;
  constexpr uint32_t kBits = 8 * sizeof(T);
  const std::string_view name = opcode.name;
  if (name == "setp" && instruction.operands.size() == 3) {
    instruction.variant = take_relation(opcode);
    return compare<T>;
  }
  if (name == "shr")
    return lanewise([](T a, uint32_t count) -> T {
      return count < kBits ? a >> count : a >> (kBits - 1) >> 1;
    });
  if (name == "abs") return lanewise([](T a) -> T { return a < 0 ? -a : a; });
  if (name == "min" && opcode.take("relu"))
    return lanewise([](T a, T b) { return std::max<T>(std::min(a, b), 0); });
  if (name == "max" && opcode.take("relu"))
    return lanewise([](T a, T b) { return std::max<T>(std::max(a, b), 0); });
  if (name == "min") return lanewise([](T a, T b) { return std::min(a, b); });
  if (name == "max") return lanewise([](T a, T b) { return std::max(a, b); });
  // Dividing by zero gives an unspecified value and no trap, and masked lanes do it.
  if (name == "div")
    return lanewise([](T a, T b) -> T { return !b ? -1 : b < 0 && b == T(-1) ? -a : a / b; });
  if (name == "rem")
    return lanewise([](T a, T b) -> T { return !b ? -1 : b < 0 && b == T(-1) ? 0 : a % b; });
  if (name == "mul" && opcode.take("hi"))
    return lanewise([](T a, T b) -> T { return Wide(a) * b >> kBits; });
  if (name == "mad" && opcode.take("hi"))
    return lanewise([](T a, T b, T c) -> T { return (Wide(a) * b >> kBits) + c; });
  if constexpr (kBits < 64) {
    if (name == "mul" && opcode.take("wide")) return lanewise([](T a, T b) { return Wide(a) * b; });
    if (name == "mad" && opcode.take("wide"))
      return lanewise([](T a, T b, Wide c) { return Wide(a) * b + c; });
  }
  if (name == "bfe")
    return lanewise([](T a, uint8_t start, uint8_t size) -> T {
      const Wide shifted = Wide(a) >> (start < kBits ? start : kBits);
      if (!size || size >= kBits) return size ? shifted : 0;
      return T(shifted << (kBits - size)) >> (kBits - size);
    });
  if (name == "bfind") {
    const auto highest = [](T a) { return int(std::bit_width(uint64_t(a < 0 ? ~a : a))) - 1; };
    using Highest = decltype(highest);
    if (!opcode.take("shiftamt")) return lanewise(highest);
    return lanewise([](T a) { return Highest{}(a) < 0 ? -1 : int(kBits) - 1 - Highest{}(a); });
  }
  return decode_signless<std::make_unsigned_t<T>>(opcode);
}

uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selectors) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t selector = selectors >> 4 * i;
    const uint32_t byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 0xff;
    // The selector's top bit asks for the byte's sign.
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

uint32_t look_up_bits(uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
  uint32_t result = 0;
  for (int row = 0; row < 8; ++row)
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

Outcome funnel_shift(Warp& warp, const Instruction& instruction, Mask lanes) {
  const bool left = instruction.variant, clamp = instruction.saturate;
  return map_lanes(warp, instruction, lanes, [=](uint32_t low, uint32_t high, uint32_t count) {
    count = clamp ? std::min(count, 32u) : count % 32;
    return uint32_t((uint64_t(high) << 32 | low) >> (left ? 32 - count : count));
  });
}

}  // namespace

Handler decode_integer(Opcode& opcode, Instruction& instruction) {
  using U = uint32_t;
  const Type type = instruction.type;
  if (type.floating() || !type.bits) return nullptr;
  if (opcode.name == "prmt") return lanewise([](U a, U b, U c) { return permute_bytes(a, b, c); });
  if (opcode.name == "lop3")
    return lanewise([](U a, U b, U c, U table) { return look_up_bits(a, b, c, table); });
  if (opcode.name == "shf") {
    instruction.variant = opcode.take_one({"r", "l"});
    instruction.saturate = opcode.take_one({"wrap", "clamp"});
    return funnel_shift;
  }
  const bool is_signed = type.kind == Kind::kSigned;
  if (type.bits == 16)
    return (is_signed ? decode_typed<int16_t> : decode_typed<uint16_t>)(opcode, instruction);
  if (type.bits == 64)
    return (is_signed ? decode_typed<int64_t> : decode_typed<uint64_t>)(opcode, instruction);
  return (is_signed ? decode_typed<int32_t> : decode_typed<uint32_t>)(opcode, instruction);
}

}  // namespace ptx
