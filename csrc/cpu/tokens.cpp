// The two ends of a decoding step's tokens: their embeddings, and their place in a cache.
#include "common/arguments.h"
#include "cpu/rows.h"

namespace ff {
namespace {

struct Embed {
  const int64_t *tokens, *positions;
  Matrix words, places, out;
  int64_t rows, word_count, place_count;
  int width;
  float gain;
};

Embed narrowed(Embed call, Part part) {
  const int64_t first = part.first_of(call.rows);
  call.tokens += first;
  call.positions += first;
  call.out = call.out.from(first);
  call.rows = part.count_of(call.rows);
  return call;
}

// A replay has no check of the indices, so they are clamped.
void embed(const Embed& call, Launch launch) {
  share_rows(call.rows, call.width, launch, [&](Share share) {
    for (int64_t r = share.begin; r < share.end; ++r) {
      const float* word =
          call.words.row<float>(clamped<int64_t>(call.tokens[r], 0, call.word_count - 1));
      const float* place =
          call.places.row<float>(clamped<int64_t>(call.positions[r], 0, call.place_count - 1));
      float* out = call.out.row<float>(r);
      for (int column = 0; column < call.width; ++column)
        out[column] = place[column] + call.gain * word[column];
    }
  });
}

void bind_embed(Arguments& args) {
  Embed call{};
  const Tensor tokens = args.flat<int64_t>("tokens");
  const Tensor words = args.flat<float>("words"), places = args.flat<float>("places");
  call.tokens = data_of<int64_t>(tokens);
  call.positions = args.array<int64_t>("positions");
  call.words = rows_of(words);
  call.places = rows_of(places);
  call.gain = args.real("gain");
  call.out = rows_of(args.flat<float>("out"));
  call.rows = size_at(tokens, 1);
  call.word_count = size_at(words, 2);
  call.place_count = size_at(places, 2);
  call.width = size_at(words, 1);
  args.run(embed, call);
}

// Each token is a row of `fresh`, and a page of `cache`.
struct StoreTokens {
  Matrix fresh, cache;
  Pages pages;
  const int32_t* lengths;
  int64_t rows;
  int width;
};

StoreTokens narrowed(StoreTokens call, Part part) {
  const int64_t first = part.first_of(call.rows);
  call.fresh = call.fresh.from(first);
  call.pages.table += first * call.pages.blocks;
  call.lengths += first;
  call.rows = part.count_of(call.rows);
  return call;
}

void store_tokens(const StoreTokens& call, Launch launch) {
  share_rows(call.rows, call.width, launch, [&](Share share) {
    for (int64_t r = share.begin; r < share.end; ++r) {
      const int page = call.pages.at(r, clamped(call.lengths[r], 1, call.pages.blocks) - 1);
      std::memcpy(call.cache.row<float>(page), call.fresh.row<float>(r), 4 * call.width);
    }
  });
}

void bind_store_tokens(Arguments& args) {
  StoreTokens call{};
  const Tensor fresh = args.tensor("fresh"), cache = args.flat<float>("cache");
  const Tensor table = args.flat<int32_t>("block_table");
  call.fresh = rows_of(fresh);
  call.cache = rows_of(cache);
  call.pages = {data_of<int32_t>(table), int(size_at(table, 1)), 1, int(size_at(cache, 2))};
  call.lengths = args.array<int32_t>("lengths");
  call.rows = size_at(fresh, 2);
  call.width = size_at(fresh, 1);
  args.run(store_tokens, call);
}

}  // namespace
}  // namespace ff

FF_EXPORT(embed)
FF_EXPORT(store_tokens)
