// Stands in for csrc/cuda/ptx.cuh. The layouts are the PTX manual's; tests/test_cuda_emulation.py
// checks them against CuTe's, and on a GPU against the hardware.
#pragma once

#include <cuda_runtime.h>

#include "common/params.h"

namespace ff {

inline char* shared_memory() { return emulation::shared_bytes(); }

template <class T>
T* in_global(T* pointer) {
  return pointer;
}

inline void require_shared_chunk(const void* pointer) {
  if (!emulation::in_shared_memory(pointer, 16))
    emulation::fail("an address outside shared memory");
  if (reinterpret_cast<uintptr_t>(pointer) % 16) emulation::fail("a misaligned shared address");
}

inline void copy_async(void* target, const void* source, bool valid) {
  require_shared_chunk(target);
  if (reinterpret_cast<uintptr_t>(source) % 16) emulation::fail("a misaligned global address");
  emulation::start_copy(target, source, valid);
}

inline void commit_copies() { emulation::close_copy_group(); }

template <int Pending>
void await_copies() {
  emulation::finish_copies(Pending);
}

template <bool Transposed>
void load_matrices(uint32_t (&x)[4], const void* row) {
  require_shared_chunk(row);
  struct Row {
    uint16_t elements[8];
    int banks;
  } own;
  std::memcpy(own.elements, row, 16);
  own.banks = 1 << reinterpret_cast<uintptr_t>(row) / 16 % 8;
  const auto rows = emulation::exchange(own);
  const int lane = threadIdx.x % 32, group = lane / 4, pair = 2 * (lane % 4);
  int banks = 0;
  for (int r = 0; r < 8; ++r) banks |= rows[lane / 8 * 8 + r].banks;
  if (banks != 0xff) emulation::fail("a bank conflict in ldmatrix");
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto at = [&](int i) -> uint32_t {
      return Transposed ? rows[8 * matrix + pair + i].elements[group]
                        : rows[8 * matrix + group].elements[pair + i];
    };
    x[matrix] = at(0) | at(1) << 16;
  }
}

template <DType T>
float widen(uint16_t bits) {
  if constexpr (T == DType::kBFloat16) return __uint_as_float(uint32_t(bits) << 16);
  else return __builtin_bit_cast(_Float16, bits);
}

template <DType T>
uint32_t pack_pair(float first, float second) {
  const auto narrow = [](float x) -> uint32_t {
    if constexpr (T == DType::kFloat16) return __builtin_bit_cast(uint16_t, _Float16(x));
    const uint32_t bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return narrow(first) | narrow(second) << 16;
}

inline float fast_exp(float x) {
  const float power = exp2f(x * 1.44269504f);
  return power < 0x1p-126f ? 0.f : power;
}

template <DType T>
void multiply_accumulate(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  struct Operands {
    float a[8], b[4];
  } own;
  for (int i = 0; i < 8; ++i) own.a[i] = widen<T>(a[i / 2] >> 16 * (i % 2));
  for (int i = 0; i < 4; ++i) own.b[i] = widen<T>((i < 2 ? b0 : b1) >> 16 * (i % 2));
  const auto lanes = emulation::exchange(own);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + 8 * (i / 2), column = 2 * (lane % 4) + i % 2;
    double sum = c[i];
    for (int k = 0; k < 16; ++k) {
      sum += double(lanes[4 * (row % 8) + k % 8 / 2].a[4 * (k / 8) + 2 * (row / 8) + k % 2]) *
             lanes[4 * column + k % 8 / 2].b[2 * (k / 8) + k % 2];
    }
    c[i] = float(sum);
  }
}

}  // namespace ff
