// A whole file in memory that processes share until they write to it. No write reaches the file.
#pragma once

#include <memory>
#include <string>

namespace gq {

struct MappedFile {
  // Null if the file is empty, or no regular one.
  std::shared_ptr<char> start;
  size_t size = 0;
};

// On Windows the path is in UTF-8. Throws `std::system_error` if the file cannot be read.
MappedFile map_file(const std::string& path);

}  // namespace gq
