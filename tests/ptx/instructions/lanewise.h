// Applies a function of scalars to all 32 lanes, in a loop that the compiler vectorises.
#pragma once

#include <utility>

#include "instructions/decoding.h"

namespace ptx {

template <class F, class Result, class... Sources, size_t... I>
void apply(Warp& warp, const Instruction& instruction, Mask lanes, const F& function,
           Result (F::*)(Sources...) const, std::index_sequence<I...>) {
  const Plane* sources[] = {warp.planes(instruction.operands[I + 1])...};
  Plane low, high;
  for (int lane = 0; lane < kLanes; ++lane) {
    const Result result = function(Warp::from<Sources>(sources[I], lane)...);
    if constexpr (sizeof(Result) == 8) {
      low.lane[lane] = std::bit_cast<uint64_t>(result);
      high.lane[lane] = std::bit_cast<uint64_t>(result) >> 32;
    } else if constexpr (sizeof(Result) == 4) low.lane[lane] = std::bit_cast<uint32_t>(result);
    else low.lane[lane] = result;
  }
  const Operand& destination = instruction.operands[0];
  warp.set_plane(destination.slot, low, lanes);
  if (sizeof(Result) == 8 && destination.wide) warp.set_plane(destination.slot + 1, high, lanes);
}

template <class F, class Result, class... Sources>
auto indices(Result (F::*)(Sources...) const) -> std::index_sequence_for<Sources...>;

// The types of the function's parameters and result say how the operands are read and written.
template <class F>
Outcome map_lanes(Warp& warp, const Instruction& instruction, Mask lanes, const F& function) {
  apply(warp, instruction, lanes, function, &F::operator(), decltype(indices(&F::operator())){});
  return Outcome::kDone;
}

template <class F>
Handler lanewise(F) {
  return [](Warp& warp, const Instruction& instruction, Mask lanes) {
    return map_lanes(warp, instruction, lanes, F{});
  };
}

// A comparison is the set of outcomes for which it holds.
enum Relation { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

inline int take_relation(Opcode& opcode) {
  // Each name's index is its set of outcomes.
  const int relation = opcode.take_one({"", "lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu",
                                        "equ", "leu", "gtu", "neu", "geu"});
  constexpr int kOfUnsigned[] = {0, kLess, kLess | kEqual, kGreater, kGreater | kEqual};
  return relation > 0 ? relation : kOfUnsigned[1 + opcode.take_one({"lo", "ls", "hi", "hs"})];
}

template <class T>
uint32_t related(T a, T b, int relation) {
  return (relation & (a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered)) != 0;
}

}  // namespace ptx
