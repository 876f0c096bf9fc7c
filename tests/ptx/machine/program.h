// A kernel after parsing: instructions whose operands are places in a warp's register file.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace ptx {

// Something that a GPU would refuse, or whose result there is undefined.
using Fault = std::runtime_error;

constexpr int kLanes = 32, kMostWarps = 32;
using Mask = uint32_t;
constexpr Mask kAllLanes = ~0u;

// Shared addresses start here, so that a null one is out of bounds.
constexpr uint32_t kSharedBase = 1024;

enum class Kind { kBits, kUnsigned, kSigned, kFloat, kBFloat, kTf32, kPredicate };

struct Type {
  Kind kind = Kind::kBits;
  int bits = 0;
  bool pair = false;  // f16x2 and bf16x2, whose `bits` is 16

  bool floating() const { return kind == Kind::kFloat || kind == Kind::kBFloat; }
  bool is_f32() const { return kind == Kind::kFloat && bits == 32; }
  int bytes() const { return bits / 8 * (1 + pair); }
};

// A register or a constant. Its low word is in `slot`, and its high word, if wide, in the next.
struct Operand {
  uint32_t slot = 0;
  bool wide = false, negated = false;
};

// What stands between two commas: an operand, a {vector}, a pair d|p or an [address].
struct Argument {
  int first = 0, size = 0;
  bool address = false;
  int64_t offset = 0;
};

enum class Space { kGeneric, kGlobal, kShared, kLocal, kParameter };
enum class Rounding { kNearest, kZero, kDown, kUp };
enum class Flow { kStraight, kBranch, kExit };

// Whether all lanes of a warp, or those that the last operand names, must come together.
enum class Together { kNo, kWholeWarp, kNamedLanes };

// A blocked instruction is tried again later. One that signalled may have woken another warp.
enum class Outcome { kDone, kSignalled, kBlocked };

struct Warp;
struct Instruction;
using Handler = Outcome (*)(Warp&, const Instruction&, Mask);

struct Counts {
  uint64_t executed = 0, global_bytes = 0, sectors = 0, shared_bytes = 0, bank_conflicts = 0;
};

struct Instruction {
  Handler handler = nullptr;
  std::vector<Operand> operands;
  Operand guard;
  bool guarded = false;
  Flow flow = Flow::kStraight;
  Together together = Together::kNo;
  int target = 0;   // of a branch
  int results = 0;  // how many of the first operands are written

  // What the modifiers said. `variant` means something of its own to each handler.
  Type type, source_type;
  Space space = Space::kGeneric;
  Rounding rounding = Rounding::kNearest;
  bool flush = false, saturate = false, contractible = false;
  int variant = 0;
  double (*formula)(double, double, double) = nullptr;

  std::vector<Argument> arguments;
  std::string opcode, text, source_line;
  mutable Counts counts;

  const Operand& at(int argument, int element = 0) const {
    return operands[arguments[argument].first + element];
  }
};

struct Parameter {
  int offset, bytes;
};

struct Kernel {
  std::string name;
  std::vector<Instruction> code;
  std::vector<Parameter> parameters;
  std::vector<std::pair<uint32_t, uint64_t>> constants;    // by slot
  std::vector<std::pair<uint32_t, std::string>> specials;  // such as %tid.x, by slot
  uint32_t slots = 0;
  int parameter_bytes = 0, local_bytes = 0, static_shared_bytes = 0;
  int most_threads = 1024, required_threads = 0, fewest_blocks = 1, most_registers = 0;
  bool has_wgmma = false;

  // A thread's registers, if it has all that the bounds allow, as one that calls setmaxnreg does.
  int register_allowance() const {
    const int bound = 65536 / (most_threads * fewest_blocks) / 8 * 8;
    return most_registers ? most_registers : bound < 256 ? bound : 256;
  }
};

// `declarations` is what a module has outside its entries.
std::unique_ptr<Kernel> parse_kernel(std::string_view declarations, std::string_view entry);

}  // namespace ptx
