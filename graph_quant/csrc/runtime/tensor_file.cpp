#include "tensor_file.h"

#include <cstring>

#include "../binding/tensor.h"

namespace gq {
namespace {

constexpr std::string_view kMetadata = "__metadata__";
// The limit that safetensors itself sets.
constexpr uint64_t kLongestHeader = 100'000'000;

}  // namespace

TensorFile::TensorFile(const std::string& path) : file_(map_file(path)) {
  GQ_CHECK(file_.start, "it is empty, or no regular file");
  read_header({file_.start.get(), file_.size});
}

void TensorFile::read_header(std::string_view content) {
  uint64_t length = 0;
  const bool has_brace = content.size() > sizeof length && content[sizeof length] == '{';
  if (has_brace) std::memcpy(&length, content.data(), sizeof length);
  GQ_CHECK(has_brace && length <= kLongestHeader, "it does not start as a safetensors file does");
  content.remove_prefix(sizeof length);
  GQ_CHECK(length <= content.size(), "it ends inside its header");
  header_ = Json::parse(content.substr(0, length));
  data_ = content.substr(length);

  int64_t end = 0;
  for (size_t i = 0; i < header_.keys.size(); ++i) {
    if (header_.keys[i] == kMetadata) continue;
    const Shape span = header_.items[i]["data_offsets"].integers();
    GQ_CHECK(span.size() == 2 && 0 <= span[0] && span[0] <= span[1], "a tensor has no place");
    end = std::max(end, span[1]);
  }
  GQ_CHECK(uint64_t(end) == data_.size(), "its tensors have ", data_.size(), " bytes, not ", end);
}

const std::string* TensorFile::metadata(std::string_view key) const {
  const Json* const all = header_.find(kMetadata);
  const Json* const entry = all ? all->find(key) : nullptr;
  return entry ? &entry->text : nullptr;
}

std::string_view TensorFile::bytes_of(std::string_view tensor_name) const {
  GQ_CHECK(tensor_name != kMetadata, "it lacks ", tensor_name);
  const Shape span = header_[tensor_name]["data_offsets"].integers();
  return data_.substr(span[0], span[1] - span[0]);
}

}  // namespace gq
