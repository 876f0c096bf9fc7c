// With a few dozen scattered keys, setting up tiles and gathering rows costs several times the
// arithmetic. So each query reads its keys where they lie, for all heads together.
#include "cpu/attention_tokens.h"

#include "cpu/scores.h"
#include "cpu/tuning.h"

namespace ff {
namespace {

// One row of the batch: where each key and value lies. The last is repeated to fill a vector.
struct Tokens {
  int count = 0;
  const float *keys[kMostTokenPages + kLanes], *values[kMostTokenPages + kLanes];

  void find(const Attention& call, int64_t batch) {
    count = sequence_at(call, batch).keys;
    for (int index = 0; index < round_up(count, kLanes); ++index) {
      const int64_t page = call.pages.at(batch, lesser(index, count - 1));
      keys[index] = call.k.row<float>(0) + page * call.k.batch_stride;
      values[index] = call.v.row<float>(0) + page * call.v.batch_stride;
    }
  }
};

// Fetches the next row's tokens a few at a time, but for those that this row shares.
class Successor {
 public:
  Successor(const Attention& call, const Tokens& own, const Tokens& next)
      : call_(call),
        own_(own),
        next_(next),
        each_time_(ceil_div(next.count, call.queries * (call.heads + own.count / kLanes))) {}

  FF_INLINE void fetch_some() {
    for (const int end = lesser(done_ + each_time_, next_.count); done_ < end; ++done_) {
      if (done_ < own_.count && own_.keys[done_] == next_.keys[done_]) continue;
      fetch(next_.keys[done_], call_.kv_heads * call_.dim);
      fetch(next_.values[done_], call_.kv_heads * call_.value_dim);
    }
  }

 private:
  static FF_INLINE void fetch(const float* token, int floats) {
    for (int offset = 0; offset < floats; offset += 16) __builtin_prefetch(token + offset, 0, 2);
  }

  const Attention& call_;
  const Tokens &own_, &next_;
  const int each_time_;
  int done_ = 0;
};

// A query's scores for a vector of keys from `first`, in every head.
FF_INLINE void score(const Attention& call, const float* query, const Tokens& tokens, int first,
                     Panel scores) {
  const int group = call.heads / call.kv_heads, dim = call.dim;
  const Ints real = lane_index() < tokens.count - first;
  const float* keys[kLanes];
  unrolled<kLanes>([&](auto i) FF_LAMBDA { keys[i] = tokens.keys[first + i]; });
  for (int head = 0; head < call.heads; ++head, query += call.q.head_stride) {
    int64_t offset = (group == 1 ? head : head / group) * call.k.head_stride;
    Floats sums[kLanes] = {};
#pragma GCC unroll 1
    for (int column = 0; column < dim; column += kLanes, offset += kLanes) {
      // One index serves all keys, where the compiler would keep a pointer for each.
      asm("" : "+r"(offset));
      const Floats q = load(query + column);
      unrolled<kLanes>(
          [&](auto i) FF_LAMBDA { sums[i] = multiply_add(q, load(keys[i] + offset), sums[i]); });
    }
    store(scores.row(head) + first, real ? row_sums(sums) * call.scale : splat(kHidden));
  }
}

template <int Vectors>
FF_INLINE void mix(const float* weights, const Tokens& tokens, int64_t offset, float gain,
                   float* out) {
  // Two keys at a time hide the latency. One past the end has a weight of zero.
  Floats sums[2][Vectors] = {};
  for (int key = 0; key < tokens.count; key += 2) {
    unrolled<2 * Vectors>([&](auto index) FF_LAMBDA {
      constexpr int i = index / Vectors, v = index % Vectors;
      const Floats value = load(tokens.values[key + i] + offset + v * kLanes);
      sums[i][v] = multiply_add(splat(weights[key + i]), value, sums[i][v]);
    });
  }
  unrolled<Vectors>([&](auto v)
                        FF_LAMBDA { store(out + v * kLanes, (sums[0][v] + sums[1][v]) * gain); });
}

// Each stage runs over all heads, so that the latencies of different heads overlap.
void attend_row(const Attention& call, int64_t batch, const Tokens& tokens, Successor successor,
                Panel scores, float* gains) {
  const int group = call.heads / call.kv_heads;
  for (int query = 0; query < call.queries; ++query) {
    for (int first = 0; first < tokens.count; first += kLanes) {
      score(call, call.q.row<float>(query) + batch * call.q.batch_stride, tokens, first, scores);
      successor.fetch_some();
    }
    for (int head = 0; head < call.heads; ++head) {
      float* row = scores.row(head);
      const float shift = shift_for(row_maximum(row, tokens.count, kHidden));
      gains[head] = inverse_or_zero(lane_sum(exponentiate(row, tokens.count, shift, [](int) {})));
    }
    for (int head = 0; head < call.heads; ++head) {
      float* out =
          call.out.row<float>(query) + batch * call.out.batch_stride + head * call.out.head_stride;
      const int64_t offset = (group == 1 ? head : head / group) * call.v.head_stride;
      successor.fetch_some();
      int column = 0;
      for (; column + 4 * kLanes <= call.value_dim; column += 4 * kLanes)
        mix<4>(scores.row(head), tokens, offset + column, gains[head], out + column);
      for (; column < call.value_dim; column += kLanes)
        mix<1>(scores.row(head), tokens, offset + column, gains[head], out + column);
    }
  }
}

bool fits(const Attention& call) {
  if (!call.pages || call.pages.size != 1 || call.keys > kMostTokenPages) return false;
  if (call.mask || call.bias || call.sinks || call.alibi_slopes || call.softcap || call.dropout ||
      call.row_max || lesser(call.band.left, call.band.right) < call.keys + call.queries)
    return false;
  for (const View* view : {&call.q, &call.k, &call.v, &call.out})
    if (view->dtype != DType::kFloat32 || view->column_stride != 1 || view->width % kLanes)
      return false;
  return call.queries <= kMemoryBoundRows;
}

}  // namespace

bool attend_to_tokens(const Attention& call, Launch launch) {
  if (!fits(call)) return false;
  const int64_t work = call.batch * call.queries * call.heads * (call.dim + call.value_dim) *
                       sequence_at(call, 0).keys;
  const int threads = work < kParallelMultiplies ? 1 : lesser<int64_t>(launch.workers, call.batch);
  parallel_for(threads, threads, [&](int64_t task) {
    const Share share(call.batch, task, threads);
    Scratch scratch;
    const Panel scores = make_panel(scratch, call.heads, call.keys);
    float* gains = scratch.take(call.heads);
    Tokens rows[2];
    rows[share.begin % 2].find(call, share.begin);
    for (int64_t batch = share.begin; batch < share.end; ++batch) {
      Tokens &own = rows[batch % 2], &next = rows[1 - batch % 2];
      if (batch + 1 < share.end) next.find(call, batch + 1);
      else next.count = 0;
      attend_row(call, batch, own, {call, own, next}, scores, gains);
    }
  });
  return true;
}

}  // namespace ff
