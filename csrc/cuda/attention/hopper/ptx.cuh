// The inline PTX that only sm_90a runs.
#pragma once

#include <cuda.h>

#include "cuda/attention/sums.cuh"

namespace ff {

// An mbarrier. A phase ends when all arrivals are in, and all the bytes that they announced.
class Barrier {
 public:
  FF_DEVICE void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }
  FF_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  FF_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  // Returns once the latest phase of this parity has ended. A new barrier counts as after an odd
  // one.
  FF_DEVICE void wait(int parity) {
    asm volatile(
        "{\n.reg .pred ended;\n"
        "again:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra.uni again;\n}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  FF_DEVICE uint32_t address() const { return shared_address(this); }

 private:
  uint64_t state_;
};

// TMA and wgmma reach shared memory by another path than ordinary stores, the async proxy. This
// shows them the thread's earlier stores.
FF_DEVICE void fence_for_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

FF_DEVICE void copy_box(void* target, const CUtensorMap& map, const int (&at)[5],
                        Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(target)),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier.address())
      : "memory");
}

FF_DEVICE void copy_bytes(void* target, const void* source, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(barrier.address())
      : "memory");
}

// Named barriers. Number 0 is that of __syncthreads.
FF_DEVICE void sync_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
FF_DEVICE void arrive_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// A warpgroup's threads keep this many registers each, or wait until they can have as many.
template <int Count>
FF_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
FF_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

FF_DEVICE void add_four_atomically(float* target, float a, float b, float c, float d) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(a), "f"(b),
               "f"(c), "f"(d)
               : "memory");
}

// Orders the thread's accesses to registers before the products that follow.
FF_DEVICE void fence_registers() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FF_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most `Pending` of the warp's latest groups are unfinished.
template <int Pending>
FF_DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// A factor in shared memory. Its vectors are the tile's rows, or if transposed its columns.
template <bool Transposed>
struct Descriptor {
  uint64_t bits;
};

// clang-format off
#define FF_SUMS_8(c) "+f"(d.x[0][c]), "+f"(d.x[0][c + 1]), "+f"(d.x[1][c]), "+f"(d.x[1][c + 1])
#define FF_SUMS_32(c) FF_SUMS_8(c), FF_SUMS_8(c + 2), FF_SUMS_8(c + 4), FF_SUMS_8(c + 6)
#define FF_SUMS_64 FF_SUMS_32(0), FF_SUMS_32(8)
#define FF_SUMS_128 FF_SUMS_64, FF_SUMS_32(16), FF_SUMS_32(24)
#define FF_NAMES_64                                                             \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "      \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FF_NAMES_128 FF_NAMES_64 ", "                                                 \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FF_WGMMA_OF(type, n, flag, operands, ...)                                         \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " flag ", 0;\n"                      \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type            \
               " {" FF_NAMES_##n "}, " operands ";\n}" : FF_SUMS_##n : "r"(int(add)), __VA_ARGS__)
#define FF_WGMMA(...)                                                     \
  if constexpr (T == DType::kBFloat16) { FF_WGMMA_OF("bf16", __VA_ARGS__); } \
  else { FF_WGMMA_OF("f16", __VA_ARGS__); }

// Starts d = a * b, plus d if `add`, for a warpgroup's 64 rows and a depth of 16. Each warp holds
// 16 rows of d, and of a if that is in registers.
template <DType T, int Columns, bool TransposedA, bool TransposedB>
FF_DEVICE void start_multiply(Sums<16, Columns>& d, Descriptor<TransposedA> a,
                              Descriptor<TransposedB> b, bool add) {
#define FF_FACTORS "l"(a.bits), "l"(b.bits), "n"(int(TransposedA)), "n"(int(TransposedB))
  if constexpr (Columns == 64) {
    FF_WGMMA(64, "%32", "%33, %34, add, 1, 1, %35, %36", FF_FACTORS)
  } else {
    FF_WGMMA(128, "%64", "%65, %66, add, 1, 1, %67, %68", FF_FACTORS)
  }
#undef FF_FACTORS
}

template <DType T, int Columns, bool TransposedB>
FF_DEVICE void start_multiply(Sums<16, Columns>& d, const Fragment& a, Descriptor<TransposedB> b,
                              bool add) {
#define FF_FACTORS "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "l"(b.bits), "n"(int(TransposedB))
  if constexpr (Columns == 64) {
    FF_WGMMA(64, "%32", "{%33, %34, %35, %36}, %37, add, 1, 1, %38", FF_FACTORS)
  } else {
    FF_WGMMA(128, "%64", "{%65, %66, %67, %68}, %69, add, 1, 1, %70", FF_FACTORS)
  }
#undef FF_FACTORS
}
// clang-format on

}  // namespace ff
