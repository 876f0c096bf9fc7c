// Loads, stores, atomics, cp.async, ldmatrix and stmatrix.
#include "instructions/memory.h"

#include <cstring>

#include "instructions/formats.h"

namespace ptx {
namespace {

constexpr int kSector = 32;

char* within(std::vector<char>& space, size_t begin, size_t end, uint64_t address, int size) {
  if (begin + address + size > end) throw Fault("an access outside local memory or the parameters");
  if (address & (size - 1)) throw Fault("a misaligned access to local memory or the parameters");
  return &space[begin + address];
}

char* local(Warp& warp, uint64_t address, int size, int lane) {
  const size_t each = warp.local_memory.size() / kLanes;
  return within(warp.local_memory, lane * each, (lane + 1) * each, address, size);
}

void write(Warp& warp, Location to, int size, const void* data, int lane) {
  if (to.space == Space::kGlobal) warp.block->global.write(to.address, size, data, warp.as(lane));
  else if (to.space == Space::kShared)
    warp.block->shared.write(to.address, size, data, warp.as(lane));
  else if (to.space == Space::kLocal) memcpy(local(warp, to.address, size, lane), data, size);
  else throw Fault("a store to the parameters");
}

void count_traffic(const Warp& warp, const Instruction& instruction, int argument, Space space,
                   Mask lanes, int size) {
  if (!warp.block->counting) return;
  uint32_t shared[kLanes];
  Mask in_shared = 0;
  uint64_t sectors[kLanes];
  int distinct = 0;
  for_lanes(lanes, [&](int lane) {
    const Location at = locate(space, warp.address(instruction, argument, lane));
    shared[lane] = at.address;
    in_shared |= Mask(at.space == Space::kShared) << lane;
    if (at.space != Space::kGlobal) return;
    instruction.counts.global_bytes += size;
    if (!std::count(sectors, sectors + distinct, at.address / kSector))
      sectors[distinct++] = at.address / kSector;
  });
  instruction.counts.sectors += distinct;
  instruction.counts.shared_bytes += std::popcount(in_shared) * size;
  instruction.counts.bank_conflicts += bank_conflicts(shared, in_shared, size);
}

template <class Element>
Outcome load(Warp& warp, const Instruction& instruction, Mask lanes) {
  const int count = instruction.arguments[0].size, size = count * sizeof(Element);
  count_traffic(warp, instruction, 1, instruction.space, lanes, size);
  for_lanes(lanes, [&](int lane) {
    const Location from = locate(instruction.space, warp.address(instruction, 1, lane));
    const auto* elements = reinterpret_cast<const Element*>(read(warp, from, size, lane));
    for (int i = 0; i < count; ++i)
      warp.set(instruction.operands[i], lane, extend(elements[i], instruction.type));
  });
  return Outcome::kDone;
}

template <class Element>
Outcome store(Warp& warp, const Instruction& instruction, Mask lanes) {
  const int count = instruction.arguments[1].size, size = count * sizeof(Element);
  count_traffic(warp, instruction, 0, instruction.space, lanes, size);
  for_lanes(lanes, [&](int lane) {
    Element elements[8];
    for (int i = 0; i < count; ++i) elements[i] = warp.get<Element>(instruction.at(1, i), lane);
    write(warp, locate(instruction.space, warp.address(instruction, 0, lane)), size, elements,
          lane);
  });
  return Outcome::kDone;
}

// atom returns the old values, and red does not.
Outcome atomic(Warp& warp, const Instruction& instruction, Mask lanes) {
  const int target = instruction.results > 0, count = instruction.arguments[target + 1].size;
  const int each = instruction.type.bytes(), size = count * each;
  count_traffic(warp, instruction, target, instruction.space, lanes, size);
  for_lanes(lanes, [&](int lane) {
    const Location at = locate(instruction.space, warp.address(instruction, target, lane));
    char* elements = at.space == Space::kShared
                         ? warp.block->shared.modify(at.address, size, warp.as(lane))
                         : warp.block->global.modify(at.address, size, warp.as(lane));
    for (int i = 0; i < count; ++i) {
      const uint64_t value = warp.bits(instruction.at(target + 1, i), lane);
      const uint64_t old =
          reduce_into(elements + i * each, value, instruction.type, Reduction(instruction.variant));
      if (target) warp.set(instruction.at(0, i), lane, old);
    }
  });
  return Outcome::kDone;
}

// cp.async [shared], [global], size, bytes to read. The rest of `size` is filled with zeros.
Outcome start_copies(Warp& warp, const Instruction& instruction, Mask lanes) {
  const int size = warp.get(instruction.at(2), 0);
  Mask reading = 0;
  for_lanes(lanes, [&](int lane) {
    const uint32_t wanted =
        instruction.arguments.size() > 3 ? warp.get(instruction.at(3), lane) : size;
    const uint64_t from = warp.address(instruction, 1, lane);
    if (wanted > uint32_t(size)) throw Fault("a cp.async that reads more than it writes");
    if (wanted && from & (size - 1)) throw Fault("a misaligned access to global memory");
    char data[SharedMemory::kCell] = {};
    for (int done = 0, piece; done < int(wanted); done += piece) {
      piece = std::bit_floor(wanted - done);
      memcpy(data + done, warp.block->global.read(from + done, piece, warp.as(lane)), piece);
    }
    const uint32_t to = warp.address(instruction, 0, lane);
    warp.block->shared.start_copy(to, size, data, warp.as(lane));
    warp.copies.add(to, size, lane);
    reading |= Mask(wanted > 0) << lane;
  });
  count_traffic(warp, instruction, 0, Space::kShared, lanes, size);
  count_traffic(warp, instruction, 1, Space::kGlobal, reading, size);
  return Outcome::kDone;
}

Handler decode_copy(Opcode& opcode) {
  if (opcode.take("commit_group"))
    return [](Warp& warp, const Instruction&, Mask lanes) {
      warp.copies.commit(lanes);
      return Outcome::kDone;
    };
  if (opcode.take("wait_group"))
    return [](Warp& warp, const Instruction& instruction, Mask lanes) {
      land_copies(warp, lanes, warp.get(instruction.at(0), 0));
      return Outcome::kDone;
    };
  if (opcode.take("wait_all"))
    return [](Warp& warp, const Instruction&, Mask lanes) {
      warp.copies.commit(lanes);
      land_copies(warp, lanes, 0);
      return Outcome::kDone;
    };
  opcode.ignore({"global", "shared", "shared::cta"});
  return opcode.take_one({"ca", "cg"}) >= 0 ? start_copies : nullptr;
}

// A matrix is 8 rows of 8 halves, and each lane holds two neighbours in a row. Lanes 8m to 8m + 7
// give the addresses of matrix m's rows. `variant` asks for the transpose.
struct Matrix {
  uint16_t rows[8][8];

