// What each kernel is given. Python has checked the shapes and allocated every buffer.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FF_INLINE __host__ __device__ __forceinline__
#else
#define FF_INLINE inline __attribute__((always_inline))
#endif

namespace ff {

template <class T>
FF_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
FF_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
template <class T>
FF_INLINE constexpr T clamped(T x, T low, T high) {
  return lesser(greater(x, low), high);
}
template <class T, class U>
FF_INLINE constexpr T ceil_div(T x, U step) {
  return (x + step - 1) / step;
}
template <class T, class U>
FF_INLINE constexpr T round_up(T x, U step) {
  return ceil_div(x, step) * step;
}

enum class DType : int { kFloat32, kBFloat16, kFloat16, kBool };

FF_INLINE int size_of(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : dtype == DType::kBool ? 1 : 2;
}

// Strides count elements. A null `data` stands for an absent tensor.
struct Matrix {
  char* data;
  int64_t row_stride, column_stride;
  DType dtype;

  FF_INLINE explicit operator bool() const { return data != nullptr; }
  FF_INLINE Matrix from(int64_t row, int64_t column = 0) const {
    const int64_t offset = row * row_stride + column * column_stride;
    return {data + offset * size_of(dtype), row_stride, column_stride, dtype};
  }
  template <class T>
  FF_INLINE T* row(int64_t index) const {
    return reinterpret_cast<T*>(data) + index * row_stride;
  }
};

// A (batch, head, row, column) tensor. An axis that is missing or of size 1 has stride 0, which
// is all that broadcasting needs.
struct View : Matrix {
  int64_t batch_stride, head_stride, elements;
  int width;

  FF_INLINE Matrix matrix(int64_t batch, int64_t head) const {
    if (!data) return *this;
    const int64_t offset = batch * batch_stride + head * head_stride;
    return {data + offset * size_of(dtype), row_stride, column_stride, dtype};
  }
};

// Query i sees keys i - left to i + right. With `align_end`, i is shifted so that the last query
// meets the last key.
struct Band {
  int64_t left, right;
  bool align_end;
};

// An element is dropped when its 16 random bits are below `threshold`, else multiplied by `gain`.
struct Dropout {
  const int64_t* seed;
  int threshold;
  float gain;

  FF_INLINE explicit operator bool() const { return seed != nullptr; }
};

// A cache whose keys and values lie in pages: their batch axis counts those.
struct Pages {
  const int32_t* table;  // contiguous (batch, blocks); null without pages
  int blocks, size, count;

  FF_INLINE explicit operator bool() const { return table != nullptr; }
  // The table may sit on a GPU, unchecked.
  FF_INLINE int at(int64_t batch, int block) const {
    return clamped(table[batch * blocks + block], 0, count - 1);
  }
};

// For packed sequences `batch` is 1, and `queries` and `keys` count all tokens. For a cache, `keys`
// counts a row's slots.
struct Attention {
  View q, k, v, mask, bias, out;
  const float* sinks;
  const float* alibi_slopes;  // read through `alibi_slope`
  int alibi_stride;           // between sequences: `heads`, or 0
  const int32_t *query_offsets, *key_offsets, *key_lengths;
  Pages pages;  // only in a forward pass
  int64_t sequences, batch, queries, keys;
  int heads, kv_heads, dim, value_dim, max_queries, max_keys;
  Band band;
  float scale, softcap;
  Dropout dropout;
  // Contiguous (batch, head, query). The maximum and the sum stay apart because in fp32 their
  // log-sum loses the sum once the maximum is large. `lse` may be null, and in a forward
  // pass on the CPU so may all three.
  float *row_max, *inverse_sum, *lse;
};

struct AttentionGradients {
  View d_out, d_q, d_k, d_v;
  View d_bias;  // fp32, zeroed; may be absent
  const float* d_lse;
  float* delta;  // per row: sum(d_out * out) - d_lse
};

struct Softmax {
  View x, mask;  // the mask is bool or additive
  View out, undropped;
  int64_t batch, heads, rows;
  int width;
  Band band;
  float scale;
  Dropout dropout;
};

struct SoftmaxGradients {
  View probabilities, d_out, d_x;
  int64_t batch, heads, rows;
  int width;
  float scale;
  Dropout dropout;
};

// The mean is centre + offset. Subtracting the two in turn stays precise when the mean dwarfs the
// deviation.
struct RowMoments {
  float centre, offset, inverse_deviation;
};

// Every matrix but the parameters has a column stride of 1.
struct LayerNorm {
  Matrix x, residual, weight, bias, out, sum;
  RowMoments* moments;  // may be null on the CPU
  int64_t rows;
  int width;
  float eps;
  Dropout dropout;
  bool rms;  // takes the mean to be zero, and saves it so
};

struct LayerNormGradients {
  Matrix sum, weight, d_out, d_sum_out;
  Matrix d_sum, d_x;  // d_x is absent when it would equal d_sum
  const RowMoments* moments;
  float*
      partials;  // (parts, 2, width): shares of the weight's and the bias's gradient; may be null
  int64_t rows;
  int width, parts;
  Dropout dropout;
  bool rms;
};

enum class Activation : int { kNone, kRelu, kGelu, kGeluTanh, kSilu };

// Device memory that lasts one call. A launcher that takes more than there is launches nothing,
// and Python, told the need, calls again.
struct DeviceScratch {
  char* data;
  int64_t size, needed;

  template <class T>
  T* take(int64_t count) {
    const int64_t first = needed;
    needed += round_up(count * int64_t(sizeof(T)), 256);
    return sufficed() ? reinterpret_cast<T*>(data + first) : nullptr;
  }
  bool sufficed() const { return needed <= size; }
};

// Where a kernel runs. `workers` counts threads on a CPU and multiprocessors on a GPU.
struct Launch {
  int workers, device;
  DeviceScratch* scratch;
};

// Each native library defines these six.
void attention_forward(const Attention&, Launch);
void attention_backward(const Attention&, const AttentionGradients&, Launch);
void softmax_forward(const Softmax&, Launch);
void softmax_backward(const SoftmaxGradients&, Launch);
void layer_norm_forward(const LayerNorm&, Launch);
void layer_norm_backward(const LayerNormGradients&, Launch);

}  // namespace ff
