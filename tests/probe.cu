// Runs each wrapper of ptx.cuh in one warp, so that its lanes can be compared with another source.
#include <tvm/ffi/c_api.h>

#include "cuda/launch.cuh"
#include "cuda/ptx.cuh"

namespace ff {

// `input` is (32, 8) words, a row per lane, and `output` is (32, 16).
template <DType T>
__global__ void probe_kernel(const uint32_t* input, uint32_t* output) {
  const int lane = threadIdx.x;
  const uint32_t* in = input + 8 * lane;
  uint32_t* out = output + 16 * lane;
  char* row = shared_memory() + 16 * lane;
  copy_async(row, in, lane != 5);
  commit_copies();
  await_copies<0>();
  __syncwarp();
  uint32_t plain[4], transposed[4];
  load_matrices<false>(plain, row);
  load_matrices<true>(transposed, row);
  const uint32_t a[4] = {in[0], in[1], in[2], in[3]};
  float c[4] = {1.f, 2.f, 3.f, 4.f};
  multiply_accumulate<T>(c, a, in[4], in[5]);
  for (int i = 0; i < 4; ++i) {
    out[i] = plain[i];
    out[4 + i] = transposed[i];
    out[8 + i] = __float_as_uint(c[i]);
  }
  out[12] = pack_pair<T>(__uint_as_float(in[6]), __uint_as_float(in[7]));
  out[13] = __float_as_uint(widen<T>(uint16_t(in[0])));
  out[14] = __shfl_xor_sync(0xffffffffu, in[0], 2);
  out[15] = __shfl_sync(0xffffffffu, in[0], 31 - lane);
}

}  // namespace ff

// probe(input's address, output's address, whether bf16)
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_probe(void*, const TVMFFIAny* values, int32_t,
                                                  TVMFFIAny*) {
  using ff::DType;
  ff::launch(
      values[2].v_int64 ? ff::probe_kernel<DType::kBFloat16> : ff::probe_kernel<DType::kFloat16>,
      {1, 0}, 1, 32, 512, reinterpret_cast<const uint32_t*>(values[0].v_int64),
      reinterpret_cast<uint32_t*>(values[1].v_int64));
  return 0;
}
