// Tensor cores: mma.sync, and Hopper's asynchronous wgmma. A warp's share of either is 16 rows.
//
// Products are exact and their sum is cut towards zero, as tensor cores do. They also drop the low
// bits of each term, which is not modelled.
#include "instructions/formats.h"
#include "instructions/memory.h"

namespace ptx {
namespace {

constexpr int kRows = 16, kMostDepth = 16, kMostColumns = 256;

// A factor, by its row (of A) or column (of B), and then along the sum.
using Line = float[kMostDepth];

// Widens `count` words of a factor: one tf32 each, or two halves.
template <int kCount>
void widen(const uint32_t* words, Kind kind, float* values) {
  if (kind == Kind::kTf32) {
    for (int i = 0; i < kCount; ++i) values[i] = std::bit_cast<float>(words[i] & ~0x1fffu);
    return;
  }
  const auto* halves = reinterpret_cast<const uint16_t*>(words);
  if (kind == Kind::kBFloat)
    for (int i = 0; i < 2 * kCount; ++i) values[i] = from_bf16(halves[i]);
  else
    for (int i = 0; i < 2 * kCount; ++i) values[i] = from_f16(halves[i]);
}

// The elements in 16 bytes.
int per_piece(Kind kind) { return kind == Kind::kTf32 ? 4 : 8; }

// A register holds 16 bytes of each of 8 lines, four lanes to a line. The registers of a factor go
// through its `groups` of 8 lines first, and then along the sum.
int gather(const Warp& warp, const Instruction& instruction, int argument, int groups,
           Line* lines) {
  const Kind kind = instruction.source_type.kind;
  const int count = instruction.arguments[argument].size, width = per_piece(kind);
  for (int i = 0; i < count; ++i) {
    const uint32_t* words = warp.planes(instruction.at(argument, i))->lane;
    for (int line = 0; line < 8; ++line)
      widen<4>(words + 4 * line, kind, lines[i % groups * 8 + line] + i / groups * width);
  }
  return count / groups * width;
}

float cut_to_float(double value) {
  return std::bit_cast<double>(std::bit_cast<uint64_t>(value) & ~0ull << 29);
}

// Four registers hold 16 rows by 8 columns of the sums. Register r of lane l is at row
// l / 4 + 8 * (r / 2) and column 2 * (l % 4) + r % 2. A null `addends` is zero.
void multiply_add(Warp& warp, const Line* a, const Line* b, int depth, const Operand* addends,
                  const Operand* results) {
  // Even and odd columns side by side, so that each half of a row is four neighbouring lanes.
  using Quad = double __attribute__((vector_size(32)));
  Quad columns[kMostDepth][2];
  for (int k = 0; k < depth; ++k)
    for (int odd = 0; odd < 2; ++odd)
      columns[k][odd] = Quad{b[odd][k], b[2 + odd][k], b[4 + odd][k], b[6 + odd][k]};
  alignas(64) double totals[4][kLanes];
  for (int first = 0; first < kRows; first += 4) {
    Quad sums[4][2] = {};
    for (int k = 0; k < depth; ++k)
      for (int row = 0; row < 4; ++row)
        for (int odd = 0; odd < 2; ++odd)
          sums[row][odd] += double(a[first + row][k]) * columns[k][odd];
    for (int row = first; row < first + 4; ++row)
      for (int odd = 0; odd < 2; ++odd)
        reinterpret_cast<Quad*>(totals[row / 8 * 2 + odd])[row % 8] = sums[row - first][odd];
  }
  for (int r = 0; addends && r < 4; ++r)
    for (int lane = 0; lane < kLanes; ++lane) totals[r][lane] += warp.get<float>(addends[r], lane);
  for (int r = 0; r < 4; ++r) {
    Plane sums;
    for (int lane = 0; lane < kLanes; ++lane)
      sums.lane[lane] = std::bit_cast<uint32_t>(cut_to_float(totals[r][lane]));
    warp.registers[results[r].slot] = sums;
  }
}

void require_whole_warp(Mask lanes) {
  if (lanes != kAllLanes) throw Fault("divergence: some lanes have exited");
}

// mma d, a, b, c
Outcome multiply(Warp& warp, const Instruction& instruction, Mask lanes) {
  require_whole_warp(lanes);
  Line a[kRows], b[8];
  gather(warp, instruction, 1, 2, a);
  const int depth = gather(warp, instruction, 2, 1, b);
  multiply_add(warp, a, b, depth, &instruction.at(3), &instruction.at(0));
  return Outcome::kDone;
}

// Where wgmma finds a factor in shared memory.
struct Descriptor {
  uint32_t start, leading, stride, span;
  bool swizzles;

  explicit Descriptor(uint64_t bits)
      : start((bits & 0x3fff) << 4),
        leading((bits >> 16 & 0x3fff) << 4),
        stride((bits >> 32 & 0x3fff) << 4),
        span(bits >> 62 ? 256 >> (bits >> 62) : 16),
        swizzles(bits >> 62) {
    if (bits >> 49 & 7) throw Fault("the executor lacks descriptors with a base offset");
  }

  // With the sum along the bytes: the first or second 16 bytes of a line.
  uint32_t along_sum(int line, int half) const {
    return swizzled(start + line / 8 * stride + line % 8 * span + half * (swizzles ? 16 : leading),
                    span);
  }

