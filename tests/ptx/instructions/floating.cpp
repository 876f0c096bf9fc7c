// Floating-point arithmetic and conversions. The common fp32 forms are vectorised, and the rest go
// through double. Approximate instructions are exact here, but for tanh and div.approx.
#include <map>

#include "instructions/formats.h"
#include "instructions/lanewise.h"

namespace ptx {
namespace {

using Formula = double (*)(double, double, double);

// A NaN loses, and +0 is above -0.
float larger(float a, float b) {
  const float tied = std::bit_cast<float>(std::bit_cast<uint32_t>(a) & std::bit_cast<uint32_t>(b));
  return a == b ? tied : (a > b) | (b != b) ? a : b;
}

float smaller(float a, float b) { return -larger(-a, -b); }

// tanh.approx may be off by 2^-11 of its value.
double coarse_tanh(double x) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(float(std::tanh(x))) & ~0xfffu);
}

Formula formula_for(Opcode& opcode) {
  using D = double;
  static const std::map<std::string_view, Formula> kFormulas = {
      {"add", [](D a, D b, D) { return a + b; }},
      {"sub", [](D a, D b, D) { return a - b; }},
      {"mul", [](D a, D b, D) { return a * b; }},
      {"fma", [](D a, D b, D c) { return std::fma(a, b, c); }},
      {"div", [](D a, D b, D) { return a / b; }},
      {"rcp", [](D a, D, D) { return 1 / a; }},
      {"neg", [](D a, D, D) { return -a; }},
      {"abs", [](D a, D, D) { return std::fabs(a); }},
      {"max", [](D a, D b, D) { return std::fmax(a, b); }},
      {"min", [](D a, D b, D) { return std::fmin(a, b); }},
      {"copysign", [](D a, D b, D) { return std::copysign(b, a); }},
      {"sqrt", [](D a, D, D) { return std::sqrt(a); }},
      {"rsqrt", [](D a, D, D) { return 1 / std::sqrt(a); }},
      {"ex2", [](D a, D, D) { return std::exp2(a); }},
      {"lg2", [](D a, D, D) { return std::log2(a); }},
      {"sin", [](D a, D, D) { return std::sin(a); }},
      {"cos", [](D a, D, D) { return std::cos(a); }},
      {"tanh", [](D a, D, D) { return coarse_tanh(a); }},
  };
  if (opcode.name == "div" && opcode.take("approx"))
    return [](D a, D b, D) { return a * flushed(1 / b); };
  if (opcode.name == "max" && opcode.take("NaN"))
    return [](D a, D b, D) { return a != a || b != b ? NAN : std::fmax(a, b); };
  if (opcode.name == "min" && opcode.take("NaN"))
    return [](D a, D b, D) { return a != a || b != b ? NAN : std::fmin(a, b); };
  opcode.ignore({"approx", "full"});
  const auto found = kFormulas.find(opcode.name);
  return found == kFormulas.end() ? nullptr : found->second;
}

double source_value(uint64_t bits, Type type, bool flush) {
  const double value = decode_number(bits, type);
  return flush && type.is_f32() ? flushed(value) : value;
}

uint64_t result_bits(double value, const Instruction& instruction) {
  if (instruction.saturate) value = value > 0 ? std::min(value, 1.0) : 0;
  if (instruction.flush && std::fabs(value) < FLT_MIN) value = std::copysign(0, value);
  return encode_number(value, instruction.type, instruction.rounding);
}

Outcome evaluate(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Type type = instruction.type;
  for_lanes(lanes, [&](int lane) {
    uint64_t result = 0;
    for (int shift = 0; shift <= 16 * type.pair; shift += 16) {
      double x[3] = {};
      for (size_t i = 1; i < instruction.operands.size(); ++i)
        x[i - 1] = source_value(warp.bits(instruction.operands[i], lane) >> shift, type,
                                instruction.flush);
      result |= result_bits(instruction.formula(x[0], x[1], x[2]), instruction) << shift;
    }
    warp.set(instruction.operands[0], lane, result);
  });
  return Outcome::kDone;
}

