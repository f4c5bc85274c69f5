#include "crc32.h"

#include <array>

namespace gq {
namespace {

constexpr int kSlices = 16;
using Tables = std::array<std::array<uint32_t, 256>, kSlices>;

// Table `n` has the remainder of each byte that `n` zero bytes follow.
constexpr Tables make_tables() {
  Tables tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (int bit = 1; bit <= 8 * kSlices; ++bit) {
      remainder = remainder >> 1 ^ (remainder & 1 ? 0xedb88320 : 0);
      if (bit % 8 == 0) tables[bit / 8 - 1][byte] = remainder;
    }
  }
  return tables;
}

constexpr Tables kTables = make_tables();

}  // namespace

uint32_t crc32(std::string_view bytes, uint32_t earlier) {
  uint32_t crc = ~earlier;
  for (; bytes.size() >= kSlices; bytes.remove_prefix(kSlices)) {
    // The last twelve bytes first, since they need not wait for the slice before.
    uint32_t next = 0;
    for (int i = 4; i < kSlices; ++i) next ^= kTables[kSlices - 1 - i][uint8_t(bytes[i])];
    for (int i = 0; i < 4; ++i) next ^= kTables[kSlices - 1 - i][uint8_t(bytes[i] ^ crc >> 8 * i)];
    crc = next;
  }
  for (const char byte : bytes) crc = crc >> 8 ^ kTables[0][uint8_t(byte ^ crc)];
  return ~crc;
}

}  // namespace gq
