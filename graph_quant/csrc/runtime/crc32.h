#pragma once

#include <cstdint>
#include <string_view>

namespace gq {

// zlib's CRC-32 of the bytes, going on from that of earlier ones.
uint32_t crc32(std::string_view bytes, uint32_t earlier = 0);

}  // namespace gq
