#include "machine/global_memory.h"

#include <cstring>

namespace ptx {

void GlobalMemory::reset(const std::vector<Span>& tensors, bool finds_races) {
  finds_races_ = finds_races;
  tensors_ = tensors;
  pages_.clear();
  last_tensor_ = {};
  last_number_ = 0;
}

inline GlobalMemory::Record GlobalMemory::find(uint64_t address, int size) {
  const auto holds = [&](Span span) {
    return span.begin <= address && address < span.end && span.end - address >= uint64_t(size);
  };
  if (!holds(last_tensor_)) {
    const auto found = std::ranges::find_if(tensors_, holds);
    if (found == tensors_.end()) throw Fault("an access outside the launch's tensors");
    last_tensor_ = *found;
  }
  if (address & (size - 1)) throw Fault("a misaligned access to global memory");
  if (address / kPage != last_number_) {
    last_number_ = address / kPage;
    Page*& page = pages_[last_number_];
    if (!page) {
      if (pool_.size() < pages_.size()) pool_.emplace_back(new Page);
      page = pool_[pages_.size() - 1].get();
      memset(page, 0, sizeof(Page));
    }
    last_page_ = page;
  }
  return {last_page_->written + address % kPage, last_page_->read + address % kPage};
}

inline void GlobalMemory::check(const Time* times, int size, const Accessor& who, const char* verb,
                                Time harmless) const {
  Time any = 0;
  for (int i = 0; i < size; ++i) any |= times[i];
  for (int i = 0; any && finds_races_ && i < size; ++i) {
    const Time time = times[i] & ~kAtomic;
    if (!time || times[i] & harmless || (time >= block_start_ && who.knows(time))) continue;
    throw Fault(std::string("a race in global memory: it was ") + verb + " by " +
                (time < block_start_ ? "another block" : "another warp, with no barrier since"));
  }
}

const char* GlobalMemory::read(uint64_t address, int size, const Accessor& who) {
  const Record record = find(address, size);
  check(record.written, size, who, "written");
  // A reader in an earlier block stays on record, since it races with any later write.
  const Time start = block_start_, now = who.now;
  for (int i = 0; i < size; ++i)
    record.read[i] = record.read[i] - 1 < start - 1 ? record.read[i] : now;
  return reinterpret_cast<const char*>(address);
}

void GlobalMemory::write(uint64_t address, int size, const void* data, const Accessor& who) {
  const Record record = find(address, size);
  char* bytes = reinterpret_cast<char*>(address);
  // Several may store the same value.
  if (record.written[0] && !(record.written[0] & kAtomic) && !memcmp(bytes, data, size)) return;
  check(record.written, size, who, "written");
  check(record.read, size, who, "read");
  std::fill_n(record.written, size, who.now);
  memcpy(bytes, data, size);
}

char* GlobalMemory::modify(uint64_t address, int size, const Accessor& who) {
  const Record record = find(address, size);
  check(record.written, size, who, "written", kAtomic);
  check(record.read, size, who, "read");
  std::fill_n(record.written, size, who.now | kAtomic);
  return reinterpret_cast<char*>(address);
}

}  // namespace ptx
