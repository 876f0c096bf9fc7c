// A linear layer whose weight was packed beforehand, in fp32, bf16 or int8. The layout is that of
// kernels/ops/packed_linear.py: slices of columns, each of which feeds one column of register
// tiles.
#include "common/arguments.h"
#include "cpu/pairs.h"
#include "cpu/quads.h"
#include "cpu/tuning.h"

namespace ff {
namespace {

enum class Precision : int { kFloat32, kBFloat16, kInt8 };

constexpr int kColumns = kMicroVectors * kLanes;

struct PackedLinear {
  Matrix x, out;
  float* weight;  // (slices, steps, kColumns) lanes
  // For each column. Only int8 reads the last two: its scale, and the sum of its integers.
  const float *bias, *scales, *totals;
  int64_t rows;
  int width, depth, steps;
  Precision precision;
  bool relu;
};

PackedLinear narrowed(PackedLinear call, Part part) {
  for (Matrix* rows : {&call.x, &call.out}) *rows = rows->from(part.first_of(call.rows));
  call.rows = part.count_of(call.rows);
  return call;
}

// Two bf16 of the weight, for processors that must multiply them as fp32.
struct WidenedPairs : Singles {
  static constexpr int kParts = 2;
  static FF_INLINE Floats part(Floats lanes, int index) {
    return Floats(index ? Bits(lanes) & 0xffff0000u : Bits(lanes) << 16);
  }
};

template <class Lane>
constexpr bool kQuantised = std::is_base_of_v<Quads, Lane>;

// Some rows of x in the lanes that the product takes, and where their results go.
struct Block {
  Panel x;
  const Levels* levels;
  Matrix out;
  int rows;
};

// Walks through the slice that comes next, while the tiles of this one are multiplied.
struct Ahead {
  const char* address;
  int stride;
};

template <class Lane, int Rows>
__attribute__((noinline)) void multiply_strips(const PackedLinear& call, const Block& block,
                                               int row, int strips, int slice, Ahead& ahead) {
  constexpr int kLines = ceil_div(4 * kColumns, 64);
  const Panel weight{call.weight + int64_t(slice) * call.steps * kColumns, kColumns};
  const int first = slice * kColumns, columns = call.width - first, stride = ahead.stride / kLines;
  // Copies, because any store of a result might otherwise have changed them.
  const Panel x = block.x, results{block.out.row<float>(0) + first, block.out.row_stride};
  const Levels* levels = block.levels;
  const float *bias = call.bias + first, *scales = call.scales + first;
  const float* totals = call.totals + first;
  const float floor = call.relu ? 0.f : kHidden;
  const int steps = call.steps;
  const char* next = ahead.address;
  for (; strips; --strips, row += Rows) {
    typename Lane::Sum sums[Rows][kMicroVectors] = {};
    accumulate<Lane>(plain(x.from(row)), weight, steps, sums, [&](const float*) FF_LAMBDA {
      unrolled<kLines>([&](auto) FF_LAMBDA { __builtin_prefetch(next += stride, 0, 2); });
    });
    const auto write = [&](Panel target) FF_LAMBDA {
      unrolled<Rows * kMicroVectors>([&](auto index) FF_LAMBDA {
        constexpr int r = index / kMicroVectors, v = index % kMicroVectors, column = v * kLanes;
        Floats value = __builtin_convertvector(sums[r][v], Floats);
        if constexpr (kQuantised<Lane>) {
          const auto [low, step] = levels[row + r];
          value = multiply_add(value, splat(step), low * load(totals + column));
          value = multiply_add(value, load(scales + column), load(bias + column));
        } else {
          value += load(bias + column);
        }
        store(target.row(r) + column, maximum(splat(floor), value));
      });
    };
    const Panel out = results.from(row);
    float ragged[Rows][kColumns];
    write(columns >= kColumns ? out : Panel{ragged[0], kColumns});
    for (int r = 0; r < Rows && columns < kColumns; ++r)
      std::memcpy(out.row(r), ragged[r], 4 * columns);
  }
  ahead.address = next;
}

template <class Lane>
void multiply(const PackedLinear& call, const Block& block, Share slices) {
  // Widening bf16 takes spare registers, as int8 does.
  constexpr int kRows = kQuantised<Lane> || Lane::kParts > 1 ? kQuadRows : kMicroRows;
  // Strips differ by one row at most, because a low one would idle the multipliers.
  const int strips = ceil_div(block.rows, kRows), low = block.rows / strips;
  const int taller = block.rows % strips;
  for (int slice = slices.begin; slice < slices.end; ++slice) {
    const float* next = call.weight + int64_t(slice + 1) * call.steps * kColumns;
    Ahead ahead{reinterpret_cast<const char*>(next), ceil_div(4 * kColumns, strips)};
    unrolled<kRows>([&](auto index) FF_LAMBDA {
      if (index == low && taller)
        multiply_strips<Lane, index + 1>(call, block, low * (strips - taller), taller, slice,
                                         ahead);
      if (index + 1 == low)
        multiply_strips<Lane, index + 1>(call, block, 0, strips - taller, slice, ahead);
    });
  }
}

void multiply_rows(const PackedLinear& call, Share rows, Share slices) {
  Scratch scratch;
  const Matrix x = call.x.from(rows.begin);
  Block block{{x.row<float>(0), x.row_stride},
              nullptr,
              call.out.from(rows.begin),
              int(rows.end - rows.begin)};
  if (call.precision == Precision::kFloat32) return multiply<Singles>(call, block, slices);
  if (call.precision == Precision::kInt8) {
    block.x = make_panel(scratch, block.rows, call.steps);
    Levels* levels = reinterpret_cast<Levels*>(scratch.take(2 * block.rows));
    // Each stage runs over all rows, so that the latencies of different rows overlap.
    for (int r = 0; r < block.rows; ++r) levels[r] = levels_of({x, r}, call.depth);
    for (int r = 0; r < block.rows; ++r) quantise({x, r}, call.depth, levels[r], block.x.row(r));
    block.levels = levels;
    return (DotQuads::supported() ? multiply<DotQuads> : multiply<Quads>)(call, block, slices);
  }
#ifdef FF_PAIRS
  if (multiplies_bf16()) {
    block.x = pair_columns(block.x.data, block.x.stride, block.rows, call.depth, scratch);
    return multiply<Pairs>(call, block, slices);
  }
#endif
  block.x = view_or_pack(x, block.rows, call.depth, make_panel(scratch, block.rows, call.depth));
  multiply<WidenedPairs>(call, block, slices);
}

void packed_linear(const PackedLinear& call, Launch launch) {
  const int slices = ceil_div(call.width, kColumns);
  // A lone row costs as much as several: it waits for the weight to arrive.
  const double work = double(greater<int64_t>(call.rows, kFewRows)) * call.width * call.depth;
  const int threads = clamped<double>(work / kPackedThreadMultiplies, 1, launch.workers);
  // A block of x stays in L2 while the weight streams past it.
  const int most_rows = greater(kPackedBlockLanes / call.steps, 4 * kMicroRows);
  const bool by_rows = call.rows >= kPackedThreadRows * threads;
  const int64_t down = round_up(ceil_div(call.rows, most_rows), by_rows ? threads : 1);
  const int across = by_rows ? 1 : lesser(threads, slices);
  parallel_for(down * across, threads, [&](int64_t task) {
    multiply_rows(call, Share(call.rows, task % down, down), Share(slices, task / down, across));
  });
}

void bind_packed_linear(Arguments& args) {
  PackedLinear call{};
  const Tensor x = args.tensor("x"), weight = args.flat<int32_t>("weight");
  const Tensor columns = args.flat<float>("columns");
  if (size_at(weight, 1) != kColumns || args.integer("lanes") != kLanes)
    throw std::invalid_argument("the weight was packed for another instruction set");
  call.x = rows_of(x);
  call.rows = count_rows(x);
  call.weight = data_of<float>(weight);
  call.steps = size_at(weight, 2);
  call.bias = data_of<float>(columns);
  call.scales = call.bias + size_at(columns, 1);
  call.totals = call.scales + size_at(columns, 1);
  call.width = args.integer("width");
  call.depth = args.integer("depth");
  call.precision = Precision(args.integer("precision"));
  call.relu = args.flag("relu");
  call.out = rows_of(args.flat<float>("out"));
  args.run(packed_linear, call);
}

void bind_packing_layout(Arguments& args) {
  int32_t* layout = args.array<int32_t>("layout");
  layout[0] = kLanes;
  layout[1] = kColumns;
}

}  // namespace
}  // namespace ff

FF_EXPORT(packed_linear)
FF_EXPORT(packing_layout)
