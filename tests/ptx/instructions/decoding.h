// Chooses the handler for an opcode. Each family of instructions has a file, and a decoder there.
#pragma once

#include <initializer_list>

#include "machine/warp.h"

namespace ptx {

std::optional<Type> type_named(std::string_view name);

// An opcode cut at its dots. A decoder takes the modifiers that it understands, and any left over
// make the instruction unsupported: none is ever silently ignored.
class Opcode {
 public:
  explicit Opcode(std::string_view text);

  std::string_view name;
  std::vector<Type> types;

  bool take(std::string_view modifier);
  // Returns the index of the choice that is present, or -1.
  int take_one(std::initializer_list<std::string_view> choices);
  // Returns the rest of the modifier that starts so.
  std::string_view take_prefixed(std::string_view prefix);
  // For hints, and for orderings that mean nothing where one thing happens at a time.
  void ignore(std::initializer_list<std::string_view> modifiers);
  void ignore_ordering();
  Space take_space();
  bool understood() const { return modifiers_.empty(); }

 private:
  std::vector<std::string_view> modifiers_;
};

// Each returns null for an opcode that it does not know.
Handler decode_floating(Opcode&, Instruction&);
Handler decode_integer(Opcode&, Instruction&);
Handler decode_move(Opcode&, Instruction&);
Handler decode_memory(Opcode&, Instruction&);
Handler decode_collective(Opcode&, Instruction&);
Handler decode_barrier(Opcode&, Instruction&);
Handler decode_bulk_copy(Opcode&, Instruction&);
Handler decode_product(Opcode&, Instruction&);

// Returns whether the instruction is supported.
bool decode(Instruction& instruction);

// Fuses each product into the sums that use it, wherever ptxas would be free to.
void contract_products(Kernel& kernel);

inline Outcome do_nothing(Warp&, const Instruction&, Mask) { return Outcome::kDone; }

}  // namespace ptx
