#include "machine/shared_memory.h"

#include <bit>
#include <cstring>

namespace ptx {
namespace {

[[noreturn]] void race(const char* what, int warp, const char* cause = "no barrier") {
  throw Fault(std::string("a race in shared memory: ") + what + " by warp " + std::to_string(warp) +
              ", with " + cause + " since");
}

}  // namespace

void SharedMemory::reset(int bytes, int warps) {
  warps_ = warps;
  data_.assign(bytes, char(0xff));
  cells_.assign((bytes + kCell - 1) / kCell, Cell{});
  stamps_.resize(std::max(stamps_.size(), cells_.size() * warps));
}

inline SharedMemory::Place SharedMemory::find(uint32_t address, int size) {
  const size_t offset = address - kSharedBase;
  if (offset + size > data_.size()) throw Fault("an access outside the block's shared memory");
  if (offset & (size - 1)) throw Fault("a misaligned access to shared memory");
  return {cells_[offset / kCell],  &stamps_[offset / kCell * warps_],
          &data_[offset],          uint16_t(((1 << size) - 1) << offset % kCell),
          int(offset % kCell / 4), int((offset % kCell + size - 1) / 4)};
}

inline void SharedMemory::check_arrived(const Place& place, const Accessor& who) {
  if (place.cell.in_flight & place.bytes)
    throw Fault("shared memory is used before the wait for its cp.async");
  if (place.cell.phases > who.clock.phases[place.cell.mbarrier])
    throw Fault("shared memory is used before the wait for the mbarrier phase of its TMA copy");
}

inline void SharedMemory::check_writers(const Place& place, const Accessor& who) {
  uint16_t bytes = place.bytes;
  // Two writers of a byte have written the same value, so it is enough to see either.
  for (uint32_t rest = place.cell.writers; rest; rest &= rest - 1) {
    const Stamp& written = place.stamps[std::countr_zero(rest)].written;
    const bool fenced = who.async_proxy && written.needs_proxy_fence;
    if (fenced ? who.knows_fenced(written.time) : who.knows(written.time)) bytes &= ~written.bytes;
  }
  for (uint32_t rest = bytes ? place.cell.writers : 0; rest; rest &= rest - 1) {
    const Stamp& written = place.stamps[std::countr_zero(rest)].written;
    if (written.bytes & bytes)
      race("it was written", warp_of(written.time),
           who.knows(written.time) ? "no fence.proxy.async" : "no barrier");
  }
}

inline void SharedMemory::check_readers(const Place& place, const Accessor& who) {
  if (place.cell.borrowers)
    throw Fault("shared memory is written before the wait for the wgmma or TMA that reads it");
  for (uint32_t rest = place.cell.readers; rest; rest &= rest - 1) {
    const Stamp& read = place.stamps[std::countr_zero(rest)].read;
    if (read.bytes & place.bytes && !who.knows(read.time)) race("it was read", warp_of(read.time));
  }
}

inline void SharedMemory::stamp(uint32_t& warps, Stamp& latest, uint16_t bytes, const Accessor& who,
                                bool needs_proxy_fence) {
  const uint32_t bit = 1u << warp_of(who.now);
  if (!(warps & bit) || latest.time != who.now) latest = {who.now};
  latest.bytes |= bytes;
  latest.needs_proxy_fence |= needs_proxy_fence;
  warps |= bit;
}

// Storing what is already there is harmless, and Triton does so for tiles that warps replicate.
inline void SharedMemory::overwrite(const Place& place, int size, const void* data,
                                    const Accessor& who) {
  const bool changes = memcmp(place.data, data, size);
  if (changes) {
    check_arrived(place, who);
    check_writers(place, who);
    check_readers(place, who);
    memcpy(place.data, data, size);
    if (size == kCell) place.cell = {};
    for (uint32_t rest = place.cell.writers; rest; rest &= rest - 1)
      place.stamps[std::countr_zero(rest)].written.bytes &= ~place.bytes;
  }
  for (int word = place.first_word; word <= place.last_word; ++word)
    place.cell.lanes[word] = changes && size >= 4 ? who.lane : Accessor::kSeveralLanes;
}

const char* SharedMemory::read(uint32_t address, int size, const Accessor& who) {
  const Place place = find(address, size);
  check_arrived(place, who);
  check_writers(place, who);
  Stamps& own = place.stamps[warp_of(who.now)];
  if (place.cell.writers >> warp_of(who.now) & 1 && own.written.bytes & place.bytes &&
      own.written.time >= who.lanes_met)
    for (int word = place.first_word; word <= place.last_word; ++word)
      if (place.cell.lanes[word] != who.lane && place.cell.lanes[word] != Accessor::kSeveralLanes)
        race("it was written in another lane", warp_of(who.now), "no barrier or __syncwarp");
  stamp(place.cell.readers, own.read, place.bytes, who);
  return place.data;
}

void SharedMemory::write(uint32_t address, int size, const void* data, const Accessor& who) {
  const Place place = find(address, size);
  overwrite(place, size, data, who);
  stamp(place.cell.writers, place.stamps[warp_of(who.now)].written, place.bytes, who, true);
}

char* SharedMemory::modify(uint32_t address, int size, const Accessor& who) {
  const Place place = find(address, size);
  check_arrived(place, who);
  check_writers(place, who);
  check_readers(place, who);
  return place.data;
}

void SharedMemory::start_copy(uint32_t address, int size, const void* data, const Accessor& who) {
  const Place place = find(address, size);
  overwrite(place, size, data, who);
  place.cell.in_flight |= place.bytes;
}

void SharedMemory::land_copy(uint32_t address, int size, const Accessor& who) {
  const Place place = find(address, size);
  place.cell.in_flight &= ~place.bytes;
  stamp(place.cell.writers, place.stamps[warp_of(who.now)].written, place.bytes, who);
}

void SharedMemory::deliver(uint32_t address, const void* data, int mbarrier, uint32_t phases,
                           const Accessor& who) {
  const Place place = find(address, kCell);
  check_arrived(place, who);
  check_writers(place, who);
  check_readers(place, who);
  memcpy(place.data, data, kCell);
  place.cell = {.mbarrier = uint32_t(mbarrier), .phases = phases};
}

const char* SharedMemory::borrow(uint32_t address, const Accessor& who) {
  const Place place = find(address, kCell);
  check_arrived(place, who);
  check_writers(place, who);
  ++place.cell.borrowers;
  return place.data;
}

void SharedMemory::give_back(uint32_t address, const Accessor& who) {
  const Place place = find(address, kCell);
  --place.cell.borrowers;
  stamp(place.cell.readers, place.stamps[warp_of(who.now)].read, place.bytes, who);
}

int bank_conflicts(const uint32_t (&addresses)[kLanes], Mask lanes, int size) {
  // A pass moves 128 bytes, so wider accesses go by half or quarter warps.
  const int width = std::max(size, 4), per_pass = 128 / width;
  int extra = 0;
  for (int first = 0; first < kLanes; first += per_pass) {
    uint32_t wanted[kLanes];
    int count = 0, in_bank[kLanes] = {}, passes = 1;
    for (int lane = first; lane < first + per_pass; ++lane) {
      const uint32_t unit = addresses[lane] / width;
      if (!(lanes >> lane & 1) || std::count(wanted, wanted + count, unit)) continue;
      wanted[count++] = unit;
      passes = std::max(passes, ++in_bank[unit % per_pass]);
    }
    extra += passes - 1;
  }
  return extra;
}

}  // namespace ptx
