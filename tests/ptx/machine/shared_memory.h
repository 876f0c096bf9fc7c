// A block's shared memory, which remembers who has touched each 16-byte cell and when.
#pragma once

#include "machine/clock.h"

namespace ptx {

// An access is a power of two of bytes, up to a cell, and aligned to its size.
class SharedMemory {
 public:
  static constexpr int kCell = 16;

  // Fills it with NaNs, so that reading what was never written shows in the result.
  void reset(int bytes, int warps);

  const char* read(uint32_t address, int size, const Accessor& who);
  void write(uint32_t address, int size, const void* data, const Accessor& who);
  // For atomics, which do not race with each other.
  char* modify(uint32_t address, int size, const Accessor& who);

  // cp.async: nobody may touch the bytes until they have landed.
  void start_copy(uint32_t address, int size, const void* data, const Accessor& who);
  void land_copy(uint32_t address, int size, const Accessor& who);

  // TMA: the cell belongs to those who know that `phases` phases of an mbarrier are complete.
  void deliver(uint32_t address, const void* data, int mbarrier, uint32_t phases,
               const Accessor& who);

  // wgmma and TMA read a cell until their wait, and nobody may write it before.
  const char* borrow(uint32_t address, const Accessor& who);
  void give_back(uint32_t address, const Accessor& who);

 private:
  struct Cell {
    uint32_t writers, readers;  // a bit for each warp whose stamp counts
    uint16_t in_flight, borrowers;
    uint32_t mbarrier, phases;
    uint8_t lanes[kCell / 4];  // that wrote each word
  };
  // A warp's latest access to a cell.
  struct Stamp {
    Time time;
    uint16_t bytes;
    // Not after cp.async: Triton 3.6 passes such tiles to wgmma with no fence, and hardware
    // obliges.
    bool needs_proxy_fence;
  };
  struct Stamps {
    Stamp read, written;
  };
  struct Place {
    Cell& cell;
    Stamps* stamps;  // by warp
    char* data;
    uint16_t bytes;
    int first_word, last_word;
  };

  Place find(uint32_t address, int size);
  static void check_arrived(const Place& place, const Accessor& who);
  static void check_writers(const Place& place, const Accessor& who);
  static void check_readers(const Place& place, const Accessor& who);
  static void overwrite(const Place& place, int size, const void* data, const Accessor& who);
  static void stamp(uint32_t& warps, Stamp& latest, uint16_t bytes, const Accessor& who,
                    bool needs_proxy_fence = false);

  int warps_ = 0;
  std::vector<char> data_;
  std::vector<Cell> cells_;
  std::vector<Stamps> stamps_;
};

// The extra passes that one warp-wide access takes, because lanes want other words of one bank.
int bank_conflicts(const uint32_t (&addresses)[kLanes], Mask lanes, int size);

}  // namespace ptx