Handler vectorised(std::string_view name, bool flush) {
  using F = float;
  if (flush && name == "ex2") return lanewise([](F a) { return flushed(exp2f(a)); });
  if (flush && name == "fma")
    return lanewise(
        [](F a, F b, F c) { return flushed(fmaf(flushed(a), flushed(b), flushed(c))); });
  if (flush) return nullptr;
  if (name == "add") return lanewise([](F a, F b) { return a + b; });
  if (name == "sub") return lanewise([](F a, F b) { return a - b; });
  if (name == "mul") return lanewise([](F a, F b) { return a * b; });
  if (name == "fma") return lanewise([](F a, F b, F c) { return fmaf(a, b, c); });
  if (name == "max") return lanewise([](F a, F b) { return larger(a, b); });
  if (name == "min") return lanewise([](F a, F b) { return smaller(a, b); });
  if (name == "neg") return lanewise([](F a) { return -a; });
  if (name == "abs") return lanewise([](F a) { return std::fabs(a); });
  return nullptr;
}

Outcome compare(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Type type = instruction.type;
  const int relation = instruction.variant;
  const bool flush = instruction.flush;
  if (type.is_f32() && !flush)
    return map_lanes(warp, instruction, lanes,
                     [=](float a, float b) { return related(a, b, relation); });
  for_lanes(lanes, [&](int lane) {
    const auto value = [&](int argument, int half) {
      return source_value(warp.bits(instruction.at(argument), lane) >> 16 * half, type, flush);
    };
    for (int half = 0; half <= type.pair; ++half)
      warp.set(instruction.at(0, half), lane, related(value(1, half), value(2, half), relation));
  });
  return Outcome::kDone;
}

double to_whole(double value, Rounding rounding) {
  if (rounding == Rounding::kNearest) return std::nearbyint(value);
  if (rounding == Rounding::kZero) return std::trunc(value);
  return rounding == Rounding::kDown ? std::floor(value) : std::ceil(value);
}

// Out of range gives the nearest end, and NaN gives zero.
uint64_t to_integer(double value, Type type) {
  const bool is_signed = type.kind == Kind::kSigned;
  const uint64_t most = ~0ull >> (64 - type.bits + is_signed);
  if (value != value || (!is_signed && value < 0)) return 0;
  if (std::fabs(value) >= double(most) + 1) return value > 0 ? most : ~most;
  return is_signed ? int64_t(value) : uint64_t(value);
}

// `variant` says whether to round to a whole number. Of two sources, the first is the upper half.
Outcome convert(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Type to = instruction.type, from = instruction.source_type;
  for_lanes(lanes, [&](int lane) {
    uint64_t result = 0;
    for (size_t i = 1; i < instruction.operands.size(); ++i) {
      const uint64_t bits = warp.bits(instruction.operands[i], lane);
      double value = from.floating()              ? source_value(bits, from, instruction.flush)
                     : from.kind == Kind::kSigned ? double(int64_t(extend(bits, from)))
                                                  : double(extend(bits, from));
      if (instruction.variant) value = to_whole(value, instruction.rounding);
      result =
          result << 16 | (to.floating() ? result_bits(value, instruction) : to_integer(value, to));
    }
    warp.set(instruction.operands[0], lane, result);
  });
  return Outcome::kDone;
}

Handler decode_conversion(Opcode& opcode, Instruction& instruction, bool plain) {
  const Type to = instruction.type, from = instruction.source_type;
  if (to.kind == Kind::kTf32 && opcode.take("rna"))
    return lanewise([](float a) {
      return a != a ? 0x7fffe000 : (std::bit_cast<uint32_t>(a) + 0x1000) & ~0x1fffu;
    });
  if (to.kind == Kind::kTf32) return nullptr;
  const int whole = opcode.take_one({"rni", "rzi", "rmi", "rpi"});
  if ((instruction.variant = whole >= 0)) instruction.rounding = Rounding(whole);
  if (!plain || whole >= 0 || instruction.flush) return convert;
  if (to.is_f32() && from.kind == Kind::kBFloat)
    return lanewise([](uint32_t a) { return from_bf16(a); });
  if (to.is_f32() && from.kind == Kind::kFloat && from.bits == 16)
    return lanewise([](uint32_t a) { return from_f16(a); });
  if (to.pair && to.kind == Kind::kBFloat)
    return lanewise([](float a, float b) { return to_bf16(a) << 16 | to_bf16(b); });
  if (to.pair) return lanewise([](float a, float b) { return to_f16(a) << 16 | to_f16(b); });
  return convert;
}

