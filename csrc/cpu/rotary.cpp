// The rotary position embedding.
#include "common/arguments.h"
#include "cpu/elements.h"
#include "cpu/rows.h"

namespace ff {
namespace {

// `out` has a column stride of 1, and `cos` and `sin` have a column for each pair.
struct Rotary {
  View x, cos, sin, out;
  int64_t heads, rows;
  int width, pairs;
  bool interleaved;
  float direction;
};

template <class Element, class Table>
FF_INLINE void turn_row(const Rotary& call, Row<Element> x, Row<Table> cos, Row<Table> sin,
                        Row<Element, true> out) {
  const int pairs = call.pairs;
  if (call.interleaved) {
    const Floats signs =
        from_lanes<Floats>([](int i) { return i % 2 ? 1.f : -1.f; }) * call.direction;
    for_each_vector(0, 2 * pairs, [&](int column, auto count) FF_LAMBDA {
      const auto doubled = [&](Row<Table> table) FF_LAMBDA {
        const Floats half = table.read(column / 2, int(count) / 2);
        return shuffle(half, half, [](int lane) { return lane / 2; });
      };
      const Floats own = x.read(column, count);
      const Floats partner = shuffle(own, own, [](int lane) { return lane ^ 1; });
      out.write(column, count, own * doubled(cos) + partner * (doubled(sin) * signs));
    });
  } else {
    for_each_vector(0, pairs, [&](int column, auto count) FF_LAMBDA {
      const Floats a = x.read(column, count), b = x.read(pairs + column, count);
      const Floats c = cos.read(column, count), s = sin.read(column, count) * call.direction;
      out.write(column, count, a * c - b * s);
      out.write(pairs + column, count, b * c + a * s);
    });
  }
  for_each_vector(2 * pairs, call.width, [&](int column, auto count) FF_LAMBDA {
    out.write(column, count, x.read(column, count));
  });
}

template <class Element, class Table>
void turn_rows(const Rotary call, Share share) {
  for (int64_t id = share.begin; id < share.end;) {
    const int64_t matrix = id / call.rows, first = id % call.rows;
    const int64_t last = lesser(call.rows, first + share.end - id);
    const auto at = [&](const View& view)
                        FF_LAMBDA { return view.matrix(matrix / call.heads, matrix % call.heads); };
    const Matrix x = at(call.x), cos = at(call.cos), sin = at(call.sin), out = at(call.out);
    for (int64_t r = first; r < last; ++r, ++id)
      turn_row<Element, Table>(call, {x, r}, {cos, r}, {sin, r}, {out, r});
  }
}

void bind_rotary(Arguments& args) {
  const Tensor x = args.tensor("x"), cos = args.tensor("cos");
  Rotary call{view_of(x), view_of(cos), view_of(args.tensor("sin"))};
  call.interleaved = args.flag("interleaved");
  call.direction = args.flag("inverse") ? -1.f : 1.f;
  call.out = view_of(args.tensor("out"));
  call.heads = size_at(x, 3);
  call.rows = size_at(x, 2);
  call.width = size_at(x, 1);
  call.pairs = size_at(cos, 1);
  // Rows are taken in the order in which they are stored.
  if (call.rows == 1 || (call.heads > 1 && call.out.head_stride < call.out.row_stride)) {
    std::swap(call.heads, call.rows);
    for (View* view : {&call.x, &call.cos, &call.sin, &call.out})
      std::swap(view->head_stride, view->row_stride);
  }
  const Launch launch = args.launch();
  with_element(call.x.dtype, [&]<class Element>(Element) {
    with_element(call.cos.dtype, [&]<class Table>(Table) {
      share_rows(count_rows(x), call.width, launch,
                 [&](Share share) { turn_rows<Element, Table>(call, share); });
    });
  });
}

}  // namespace
}  // namespace ff

FF_EXPORT(rotary)
