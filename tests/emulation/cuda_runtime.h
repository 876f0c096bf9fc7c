// The part of CUDA that csrc/cuda uses, on the host. A block's threads are fibers.
//
// It is built to expose mistakes. Each warp runs as far ahead of the others as barriers let it, in
// an order that keeps changing; shared memory starts as NaN; and a launch that a GPU would refuse
// fails here.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>

#define __device__
#define __grid_constant__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

// One launch runs at a time.
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

// Abandons the launch, which then reports this message.
[[noreturn]] void fail(const char* message);
void block_barrier();
// Waits for the whole warp, and gives what each lane offered. The slots are kSlotBytes apart.
constexpr int kSlotBytes = 64;
const char* exchange_bytes(const void* offer, int size);
char* shared_bytes();
bool in_shared_memory(const void* pointer, int size);
void start_copy(void* target, const void* source, bool valid);
void close_copy_group();
void finish_copies(int pending_groups);
bool run_grid(unsigned blocks, unsigned threads, size_t shared, size_t shared_limit,
              const std::function<void()>& kernel);
const char* last_failure();

template <class T>
struct Offers {
  const char* slots;
  const T& operator[](int lane) const {
    return *reinterpret_cast<const T*>(slots + lane * kSlotBytes);
  }
};

template <class T>
Offers<T> exchange(const T& offer) {
  static_assert(sizeof offer <= kSlotBytes);
  return {exchange_bytes(&offer, sizeof offer)};
}

inline std::map<void*, size_t> shared_limits;

}  // namespace emulation

inline void __syncthreads() { emulation::block_barrier(); }
inline void __syncwarp() { emulation::exchange(0); }

template <class T>
T __shfl_sync(unsigned, T x, int lane) {
  return emulation::exchange(x)[lane % 32];
}
template <class T>
T __shfl_xor_sync(unsigned, T x, int distance) {
  return emulation::exchange(x)[(threadIdx.x ^ distance) % 32];
}

inline bool __any_sync(unsigned, bool x) {
  const auto offers = emulation::exchange(x);
  for (int lane = 0; lane < 32; ++lane) x |= offers[lane];
  return x;
}

inline float atomicAdd(float* target, float x) {
  const float old = *target;
  *target += x;
  return old;
}

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a * (1.f / b); }

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return emulation::last_failure(); }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  emulation::shared_limits[reinterpret_cast<void*>(kernel)] = bytes;
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "a kernel's parameters must fit 4 KB");
  const size_t limit =
      emulation::shared_limits.try_emplace(reinterpret_cast<void*>(kernel), 48 << 10).first->second;
  const bool finished =
      emulation::run_grid(config->gridDim.x, config->blockDim.x, config->dynamicSmemBytes, limit,
                          [&] { kernel(arguments...); });
  return finished ? cudaSuccess : cudaErrorLaunchFailure;
}
