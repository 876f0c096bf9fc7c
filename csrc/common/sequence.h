// Where a sequence lies, and which of its keys each query may see.
#pragma once

#include "common/params.h"

namespace ff {

struct Span {
  int begin, end;

  FF_INLINE int size() const { return end - begin; }
  FF_INLINE bool empty() const { return end <= begin; }
  FF_INLINE Span within(Span other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
  FF_INLINE bool covers(Span other) const { return begin <= other.begin && other.end <= end; }
};

// A key is visible when lower <= key - query <= upper.
struct Diagonals {
  int queries, keys, lower, upper;

  FF_INLINE Span keys_of(int query) const { return keys_of_any({query, query + 1}); }
  FF_INLINE Span keys_of_any(Span rows) const {
    return {greater(rows.begin + lower, 0), lesser(rows.end + upper, keys)};
  }
  FF_INLINE Span keys_of_all(Span rows) const {
    return keys_of_any({rows.end - 1, rows.begin + 1});
  }
  FF_INLINE Span queries_of_any(Span columns) const {
    return {greater(columns.begin - upper, 0), lesser(columns.end - lower, queries)};
  }
};

FF_INLINE Diagonals diagonals_of(Band band, int queries, int keys) {
  const int64_t shift = band.align_end ? keys - queries : 0;
  return {queries, keys, int(greater<int64_t>(shift - band.left, -queries)),
          int(lesser<int64_t>(shift + band.right, keys))};
}

struct Sequence : Diagonals {
  int64_t batch, first_query, first_key;

  FF_INLINE Matrix query_rows(const View& view, int head) const {
    return view.matrix(batch, head).from(first_query);
  }
  FF_INLINE Matrix key_rows(const View& view, int kv_head) const {
    return view.matrix(batch, kv_head).from(first_key);
  }
  // Indexes the row statistics and names the row to dropout.
  FF_INLINE int64_t row_id(const Attention& call, int head, int query) const {
    return (batch * call.heads + head) * call.queries + first_query + query;
  }
};

// Offsets may sit on a GPU, unchecked, so they are clamped here. The first and the last index
// stand for the tokens before and after all sequences.
FF_INLINE Span packed_span(const int32_t* offsets, int64_t index, int64_t count, int total) {
  const int begin = index == 0 ? 0 : clamped<int>(offsets[index - 1], 0, total);
  return {begin, index == count - 1 ? total : clamped<int>(offsets[index], begin, total)};
}

FF_INLINE Sequence sequence_at(const Attention& call, int64_t index) {
  if (!call.query_offsets) {
    const int keys =
        call.key_lengths ? clamped<int>(call.key_lengths[index], 0, call.keys) : call.keys;
    return {diagonals_of(call.band, call.queries, keys), index, 0, 0};
  }
  const Span rows = packed_span(call.query_offsets, index, call.sequences, call.queries);
  const Span columns = packed_span(call.key_offsets, index, call.sequences, call.keys);
  Diagonals diagonals = diagonals_of(call.band, rows.size(), columns.size());
  // Tokens outside every sequence see nothing, and so get zeros.
  if (index == 0 || index == call.sequences - 1) diagonals.upper = -rows.size();
  return {diagonals, 0, rows.begin, columns.begin};
}

// Takes the index of `sequence_at`, for a sequence that sees some key.
FF_INLINE float alibi_slope(const Attention& call, int64_t index, int head) {
  return call.alibi_slopes[(index - (call.query_offsets != nullptr)) * call.alibi_stride + head];
}

}  // namespace ff
