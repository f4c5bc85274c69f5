// The steps with which a program of `decode` reads and writes its recurrent layers' states.
#include "../drivers/runtime.h"
#include "batch.h"

namespace gq::steps {
namespace {

float* memory_of(const Batch& batch, int64_t row, int64_t offset, int64_t count) {
  const Tensor& memory = *batch.memories[row];
  GQ_CHECK(offset >= 0 && count >= 1 && count <= memory.numel() && offset <= memory.numel() - count,
           "a memory of ", memory.numel(), " values is too small");
  return memory.data<float>() + offset;
}

void copy_floats(const float* from, int64_t count, float* to) {
  for_rows(count, 1,
           [&](int64_t begin, int64_t end) { std::copy(from + begin, from + end, to + begin); });
}

}  // namespace

Tensor read_memory(const Batch*& batch, int64_t offset, int64_t count) {
  GQ_CHECK(batch, "only decode has this step");
  const int64_t rows = batch->memories.size();
  memory_of(*batch, 0, offset, count);
  Tensor result = Tensor::empty({rows, 1, count}, DType::float32);
  for (int64_t row = 0; row < rows; ++row) {
    copy_floats(memory_of(*batch, row, offset, count), count, result.data<float>() + row * count);
  }
  return result;
}

Tensor write_memory(const Batch*& batch, Tensor& x, int64_t offset) {
  GQ_CHECK(x.dim() == 3 && x.size(1) == 1, "it takes rows, not shape ", x.shape());
  const int64_t count = x.make_dense(DType::float32).size(2);
  GQ_CHECK(batch && x.size(0) == int64_t(batch->memories.size()), "the program is damaged");
  for (int64_t row = 0; row < x.size(0); ++row) {
    copy_floats(x.data<float>() + row * count, count, memory_of(*batch, row, offset, count));
  }
  return x;
}

}  // namespace gq::steps