// A product, and what rounding took from it.
struct Residue {
  float product, lost;
};

// The fourth operand receives the Residue.
Outcome multiply_keeping_residue(Warp& warp, const Instruction& instruction, Mask lanes) {
  Plane products, lost;
  for (int lane = 0; lane < kLanes; ++lane) {
    const float a = warp.get<float>(instruction.operands[1], lane);
    const float b = warp.get<float>(instruction.operands[2], lane), product = a * b;
    products.lane[lane] = std::bit_cast<uint32_t>(product);
    lost.lane[lane] =
        std::bit_cast<uint32_t>(std::fabs(product) <= FLT_MAX ? fmaf(a, b, -product) : 0);
  }
  warp.set_plane(instruction.operands[0].slot, products, lanes);
  warp.set_plane(instruction.operands[3].slot, products, lanes);
  warp.set_plane(instruction.operands[3].slot + 1, lost, lanes);
  return Outcome::kDone;
}

// `variant` says which source may be the product. Something else may have been written there since.
template <int kSign>
Outcome add_with_residue(Warp& warp, const Instruction& instruction, Mask lanes) {
  const bool first = instruction.variant == 1;
  return map_lanes(warp, instruction, lanes, [=](float a, float b, Residue residue) {
    const double sum = double(a) + kSign * double(b);
    const bool fused = ((first ? a : b) == residue.product) & (residue.lost != 0);
    return float(fused ? sum + (first ? 1 : kSign) * residue.lost : sum);
  });
}

}  // namespace

Handler decode_floating(Opcode& opcode, Instruction& instruction) {
  if (!instruction.type.floating() && !instruction.source_type.floating()) return nullptr;
  const int rounding = opcode.take_one({"rn", "rz", "rm", "rp"});
  instruction.rounding = Rounding(std::max(rounding, 0));
  instruction.flush = opcode.take("ftz");
  instruction.saturate = opcode.take("sat");
  const bool plain = rounding <= 0 && !instruction.saturate;
  if (opcode.name == "cvt") return decode_conversion(opcode, instruction, plain);
  if (opcode.name == "setp" && int(instruction.operands.size()) == 3 + instruction.type.pair) {
    instruction.variant = take_relation(opcode);
    return compare;
  }
  if (!(instruction.formula = formula_for(opcode))) return nullptr;
  const bool keeps_nan = instruction.opcode.find(".NaN") != std::string::npos;
  if (instruction.operands.size() == 4 && opcode.name != "fma") return nullptr;
  if (!plain || !instruction.type.is_f32() || keeps_nan) return evaluate;
  instruction.contractible = rounding < 0 && !instruction.flush;
  const Handler fast = vectorised(opcode.name, instruction.flush);
  return fast ? fast : evaluate;
}

// Only `.rn` keeps ptxas from making an fma of a mul and an add, which then skips a rounding.
void contract_products(Kernel& kernel) {
  const auto is = [](const Instruction& instruction, const char* name) {
    return instruction.contractible && instruction.opcode.starts_with(name);
  };
  std::map<uint32_t, std::vector<Instruction*>> products;  // by the register that they write
  for (Instruction& instruction : kernel.code)
    if (is(instruction, "mul")) products[instruction.operands[0].slot].push_back(&instruction);
  for (Instruction& sum : kernel.code) {
    const bool subtracts = is(sum, "sub");
    if (!subtracts && !is(sum, "add")) continue;
    sum.variant = products.contains(sum.operands[1].slot) ? 1 : 2;
    const auto found = products.find(sum.operands[sum.variant].slot);
    if (found == products.end()) continue;
    if (found->second[0]->operands.size() == 3) {
      for (Instruction* product : found->second) {
        product->operands.push_back({kernel.slots, true});
        product->handler = multiply_keeping_residue;
      }
      kernel.constants.push_back({kernel.slots, 0});
      kernel.slots += 2;
    }
    sum.operands.push_back(found->second[0]->operands[3]);
    sum.handler = subtracts ? add_with_residue<-1> : add_with_residue<1>;
  }
}

}  // namespace ptx
