// Chooses each sentence's next beams from their logits. kernels/backends/step_formulas.py says the
// same in torch's ops, and step_calls.py describes the state.
#include <algorithm>
#include <cmath>

#include "common/arguments.h"
#include "cpu/elements.h"
#include "cpu/prefetch.h"
#include "cpu/rows.h"
#include "cpu/vector_math.h"

namespace ff {
namespace {

struct Beams {
  Matrix logits;
  int64_t *tokens, *positions;
  int32_t *going, *lengths, *block_table, *history, *limits, *endings, *best_tokens;
  float *log_p, *best_scores;
  int64_t sentences;
  int beam, parents, n_best, capacity, vocabulary, end;
  float alpha;

  float penalty(int length) const { return std::pow((5.f + length) / 6.f, alpha); }
};

Beams narrowed(Beams call, Part part) {
  const int64_t first = part.first_of(call.sentences), row = first * call.beam;
  call.logits = call.logits.from(first * call.parents);
  for (int32_t** each : {&call.going, &call.limits, &call.endings}) *each += first;
  for (int64_t** each : {&call.tokens, &call.positions}) *each += row;
  for (int32_t** each : {&call.block_table, &call.history}) *each += row * call.capacity;
  call.lengths += row;
  call.log_p += row;
  call.best_scores += first * call.n_best;
  call.best_tokens += first * call.n_best * call.capacity;
  call.sentences = part.count_of(call.sentences);
  return call;
}

struct Candidate {
  float score = kHidden;
  int parent = 0, token = 0;
};

// The best few that were offered, best first. NaN never gets in.
struct Ranking {
  Candidate* entries;
  int size;

