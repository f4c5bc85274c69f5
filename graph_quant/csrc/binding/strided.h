// Reading and writing a tensor of any strides and dtype, a tile at a time.
#pragma once

#include <algorithm>

#include "tensor.h"

namespace gq {

// The values that are copied or computed at once, and so stay in L1.
constexpr int64_t kTile = 512;

struct alignas(64) TileBuffer {
  char bytes[kTile * sizeof(double)];
};

// The shape that both broadcast to.
Shape broadcast(const Shape&, const Shape&);

// Whether `convert` and the element-wise steps take it.
bool is_computable(DType);

// As torch casts. Both are contiguous.
void convert(const void* from, DType from_dtype, int64_t count, void* to, DType to_dtype);

// A tensor that is broadcast to a shape, as a flat sequence of values.
class Strided {
 public:
  // `order` lists the axes from the outermost. If it is empty, they are in their own order.
  Strided(const Tensor&, const Shape& shape, const Shape& order = {});

  template <class T>
  T* at(int64_t index) const {
    return reinterpret_cast<T*>(run_start(index / run_.size) + index % run_.size * run_.step);
  }

  // Where those values lie, if they do so side by side. Otherwise null.
  void* contiguous_at(int64_t first, int64_t count) const;
  // Returns those values, which it copies to `room` unless they lie side by side.
  const void* read(int64_t first, int64_t count, void* room) const;
  void write(int64_t first, int64_t count, const void* values) const;

 private:
  struct Axis {
    int64_t size, step;  // the step is in bytes
  };

  char* run_start(int64_t run) const {
    char* start = data_;
    for (size_t i = 0; i + 1 < outer_.size(); run /= outer_[i++].size) {
      start += run % outer_[i].size * outer_[i].step;
    }
    return outer_.empty() ? start : start + run * outer_.back().step;
  }

  template <bool Writes>
  void copy(int64_t first, int64_t count, char* flat) const;

  char* data_;
  int64_t value_bytes_;
  // Neighbouring axes are joined where their steps allow it. The innermost comes first.
  Axis run_{1, 0};
  std::vector<Axis> outer_;
};

// Copies a tensor, which is broadcast to the target's shape. Both dtypes are computable, or equal.
void copy_values(const Tensor& from, const Tensor& to);

}  // namespace gq
