// The tensors of one launch, with a record of who has touched each byte.
#pragma once

#include <unordered_map>

#include "machine/clock.h"

namespace ptx {

// From a tensor's first byte to past its last.
struct Span {
  uint64_t begin, end;
};

// An access is a power of two of bytes, up to 16, and aligned to its size.
class GlobalMemory {
 public:
  void reset(const std::vector<Span>& tensors, bool finds_races);
  // Nothing orders a block after those before it, whose times are all below `start`.
  void begin_block(Time start) { block_start_ = start; }

  const char* read(uint64_t address, int size, const Accessor& who);
  void write(uint64_t address, int size, const void* data, const Accessor& who);
  // For atomics, which do not race with each other.
  char* modify(uint64_t address, int size, const Accessor& who);

 private:
  static constexpr int kPage = 1024;
  // Set in the time of a write that was atomic.
  static constexpr Time kAtomic = 1u << 31;

  struct Page {
    Time written[kPage], read[kPage];
  };
  struct Record {
    Time *written, *read;
  };

  Record find(uint64_t address, int size);
  void check(const Time* times, int size, const Accessor& who, const char* verb,
             Time harmless = 0) const;

  std::vector<Span> tensors_;
  bool finds_races_ = true;
  Time block_start_ = 0;
  std::unordered_map<uint64_t, Page*> pages_;
  std::vector<std::unique_ptr<Page>> pool_;
  // Neighbouring lanes mostly touch one tensor and one page.
  Span last_tensor_ = {};
  uint64_t last_number_ = 0;
  Page* last_page_ = nullptr;
};

}  // namespace ptx
