#include "json.h"

#include <algorithm>
#include <charconv>

#include "../binding/tensor.h"

namespace gq {
namespace {

template <class Number>
Number number_in(std::string_view digits, int base) {
  Number number = 0;
  const char* const end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, number, base);
  GQ_CHECK(stop == end && error == std::errc(), "its JSON lacks a number");
  return number;
}

void append_utf8(uint32_t code, std::string& text) {
  const int following = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  constexpr uint8_t kLeads[] = {0, 0xc0, 0xe0, 0xf0};
  text += char(kLeads[following] | code >> 6 * following);
  for (int i = following; i-- > 0;) text += char(0x80 | (code >> 6 * i & 0x3f));
}

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {}

  Json whole() {
    Json json = value(0);
    skip_spaces();
    expect(rest_.empty());
    return json;
  }

 private:
  static void expect(bool holds) { GQ_CHECK(holds, "its JSON cannot be read"); }

  std::string_view take(size_t count) {
    expect(count <= rest_.size());
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  void skip_spaces() { take(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool accept(char mark) {
    skip_spaces();
    const bool is_next = !rest_.empty() && rest_[0] == mark;
    take(is_next);
    return is_next;
  }

  uint32_t code_point() {
    const uint32_t first = number_in<uint16_t>(take(4), 16);
    const bool is_pair = first >> 10 == 0xd800 >> 10 && rest_.substr(0, 2) == "\\u";
    if (!is_pair) return first;
    const uint32_t second = number_in<uint16_t>(take(6).substr(2), 16);
    return 0x10000 + ((first & 0x3ff) << 10 | (second & 0x3ff));
  }

  // From after the opening quote.
  std::string string() {
    constexpr std::string_view kEscapes = "\"\\/bfnrt", kMeanings = "\"\\/\b\f\n\r\t";
    std::string text;
    for (char next; (next = take(1)[0]) != '"';) {
      if (next != '\\') {
        text += next;
      } else if (const char escape = take(1)[0]; escape == 'u') {
        append_utf8(code_point(), text);
      } else {
        expect(kEscapes.find(escape) != kEscapes.npos);
        text += kMeanings[kEscapes.find(escape)];
      }
    }
    return text;
  }

  Json value(int depth) {
    constexpr int kMostDepth = 16;
    expect(depth < kMostDepth);
    Json json;
    if (accept('"')) {
      json.text = string();
    } else if (const bool is_object = accept('{'); is_object || accept('[')) {
      while (!accept(is_object ? '}' : ']')) {
        expect(json.items.empty() || accept(','));
        if (is_object) {
          expect(accept('"'));
          json.keys.push_back(string());
          expect(accept(':'));
        }
        json.items.push_back(value(depth + 1));
      }
    } else {
      json.text = take(std::min(rest_.find_first_of(",]} \t\r\n"), rest_.size()));
      expect(!json.text.empty());
    }
    return json;
  }

  std::string_view rest_;
};

}  // namespace

Json Json::parse(std::string_view text) { return Parser(text).whole(); }

const Json* Json::find(std::string_view key) const {
  const auto found = std::find(keys.begin(), keys.end(), key);
  return found == keys.end() ? nullptr : &items[found - keys.begin()];
}

const Json& Json::operator[](std::string_view key) const {
  const Json* const member = find(key);
  GQ_CHECK(member, "it lacks ", key);
  return *member;
}

int64_t Json::integer() const { return number_in<int64_t>(text, 10); }

std::vector<int64_t> Json::integers() const {
  std::vector<int64_t> numbers;
  for (const Json& item : items) numbers.push_back(item.integer());
  return numbers;
}

}  // namespace gq