  Matrix transposed() const {
    Matrix result;
    for (int i = 0; i < 64; ++i) result.rows[i / 8][i % 8] = rows[i % 8][i / 8];
    return result;
  }
};

Outcome load_matrices(Warp& warp, const Instruction& instruction, Mask) {
  const int count = instruction.arguments[0].size;
  count_traffic(warp, instruction, 1, Space::kShared, kAllLanes >> (kLanes - 8 * count), 16);
  Matrix matrices[4];
  const Accessor who = warp.as();
  for (int row = 0; row < 8 * count; ++row)
    memcpy(matrices[row / 8].rows[row % 8],
           warp.block->shared.read(warp.address(instruction, 1, row), 16, who), 16);
  for (int m = 0; m < count; ++m)
    warp.registers[instruction.at(0, m).slot] =
        std::bit_cast<Plane>(instruction.variant ? matrices[m].transposed() : matrices[m]);
  return Outcome::kDone;
}

Outcome store_matrices(Warp& warp, const Instruction& instruction, Mask) {
  const int count = instruction.arguments[1].size;
  count_traffic(warp, instruction, 0, Space::kShared, kAllLanes >> (kLanes - 8 * count), 16);
  for (int m = 0; m < count; ++m) {
    Matrix matrix = std::bit_cast<Matrix>(*warp.planes(instruction.at(1, m)));
    if (instruction.variant) matrix = matrix.transposed();
    for (int row = 0; row < 8; ++row)
      warp.block->shared.write(warp.address(instruction, 0, 8 * m + row), 16, matrix.rows[row],
                               warp.as());
  }
  return Outcome::kDone;
}

Outcome transpose_matrix(Warp& warp, const Instruction& instruction, Mask) {
  const Matrix matrix = std::bit_cast<Matrix>(*warp.planes(instruction.at(1)));
  warp.registers[instruction.at(0).slot] = std::bit_cast<Plane>(matrix.transposed());
  return Outcome::kDone;
}

}  // namespace

const char* read(Warp& warp, Location from, int size, int lane) {
  Block& block = *warp.block;
  if (from.space == Space::kGlobal) return block.global.read(from.address, size, warp.as(lane));
  if (from.space == Space::kShared) return block.shared.read(from.address, size, warp.as(lane));
  if (from.space == Space::kLocal) return local(warp, from.address, size, lane);
  return within(block.parameters, 0, block.parameters.size(), from.address, size);
}

uint64_t reduce_into(char* element, uint64_t value, Type type, Reduction reduction) {
  uint64_t old = 0, result = 0;
  memcpy(&old, element, type.bytes());
  if (type.floating()) {
    if (reduction != Reduction::kAdd) throw Fault("the executor only adds floats atomically");
    // Atomics on fp32 flush subnormal numbers.
    const auto tidy = [&](double x) { return type.is_f32() ? flushed(x) : x; };
    for (int shift = 0; shift <= 16 * type.pair; shift += 16) {
      const double sum =
          tidy(decode_number(old >> shift, type)) + tidy(decode_number(value >> shift, type));
      result |= encode_number(tidy(sum), type) << shift;
    }
  } else {
    const uint64_t a = extend(old, type), b = extend(value, type);
    const bool less = type.kind == Kind::kSigned ? int64_t(a) < int64_t(b) : a < b;
    const uint64_t by_reduction[] = {a + b, less ? a : b, less ? b : a, a & b, a | b, a ^ b, b};
    result = by_reduction[int(reduction)];
  }
  memcpy(element, &result, type.bytes());
  return old;
}

void land_copies(Warp& warp, Mask lanes, uint32_t left) {
  warp.copies.wait(lanes, left, [&](const Pending& copy) {
    warp.block->shared.land_copy(copy.address, copy.size, warp.as(copy.lane));
  });
}

Handler decode_memory(Opcode& opcode, Instruction& instruction) {
  const std::string_view name = opcode.name;
  opcode.take_prefixed("L1::");
  while (!opcode.take_prefixed("L2::").empty()) {
  }
  if (name == "cp") return opcode.take("async") ? decode_copy(opcode) : nullptr;
  instruction.space = opcode.take_space();
  if (name == "prefetch") {
    opcode.ignore({"L1", "L2", "tensormap"});
    return do_nothing;
  }
  if (name == "ldmatrix" || name == "stmatrix" || name == "movmatrix") {
    opcode.ignore({"sync", "aligned", "m8n8", "x1", "x2", "x4"});
    instruction.variant = opcode.take("trans");
    instruction.together = Together::kWholeWarp;
    return name == "ldmatrix"   ? load_matrices
           : name == "stmatrix" ? store_matrices
                                : transpose_matrix;
  }
  opcode.ignore_ordering();
  opcode.ignore(
      {"v2", "v4", "v8", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "volatile", "noftz"});
  if (name == "atom" || name == "red")
    return (instruction.variant = take_reduction(opcode)) >= 0 ? atomic : nullptr;
  constexpr Handler kLoads[] = {load<uint8_t>, load<uint16_t>, load<uint32_t>, load<uint64_t>};
  constexpr Handler kStores[] = {store<uint8_t>, store<uint16_t>, store<uint32_t>, store<uint64_t>};
  if ((name != "ld" && name != "st") || !instruction.type.bits) return nullptr;
  return (name == "ld" ? kLoads : kStores)[std::countr_zero(unsigned(instruction.type.bytes()))];
}

}  // namespace ptx
