// Reads the JSON of a safetensors header and of a program. The library depends on no other.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace gq {

// Each function throws `std::invalid_argument` for a value that is not as it expects.
struct Json {
  static Json parse(std::string_view text);

  // An object's member, or null.
  const Json* find(std::string_view key) const;
  const Json& operator[](std::string_view key) const;
  int64_t integer() const;
  std::vector<int64_t> integers() const;

  // A string's content, or the spelling of a number or a constant.
  std::string text;
  // An array's items, or an object's members with their keys.
  std::vector<Json> items;
  std::vector<std::string> keys;
};

}  // namespace gq
