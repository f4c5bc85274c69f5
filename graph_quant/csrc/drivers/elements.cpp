#include "elements.h"

#include <cstring>

namespace gq {
namespace {

template <class To, class From>
To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

constexpr int32_t kInfinity = 0x7f800000;
// Float32's exponent bias is 112 more than float16's.
constexpr uint32_t kRebias = 112 << 23;

float from_half(uint32_t half) {
  const int32_t size = half & 0x7fff;
  const uint32_t ordinary = (size << 13) + (size >= 0x7c00 ? 2 * kRebias : kRebias);
  const uint32_t tiny = bits_as<uint32_t>(float(size) * 0x1p-24f);
  return bits_as<float>((size < 0x400 ? tiny : ordinary) | (half & 0x8000) << 16);
}

uint16_t to_half(float x) {
  const uint32_t bits = bits_as<uint32_t>(x);
  const int32_t size = bits & 0x7fffffff;
  const uint32_t ordinary = (uint32_t(size) - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
  // Beside 0.5, float32's step is that of the tiny float16 values.
  const uint32_t tiny = bits_as<uint32_t>(bits_as<float>(size) + 0.5f) - bits_as<uint32_t>(0.5f);
  const uint32_t finite = size < bits_as<int32_t>(0x1p-14f) ? tiny : ordinary;
  const uint32_t huge = size > kInfinity ? 0x7e00 : 0x7c00;
  return uint16_t((size < bits_as<int32_t>(0x1p16f) ? finite : huge) | (bits >> 16 & 0x8000));
}

uint16_t to_bfloat(float x) {
  const uint32_t bits = bits_as<uint32_t>(x);
  const bool is_nan = int32_t(bits & 0x7fffffff) > kInfinity;
  return uint16_t((is_nan ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

}  // namespace

void widen(const void* from, Element element, int64_t count, float* to) {
  const auto* halves = static_cast<const uint16_t*>(from);
  if (element == Element::bfloat16) {
    for (int64_t i = 0; i < count; ++i) to[i] = bits_as<float>(uint32_t(halves[i]) << 16);
  } else if (element == Element::float16) {
    for (int64_t i = 0; i < count; ++i) to[i] = from_half(halves[i]);
  } else {
    std::memcpy(to, from, count * sizeof *to);
  }
}

void narrow(const float* from, int64_t count, Element element, void* to) {
  auto* halves = static_cast<uint16_t*>(to);
  if (element == Element::bfloat16) {
    for (int64_t i = 0; i < count; ++i) halves[i] = to_bfloat(from[i]);
  } else if (element == Element::float16) {
    for (int64_t i = 0; i < count; ++i) halves[i] = to_half(from[i]);
  } else {
    std::memcpy(to, from, count * sizeof *from);
  }
}

}  // namespace gq
