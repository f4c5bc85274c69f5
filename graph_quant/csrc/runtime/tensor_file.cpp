#include "tensor_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <system_error>

#include "../binding/tensor.h"

namespace gq {
namespace {

constexpr std::string_view kMetadata = "__metadata__";
// The limit that safetensors itself sets.
constexpr uint64_t kLongestHeader = 100'000'000;

struct OpenFile {
  ~OpenFile() {
    if (descriptor >= 0) close(descriptor);
  }
  const int descriptor;
};

}  // namespace

TensorFile::TensorFile(const std::string& path) {
  const auto check_system_call = [&](bool has_succeeded) {
    if (!has_succeeded)
      throw std::system_error(errno, std::generic_category(), "cannot read " + path);
  };
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const OpenFile file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status;
  check_system_call(file.descriptor >= 0 && fstat(file.descriptor, &status) == 0);
  const size_t size = status.st_size;
  GQ_CHECK(S_ISREG(status.st_mode) && size, "it is empty, or no regular file");
  // A damaged program may write to a weight. That must change no file, and cause no fault.
  void* const start =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.descriptor, 0);
  check_system_call(start != MAP_FAILED);
  mapping_.reset(start, [size](void* memory) { munmap(memory, size); });
#ifdef MADV_HUGEPAGE
  // Where the file system allows it, what is read from disk then lies in huge pages.
  madvise(start, size, MADV_HUGEPAGE);
#endif
  read_header({static_cast<const char*>(start), size});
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
