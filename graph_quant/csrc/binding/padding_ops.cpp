#include <cstring>

#include "../drivers/runtime.h"
#include "arguments.h"
#include "ops.h"
#include "strided.h"

namespace gq::ops {

Tensor pack_rows(Tensor& x, Tensor& real) {
  const std::vector<Span> spans = read_spans(real);
  const auto fits = [&](int64_t axis) {
    return x.size(axis) == 1 || x.size(axis) == real.size(axis);
  };
  GQ_CHECK(x.dim() == 3 && fits(0) && fits(1), "the input ", x.shape(), " does not fit real ",
           real.shape());
  check_float(x, "the input");
  make_rows_dense(x, x.dtype());
  const Tensor packed = Tensor::empty({1, row_count(spans), x.size(2)}, x.dtype());
  const Strided rows(x, {real.size(0), real.size(1), 1});
  const int64_t bytes = x.size(2) * bytes_of(x.dtype());
  for_rows(packed.numel() ? real.size(0) : 0, real.size(1) * bytes / 8,
           [&](int64_t begin, int64_t end) {
             for (int64_t b = begin; b < end; ++b) {
               for (int64_t i = 0; i < spans[b].count; ++i) {
                 std::memcpy(packed.data<char>() + (spans[b].row + i) * bytes,
                             rows.at<char>(b * real.size(1) + spans[b].first + i), bytes);
               }
             }
           });
  return packed;
}
GQ_DEFINE_STEP_OP(pack_rows)

Tensor unpack_rows(Tensor& x, Tensor& real) {
  const std::vector<Span> spans = read_spans(real);
  GQ_CHECK(x.dim() == 3 && x.size(0) == 1 && x.size(1) == row_count(spans), "the input ", x.shape(),
           " does not have the ", row_count(spans), " rows that real spans");
  check_float(x, "the input");
  const char* const packed = x.make_dense(x.dtype()).data<char>();
  const Tensor result = Tensor::empty({real.size(0), real.size(1), x.size(2)}, x.dtype());
  const int64_t bytes = x.size(2) * bytes_of(x.dtype()), length = real.size(1);
  for_rows(result.numel() ? real.size(0) : 0, length * bytes / 8, [&](int64_t begin, int64_t end) {
    for (int64_t b = begin; b < end; ++b) {
      const auto [first, count, row] = spans[b];
      char* const to = result.data<char>() + b * length * bytes;
      std::memset(to, 0, first * bytes);
      if (count) std::memcpy(to + first * bytes, packed + row * bytes, count * bytes);
      std::memset(to + (first + count) * bytes, 0, (length - first - count) * bytes);
    }
  });
  return result;
}
GQ_DEFINE_STEP_OP(unpack_rows)

}  // namespace gq::ops
