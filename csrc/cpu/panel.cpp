#include "cpu/panel.h"

#include "cpu/elements.h"
#include "cpu/prefetch.h"

namespace ff {

void zero(Panel panel, int64_t rows, int width) {
  if (rows > 0)
    std::memset(panel.data, 0, 4 * ((rows - 1) * panel.stride + round_up(width, kLanes)));
}

void pack(const Matrix& source, int rows, int width, Panel target, int64_t lead) {
  with_element(source.dtype, [&]<class Element>(Element) FF_LAMBDA {
    for (int r = 0; r < rows; ++r) {
      const Row<Element> from(source, r);
      float* to = target.row(r);
      for (int offset = 0; lead && offset < width * size_of(source.dtype); offset += 64)
        prefetch_beyond(source.from(r).data + offset, lead);
      for_each_vector(0, width, [&](int column, auto count) FF_LAMBDA {
        store(to + column, from.read(column, count));
      });
    }
  });
}

Panel view_or_pack(const Matrix& source, int rows, int width, Panel spare, int64_t lead) {
  if (source.dtype == DType::kFloat32 && source.column_stride == 1 && width % kLanes == 0)
    return {source.row<float>(0), source.row_stride};
  pack(source, rows, width, spare, lead);
  return spare;
}

void transpose(Panel source, int rows, int width, Panel target) {
  const auto transpose_strip = [&](int first, auto source_row) FF_LAMBDA {
    for (int column = 0; column < width; column += 4) {
      Floats block[4];
      unrolled<4>([&](auto i) FF_LAMBDA {
        block[i] =
            load_quads([&](int part) FF_LAMBDA { return source_row(4 * part + i) + column; });
      });
      transpose_quads(block);
      unrolled<4>([&](auto i) FF_LAMBDA { store(target.row(column + i) + first, block[i]); });
    }
  };
  int first = 0;
  for (; first + kLanes <= rows; first += kLanes)
    transpose_strip(first, [&](int r) FF_LAMBDA { return source.row(first + r); });
  // Lanes past the end repeat the last row; whoever uses them hides them.
  if (first < rows)
    transpose_strip(first,
                    [&](int r) FF_LAMBDA { return source.row(lesser(first + r, rows - 1)); });
}

void unpack(Panel source, int rows, int width, const float* scales, int scale_step,
            const Matrix& target) {
  with_element(target.dtype, [&]<class Element>(Element) FF_LAMBDA {
    for (int r = 0; r < rows; ++r) {
      const float* from = source.row(r);
      const float scale = scales[r * scale_step];
      const Row<Element> to(target, r);
      for_each_vector(0, width, [&](int column, auto count) FF_LAMBDA {
        to.write(column, count, load(from + column) * scale);
      });
    }
  });
}

void add_scaled(Panel source, int64_t rows, int width, float scale, Panel target) {
  for (int64_t r = 0; r < rows; ++r)
    for (int column = 0; column < width; column += kLanes)
      store(target.row(r) + column,
            load(target.row(r) + column) + load(source.row(r) + column) * scale);
}

}  // namespace ff
