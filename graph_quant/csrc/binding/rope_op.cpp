#include "../drivers/runtime.h"
#include "arguments.h"
#include "ops.h"
#include "strided.h"

namespace gq::ops {

Tensor rope(Tensor& x, Tensor& cos, Tensor& sin) {
  for (const Tensor* tensor : {&x, &cos, &sin}) check_float(*tensor, "each input");
  const auto fits = [&](int64_t axis) {
    return cos.size(axis) == 1 || cos.size(axis) == x.size(axis);
  };
  GQ_CHECK(x.dim() == 3 && cos.dim() == 3 && sin.shape() == cos.shape() && fits(0) && fits(1) &&
               cos.size(2) > 0 && cos.size(2) % 2 == 0 && x.size(2) % cos.size(2) == 0,
           "cos ", cos.shape(), " and sin ", sin.shape(), " do not fit the input ", x.shape());
  const DType dtype = x.dtype();
  for (Tensor* tensor : {&x, &cos, &sin}) make_rows_dense(*tensor, DType::float32);
  const Shape shape = x.shape();
  Tensor result = Tensor::empty(shape, DType::float32);
  const Shape starts = with_last(shape, 1);
  const Strided rows(x, starts), cosines(cos, starts), sines(sin, starts);
  const int64_t width = shape[2], half = cos.size(2) / 2;
  for_rows(width ? shape[0] * shape[1] : 0, width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float *from = rows.at<float>(row), *c = cosines.at<float>(row),
                  *s = sines.at<float>(row);
      float* __restrict to = result.data<float>() + row * width;
      for (int64_t at = 0; at < width; at += 2 * half) {
        const float *low = from + at, *high = low + half;
        for (int64_t i = 0; i < half; ++i) to[at + i] = low[i] * c[i] - high[i] * s[i];
        for (int64_t i = 0; i < half; ++i)
          to[at + half + i] = high[i] * c[half + i] + low[i] * s[half + i];
      }
    }
  });
  return converted(std::move(result), dtype);
}
GQ_DEFINE_STEP_OP(rope)

}  // namespace gq::ops
