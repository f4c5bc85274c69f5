#include "strided.h"

#include <cstring>

#include "../drivers/runtime.h"

namespace gq {
namespace {

// Calls `visit` with a value of the C++ type. The 16-bit floats have none.
template <class Visit>
void with_type(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::boolean:
    case DType::uint8:
      return visit(uint8_t{});
    case DType::int8:
      return visit(int8_t{});
    case DType::int16:
      return visit(int16_t{});
    case DType::int32:
      return visit(int32_t{});
    case DType::int64:
      return visit(int64_t{});
    case DType::float64:
      return visit(double{});
    default:
      return visit(float{});
  }
}

template <class To, class From>
To cast(From x) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    // C++ leaves the others undefined, and this is what x86 gives for them.
    return To(x > From(-0x1p63) && x < From(0x1p63) ? int64_t(x) : INT64_MIN);
  } else {
    return To(x);
  }
}

bool is_half(DType dtype) { return dtype == DType::float16 || dtype == DType::bfloat16; }

void convert_through_floats(const void* from, DType from_dtype, int64_t count, void* to,
                            DType to_dtype) {
  float floats[kTile];
  for (int64_t done = 0; done < count; done += kTile) {
    const int64_t some = std::min(kTile, count - done);
    convert(static_cast<const char*>(from) + done * bytes_of(from_dtype), from_dtype, some, floats,
            DType::float32);
    convert(floats, DType::float32, some, static_cast<char*>(to) + done * bytes_of(to_dtype),
            to_dtype);
  }
}

template <class T>
void copy_run(const char* from, int64_t from_step, int64_t count, char* to, int64_t to_step) {
  constexpr int64_t kBytes = sizeof(T);
  if (from_step == kBytes && to_step == kBytes) {
    std::memcpy(to, from, count * kBytes);
  } else if (from_step == 0 && to_step == kBytes) {
    T value;
    std::memcpy(&value, from, kBytes);
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * kBytes, &value, kBytes);
  } else {
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, kBytes);
  }
}

}  // namespace

Shape broadcast(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast(b, a);
  Shape shape = a;
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& size = shape[a.size() - b.size() + i];
    if (size == 1) size = b[i];
    GQ_CHECK(b[i] == size || b[i] == 1, "the shapes ", a, " and ", b, " do not broadcast");
  }
  return shape;
}

bool is_computable(DType dtype) {
  return dtype <= DType::int64 || dtype == DType::boolean || is_float(dtype);
}

void convert(const void* from, DType from_dtype, int64_t count, void* to, DType to_dtype) {
  if (from_dtype == to_dtype) return void(std::memcpy(to, from, count * bytes_of(to_dtype)));
  if (is_half(from_dtype) && to_dtype == DType::float32)
    return widen(from, *element_of(from_dtype), count, static_cast<float*>(to));
  if (from_dtype == DType::float32 && is_half(to_dtype))
    return narrow(static_cast<const float*>(from), count, *element_of(to_dtype), to);
  if (is_half(from_dtype) || is_half(to_dtype))
    return convert_through_floats(from, from_dtype, count, to, to_dtype);
  with_type(from_dtype, [&](auto source) {
    const auto* const values = static_cast<const decltype(source)*>(from);
    if (to_dtype == DType::boolean) {
      std::transform(values, values + count, static_cast<uint8_t*>(to),
                     [](auto x) { return x != 0; });
      return;
    }
    with_type(to_dtype, [&](auto target) {
      using To = decltype(target);
      std::transform(values, values + count, static_cast<To*>(to),
                     [](auto x) { return cast<To>(x); });
    });
  });
}

Strided::Strided(const Tensor& x, const Shape& shape, const Shape& order)
    : data_(x.data<char>()), value_bytes_(bytes_of(x.dtype())) {
  const int64_t rank = shape.size();
  for (int64_t place = rank; place-- > 0;) {
    const int64_t axis = order.empty() ? place : order[place], own = axis - rank + x.dim();
    if (shape[axis] <= 1) continue;
    const int64_t step = own >= 0 && x.size(own) != 1 ? x.stride(own) * value_bytes_ : 0;
    Axis& inner = outer_.empty() ? run_ : outer_.back();
    if (inner.size == 1) {
      inner = {shape[axis], step};
    } else if (inner.size * inner.step == step) {
      inner.size *= shape[axis];
    } else {
      outer_.push_back({shape[axis], step});
    }
  }
}

void* Strided::contiguous_at(int64_t first, int64_t count) const {
  const bool is_one_run = outer_.empty() || first % run_.size + count <= run_.size;
  return is_one_run && (run_.step == value_bytes_ || count == 1) ? at<void>(first) : nullptr;
}

template <bool Writes>
void Strided::copy(int64_t first, int64_t count, char* flat) const {
  const auto copy_runs = [&](auto value) {
    using T = decltype(value);
    int64_t skipped = first % run_.size;
    for (int64_t run = first / run_.size; count > 0; ++run, skipped = 0) {
      const int64_t some = std::min(run_.size - skipped, count);
      char* const own = run_start(run) + skipped * run_.step;
      Writes ? copy_run<T>(flat, sizeof(T), some, own, run_.step)
             : copy_run<T>(own, run_.step, some, flat, sizeof(T));
      flat += some * sizeof(T);
      count -= some;
    }
  };
  if (value_bytes_ == 4) return copy_runs(uint32_t{});
  if (value_bytes_ == 8) return copy_runs(uint64_t{});
  value_bytes_ == 2 ? copy_runs(uint16_t{}) : copy_runs(uint8_t{});
}

const void* Strided::read(int64_t first, int64_t count, void* room) const {
  if (const void* values = contiguous_at(first, count)) return values;
  copy<false>(first, count, static_cast<char*>(room));
  return room;
}

void Strided::write(int64_t first, int64_t count, const void* values) const {
  copy<true>(first, count, static_cast<char*>(const_cast<void*>(values)));
}

void copy_values(const Tensor& from, const Tensor& to) {
  const Shape shape = to.shape(), order = to.axis_order();
  const Strided source(from, shape, order), target(to, shape, order);
  const bool converts = from.dtype() != to.dtype();
  for_rows(ceil_div(to.numel(), kTile), kTile / 2, [&](int64_t begin, int64_t end) {
    TileBuffer gathered, converted;
    for (int64_t first = begin * kTile; first < end * kTile; first += kTile) {
      const int64_t count = std::min(kTile, to.numel() - first);
      void* const place = target.contiguous_at(first, count);
      const void* values = source.read(first, count, place && !converts ? place : &gathered);
      if (converts) {
        void* const room = place ? place : &converted;
        convert(values, from.dtype(), count, room, to.dtype());
        values = room;
      }
      if (values != place) target.write(first, count, values);
    }
  });
}

}  // namespace gq
