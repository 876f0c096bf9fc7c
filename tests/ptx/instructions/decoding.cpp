#include "instructions/decoding.h"

#include <cstdlib>

namespace ptx {

std::optional<Type> type_named(std::string_view name) {
  if (name == "pred") return Type{Kind::kPredicate, 1};
  if (name == "tf32") return Type{Kind::kTf32, 32};
  const bool pair = name.ends_with("16x2");
  if (name.starts_with("bf16")) return Type{Kind::kBFloat, 16, pair};
  const size_t letter = std::string_view("busf").find(name[0]);
  const std::string_view bits = name.substr(1, name.size() - 1 - 2 * pair);
  const bool sized = bits == "8" || bits == "16" || bits == "32" || bits == "64";
  if (letter == name.npos || !sized || (pair && name[0] != 'f')) return {};
  return Type{Kind(letter), atoi(bits.data()), pair};
}

Opcode::Opcode(std::string_view text) : name(text.substr(0, text.find('.'))) {
  for (size_t dot = name.size(); dot < text.size();) {
    const std::string_view modifier = text.substr(dot + 1, text.find('.', dot + 1) - dot - 1);
    if (const auto type = type_named(modifier)) types.push_back(*type);
    else modifiers_.push_back(modifier);
    dot += 1 + modifier.size();
  }
}

bool Opcode::take(std::string_view modifier) { return std::erase(modifiers_, modifier); }

int Opcode::take_one(std::initializer_list<std::string_view> choices) {
  for (const std::string_view& choice : choices)
    if (take(choice)) return &choice - choices.begin();
  return -1;
}

std::string_view Opcode::take_prefixed(std::string_view prefix) {
  for (const std::string_view modifier : modifiers_)
    if (modifier.starts_with(prefix) && take(modifier)) return modifier.substr(prefix.size());
  return {};
}

void Opcode::ignore(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) take(modifier);
}

void Opcode::ignore_ordering() {
  ignore({"relaxed", "acquire", "release", "acq_rel", "sc", "cta", "cluster", "gpu", "sys"});
}

Space Opcode::take_space() {
  if (take("global")) return Space::kGlobal;
  // A block that is in no cluster is a cluster of one.
  if (take_one({"shared", "shared::cta", "shared::cluster"}) >= 0) return Space::kShared;
  if (take("local")) return Space::kLocal;
  return take_one({"param", "param::entry"}) >= 0 ? Space::kParameter : Space::kGeneric;
}

bool decode(Instruction& instruction) {
  const Opcode opcode(instruction.opcode);
  if (!opcode.types.empty()) {
    instruction.type = opcode.types[0];
    instruction.source_type = opcode.types[opcode.types.size() > 1];
  }
  if (!instruction.arguments.empty() && !instruction.arguments[0].address)
    instruction.results = instruction.arguments[0].size;
  for (const auto decoder : {decode_move, decode_floating, decode_integer, decode_bulk_copy,
                             decode_memory, decode_collective, decode_barrier, decode_product}) {
    Opcode rest = opcode;
    if ((instruction.handler = decoder(rest, instruction))) return rest.understood();
  }
  return false;
}

}  // namespace ptx
