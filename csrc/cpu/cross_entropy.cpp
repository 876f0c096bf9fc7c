// Each row's cross-entropy, and its gradient in the place of its logits.
#include <cmath>

#include "common/arguments.h"
#include "cpu/rows.h"
#include "cpu/scores.h"

namespace ff {
namespace {

struct CrossEntropy {
  Matrix logits;
  const int64_t* targets;
  const float* scales;  // null if no gradient is wanted
  float* losses;
  int classes;
  float smoothing, softcap;
};

template <class Element>
void score_rows(const CrossEntropy call, Share share) {
  const int classes = call.classes;
  Scratch scratch;
  const Panel work = make_panel(scratch, 1, classes);
  const Panel slopes = call.softcap ? make_panel(scratch, 1, classes) : Panel{};
  float* const row = work.data;
  for (int64_t r = share.begin; r < share.end; ++r) {
    pack(call.logits.from(r), 1, classes, work);
    if (call.softcap) apply_softcap(work, 1, classes, call.softcap, slopes);
    hide_outside(row, classes, {0, classes});
    const float largest = row_maximum(row, classes, kHidden);
    const int64_t target = clamped<int64_t>(call.targets[r], 0, classes - 1);
    float shortfall = largest - row[target];
    if (call.smoothing) {
      const float total = lane_sum(sum_over(classes, [&](int column, auto count) FF_LAMBDA {
        return padded(largest - load(row + column), count, 0.f);
      }));
      shortfall += call.smoothing * (total / classes - shortfall);
    }
    const Row<Element, true> logits(call.logits, r), ahead(call.logits, r + 1);
    float sum = lane_sum(
        exponentiate(row, classes, largest, [&](int column) FF_LAMBDA { ahead.prefetch(column); }));
    if (target != call.targets[r]) sum = NAN;
    call.losses[r] = shortfall + std::log(sum);
    if (!call.scales) continue;

    row[target] -= (1.f - call.smoothing) * sum;
    const float factor = call.scales[r] / sum, even = call.scales[r] * call.smoothing / classes;
    for_each_vector(0, classes, [&](int column, auto count) FF_LAMBDA {
      const Floats gradient = load(row + column) * factor - even;
      logits.write(column, count, slopes.data ? gradient * load(slopes.data + column) : gradient);
    });
  }
}

void bind_cross_entropy(Arguments& args) {
  CrossEntropy call{};
  const Tensor logits = args.tensor("logits");
  call.logits = rows_of(logits);
  call.classes = size_at(logits, 1);
  call.targets = args.array<int64_t>("target");
  call.scales = args.array<float>("scales");
  call.smoothing = args.real("smoothing");
  call.softcap = args.real("softcap");
  call.losses = args.array<float>("losses");
  const Launch launch = args.launch();
  with_element(call.logits.dtype, [&]<class Element>(Element) {
    share_rows(count_rows(logits), call.classes, launch,
               [&](Share share) { score_rows<Element>(call, share); });
  });
}

}  // namespace
}  // namespace ff

FF_EXPORT(cross_entropy)
