// Conversions between float32 and the 16-bit floats.
#pragma once

#include <cstdint>

namespace gq {

enum class Element { float32, bfloat16, float16 };

constexpr int64_t bytes_of(Element element) { return element == Element::float32 ? 4 : 2; }

void widen(const void* from, Element, int64_t count, float* to);

// Rounds to the nearest, ties to even, as torch does.
void narrow(const float* from, int64_t count, Element, void* to);

}  // namespace gq
