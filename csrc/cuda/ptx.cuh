// The inline PTX that every chip from sm_80 on runs.
//
// Below, lane = 4 * g + t, and a register holds two 16-bit neighbours, the first in its low half.
#pragma once

#include <cuda_runtime.h>

#include "common/params.h"

#define FF_DEVICE __device__ __forceinline__
#define FF_UNROLL _Pragma("unroll")
#define FF_ROLLED _Pragma("unroll 1")

namespace ff {

// Aligned to the period of the widest swizzle.
template <class Layout = char>
FF_DEVICE Layout* shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  return reinterpret_cast<Layout*>(bytes);
}

FF_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// The compiler cannot see where a pointer inside a struct leads, and would use slower generic
// accesses.
template <class T>
FF_DEVICE T* in_global(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Hides where a pointer came from. The compiler then keeps what derives from it near its use,
// instead of holding it in registers for other branches or later iterations.
template <class T>
FF_DEVICE T*& recomputed(T*& pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// Keeps the compiler from moving a register's reads or writes past this point.
FF_DEVICE void pin_register(float& x) { asm volatile("" : "+f"(x)::"memory"); }
FF_DEVICE void pin_register(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

// Starts copying 16 bytes to shared memory. Without `valid` it writes zeros and reads nothing.
FF_DEVICE void copy_async(void* target, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
               "l"(source), "r"(valid ? 16 : 0)
               : "memory");
}

FF_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of this thread's latest groups are unfinished.
template <int Pending>
FF_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Lane l points at row l % 8 of 8 x 8 matrix l / 8. Register i gets matrix i's (g, 2t) and
// (g, 2t + 1), or transposed its (2t, g) and (2t + 1, g).
template <bool Transposed>
FF_DEVICE void load_matrices(uint32_t (&x)[4], const void* row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// c (16 x 8) += a (16 x 16) * b (16 x 8). A lane holds these elements and their right neighbours:
// of a, (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8); of b's transpose, (g, 2t), (g, 2t + 8);
// of c, (g, 2t) in `upper` and (g + 8, 2t) in `lower`.
template <DType T>
FF_DEVICE void multiply_accumulate(float* upper, float* lower, const uint32_t (&a)[4],
                                   const uint32_t* b) {
#define FF_MMA(type)                                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (T == DType::kBFloat16) FF_MMA("bf16");
  else FF_MMA("f16");
#undef FF_MMA
}

// Unlike `atomicAdd`, never waits for the old value.
FF_DEVICE void add_atomically(float* target, float x) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(target), "f"(x) : "memory");
}

// These flush subnormal numbers to zero. To keep them, `exp2f` spends three more instructions.
FF_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FF_DEVICE float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

constexpr float kLog2E = 1.44269504f;

FF_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }

// Rounds to nearest even. PTX takes the high half first.
template <DType T>
FF_DEVICE uint32_t pack_pair(float first, float second) {
  uint32_t pair;
  if constexpr (T == DType::kBFloat16)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

template <DType T>
FF_DEVICE float widen(uint16_t bits) {
  if constexpr (T == DType::kBFloat16) {
    return __uint_as_float(uint32_t(bits) << 16);
  } else {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
    return wide;
  }
}

}  // namespace ff