  Ranking(Scratch& scratch, int size)
      : entries(reinterpret_cast<Candidate*>(scratch.take(3 * size))), size(size) {
    std::uninitialized_fill_n(entries, size, Candidate{});
  }
  FF_INLINE bool admits(float score) const { return score > entries[size - 1].score; }
  void offer(Candidate candidate) const {
    if (!admits(candidate.score)) return;
    int rank = size - 1;
    for (; rank && entries[rank - 1].score < candidate.score; --rank)
      entries[rank] = entries[rank - 1];
    entries[rank] = candidate;
  }
};

constexpr int kGroup = 16 * kLanes;

// Offers a beam's words, and gives the score of its ending here.
float extend(const Beams& call, int parent, const Ranking* words) {
  Scratch scratch;
  const Row<Float32, true> row(call.logits, parent);
  const float* logits = call.logits.row<float>(parent);
  const auto read = [&](int column, auto count)
                        FF_LAMBDA { return padded(row.read(column, count), count, kHidden); };
  // The best words can only lie in the few groups whose maxima are high enough.
  const int groups = ceil_div(call.vocabulary, kGroup);
  float *maxima = scratch.take(groups), highest = kHidden;
  for (int group = 0; group < groups; ++group) {
    Floats lanes = splat(kHidden);
    for_each_vector(group * kGroup, lesser((group + 1) * kGroup, call.vocabulary),
                    [&](int column, auto count)
                        FF_LAMBDA { lanes = maximum(read(column, count), lanes); });
    highest = greater(highest, maxima[group] = lane_max(lanes));
  }
  const Floats sums = sum_over(call.vocabulary, [&](int column, auto count) FF_LAMBDA {
    prefetch_beyond(logits + column, 4 * call.logits.row_stride);
    return exp_nonpositive(read(column, count) - highest);
  });
  const float log_sum = std::log(lane_sum(sums)), so_far = call.log_p[parent];
  const auto score = [&](float logit) FF_LAMBDA { return logit - highest - log_sum + so_far; };

  for (int group = 0; words && group < groups; ++group) {
    if (!words->admits(score(maxima[group]))) continue;
    for_each_vector(group * kGroup, lesser((group + 1) * kGroup, call.vocabulary),
                    [&](int column, auto count) FF_LAMBDA {
                      if (!words->admits(score(lane_max(read(column, count))))) return;
                      for (int token = greater(column, call.end + 1); token < column + count;
                           ++token)
                        words->offer({score(logits[token]), parent, token});
                    });
  }
  return score(logits[call.end]);
}

// Puts a hypothesis in the place of the worst so far, if it is better.
void finish(const Beams& call, Candidate ending, int length) {
  ++*call.endings;
  float* worst = std::min_element(call.best_scores, call.best_scores + call.n_best);
  const float score = ending.score / call.penalty(length + 1);
  if (!(score > *worst)) return;
  *worst = score;
  int32_t* tokens = call.best_tokens + (worst - call.best_scores) * call.capacity;
  std::copy_n(call.history + int64_t(ending.parent) * call.capacity, length, tokens);
  std::fill(tokens + length, tokens + call.capacity, call.end);
}

// Each beam takes over the first `count` entries of its parent's row.
void inherit(const Beams& call, int32_t* rows, int count, const Ranking& words) {
  Scratch scratch;
  int32_t* old = reinterpret_cast<int32_t*>(scratch.take(int64_t(call.beam) * count));
  for (int64_t j = 0; j < call.beam; ++j)
    std::copy_n(rows + j * call.capacity, count, old + j * count);
  for (int64_t j = 0; j < call.beam; ++j)
    std::copy_n(old + int64_t(words.entries[j].parent) * count, count, rows + j * call.capacity);
}

// `call` holds one sentence.
void advance(const Beams& call) {
  if (!*call.going) return;
  const int beam = call.beam, length = clamped<int64_t>(*call.positions, 0, call.capacity - 1);
  Scratch scratch;
  const Ranking words(scratch, beam), endings(scratch, beam);
  // A beam that is already behind all the words cannot catch up with them.
  for (int parent = 0; parent < call.parents; ++parent) {
    if (!words.admits(call.log_p[parent])) continue;
    const float ending = extend(call, parent, length == *call.limits ? nullptr : &words);
    if (length) endings.offer({ending, parent});
  }
  // An ending counts if it is among the `beam` best of all candidates.
  for (int rank = 0; rank < beam; ++rank)
    if (endings.entries[rank].score > words.entries[beam - 1 - rank].score)
      finish(call, endings.entries[rank], length);

  inherit(call, call.block_table, length + 1, words);
  inherit(call, call.history, length, words);
  const int horizon = *call.endings >= beam ? length + 1 : *call.limits;
  const float to_beat = *std::min_element(call.best_scores, call.best_scores + call.n_best);
  *call.going = words.entries[0].score / call.penalty(horizon + 1) > to_beat &&
                !(beam == 1 && to_beat > kHidden);
  for (int64_t j = 0; j < beam; ++j) {
    call.log_p[j] = words.entries[j].score;
    call.tokens[j] = call.history[j * call.capacity + length] = words.entries[j].token;
    call.positions[j] += *call.going;
    call.lengths[j] += *call.going;
  }
}

void advance_beams(const Beams& call, Launch launch) {
  const int threads = threads_for_rows(call.sentences, call.vocabulary, launch);
  parallel_for(call.sentences, threads, [&](int64_t sentence) {
    advance(narrowed(call, {sentence, sentence + 1, call.sentences}));
  });
}

void bind_advance_beams(Arguments& args) {
  Beams call{};
  const Tensor logits = args.flat<float>("logits");
  call.logits = rows_of(logits);
  call.vocabulary = size_at(logits, 1);
  call.going = args.array<int32_t>("going");
  call.limits = args.array<int32_t>("limits");
  call.endings = args.array<int32_t>("endings");
  call.log_p = args.array<float>("log_p");
  call.tokens = args.array<int64_t>("tokens");
  call.positions = args.array<int64_t>("positions");
  call.lengths = args.array<int32_t>("lengths");
  const Tensor table = args.flat<int32_t>("block_table");
  call.block_table = data_of<int32_t>(table);
  call.sentences = size_at(table, 3);
  call.beam = size_at(table, 2);
  call.parents = size_at(logits, 2) / call.sentences;
  call.capacity = size_at(table, 1);
  call.history = args.array<int32_t>("history");
  const Tensor best = args.flat<float>("best_scores");
  call.best_scores = data_of<float>(best);
  call.n_best = size_at(best, 1);
  call.best_tokens = args.array<int32_t>("best_tokens");
  call.end = args.integer("end");
  call.alpha = args.real("alpha");
  args.run(advance_beams, call);
}

}  // namespace
}  // namespace ff

FF_EXPORT(advance_beams)
