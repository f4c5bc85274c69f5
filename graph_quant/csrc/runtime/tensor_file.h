// A safetensors file that is mapped into memory, so that processes share its pages.
#pragma once

#include "json.h"
#include "mapped_file.h"

namespace gq {

class TensorFile {
 public:
  // Throws `std::system_error` if the file cannot be read, and `std::invalid_argument` if it is no
  // whole safetensors file.
  explicit TensorFile(const std::string& path);

  // Null if the metadata has no such entry.
  const std::string* metadata(std::string_view key) const;
  std::string_view bytes_of(std::string_view tensor_name) const;

 private:
  void read_header(std::string_view content);

  MappedFile file_;
  Json header_;
  std::string_view data_;
};

}  // namespace gq