  // Transposed: the 8 lines from `line` on, at step `k` of the sum.
  uint32_t along_lines(int line, int k) const {
    const uint32_t between_spans = swizzles ? leading : stride,
                   between_eights = swizzles ? stride : leading;
    const uint32_t byte = 2 * line;
    return swizzled(
        start + byte / span * between_spans + byte % span + k / 8 * between_eights + k % 8 * span,
        span);
  }
};

void fetch(Warp& warp, const Instruction& instruction, int argument, bool transposed, int first,
           int count, Line* lines) {
  const uint64_t bits = warp.get<uint64_t>(instruction.at(argument), 0);
  for (int lane = 1; lane < kLanes; ++lane)
    if (warp.get<uint64_t>(instruction.at(argument), lane) != bits)
      throw Fault("lanes disagree on a descriptor");
  const Descriptor descriptor(bits);
  const Kind kind = instruction.source_type.kind;
  const Accessor who = warp.as_async_proxy();
  const auto borrow = [&](uint32_t address, float* values) {
    widen<4>(reinterpret_cast<const uint32_t*>(warp.block->shared.borrow(address, who)), kind,
             values);
    warp.products.add(address, SharedMemory::kCell, 0);
  };
  for (int line = 0; !transposed && line < count; ++line)
    for (int half = 0; half < 2; ++half)
      borrow(descriptor.along_sum(first + line, half), lines[line] + half * per_piece(kind));
  for (int line = 0; transposed && line < count; line += 8)
    for (int k = 0; k < kMostDepth; ++k) {
      float values[8];
      borrow(descriptor.along_lines(first + line, k), values);
      for (int i = 0; i < 8; ++i) lines[line + i][k] = values[i];
    }
  if (warp.block->counting) instruction.counts.shared_bytes += 2 * count * SharedMemory::kCell;
}

// wgmma d, a, b, whether to add d, sign of a, sign of b{, transpose a}{, transpose b}
// The result is there at once, but reserved until its wait.
Outcome multiply_async(Warp& warp, const Instruction& instruction, Mask lanes) {
  require_whole_warp(lanes);
  if (!warp.products_fenced) throw Fault("no wgmma.fence since the start or the last wait");
  const auto option = [&](size_t argument) {
    return argument < instruction.arguments.size() ? warp.get<int32_t>(instruction.at(argument), 0)
                                                   : 0;
  };
  const bool a_in_registers = instruction.arguments[1].size > 1;
  const int columns = 2 * instruction.results, depth = 2 * per_piece(instruction.source_type.kind);
  Line a[kRows], b[kMostColumns];
  if (a_in_registers) gather(warp, instruction, 1, 2, a);
  else fetch(warp, instruction, 1, option(6), warp.index % 4 * kRows, kRows, a);
  fetch(warp, instruction, 2, option(a_in_registers ? 6 : 7), 0, columns, b);
  if (option(4) != option(5))
    for (Line& line : a)
      for (int k = 0; k < depth; ++k) line[k] = -line[k];
  for (int column = 0; column < columns; column += 8) {
    const Operand* sums = &instruction.at(0, column / 2);
    multiply_add(warp, a, b + column, depth, option(3) & 1 ? sums : nullptr, sums);
  }
  const uint32_t group = warp.products.committed[0] + 1;
  for (int i = 0; i < instruction.results; ++i)
    warp.reservations[instruction.at(0, i).slot] = {group, group};
  for (int i = 0; a_in_registers && i < 4; ++i)
    warp.reservations[instruction.at(1, i).slot].written = group;
  warp.products_in_flight = true;
  return Outcome::kDone;
}

Outcome wait_for_products(Warp& warp, const Instruction& instruction, Mask) {
  const uint32_t left = warp.get(instruction.at(0), 0), committed = warp.products.committed[0];
  const Accessor who = warp.as();
  warp.products.wait(
      1, left, [&](const Pending& piece) { warp.block->shared.give_back(piece.address, who); });
  warp.products_complete = std::max(warp.products_complete, committed - std::min(left, committed));
  warp.products_in_flight = !warp.products.pending.empty();
  warp.products_fenced = false;
  return Outcome::kDone;
}

}  // namespace

// Compilers copy reserved registers about, and ptxas makes those copies vanish. So a mov passes the
// reservation on, and one wgmma may add to another's result.
void check_reservations(Warp& warp, const Instruction& instruction) {
  const bool moves = instruction.opcode.starts_with("mov.");
  Reservation inherited;
  for (size_t i = instruction.results; i < instruction.operands.size(); ++i)
    inherited.read = std::max(inherited.read, warp.reservations[instruction.operands[i].slot].read);
  if (!moves && inherited.read > warp.products_complete)
    throw Fault("a wgmma's result is used before its wait");
  for (int i = 0; i < instruction.results && instruction.handler != multiply_async; ++i) {
    Reservation& reservation = warp.reservations[instruction.operands[i].slot];
    if (!moves && reservation.written > warp.products_complete)
      throw Fault("a wgmma's register is overwritten before its wait");
    reservation = inherited;
  }
}

Handler decode_product(Opcode& opcode, Instruction& instruction) {
  if (opcode.name != "mma" && opcode.name != "wgmma") return nullptr;
  opcode.ignore({"sync", "aligned", "row", "col"});
  instruction.together = Together::kWholeWarp;
  if (opcode.take("fence"))
    return [](Warp& warp, const Instruction&, Mask) {
      warp.products_fenced = true;
      return Outcome::kDone;
    };
  if (opcode.take("commit_group"))
    return [](Warp& warp, const Instruction&, Mask) {
      warp.products.commit(1);
      return Outcome::kDone;
    };
  if (opcode.take("wait_group")) return wait_for_products;
  const Type factors = instruction.source_type;
  const bool known = factors.kind == Kind::kTf32 || (factors.floating() && factors.bits == 16);
  if (!instruction.type.is_f32() || !known) return nullptr;
  // The counts of the operands tell the rest of the shape.
  if (opcode.take("mma_async"))
    return opcode.take_prefixed("m64n").empty() ? nullptr : multiply_async;
  return opcode.take_prefixed("m16n8k").empty() ? nullptr : multiply;
}

}  // namespace ptx
