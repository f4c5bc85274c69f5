#include "saved_program.h"

#include "../drivers/runtime.h"
#include "crc32.h"

namespace gq {
namespace {

constexpr int64_t kProgramVersion = 1;
// Keys of the metadata. The checksum covers the other three, in this order.
constexpr const char *kRecord = "graph_quant", *kProgram = "graph_quant_program",
                     *kInterface = "graph_quant_interface", *kChecksum = "graph_quant_crc32";

#ifdef _WIN32
constexpr const char* kSeparators = "/\\:";
#else
constexpr const char* kSeparators = "/";
#endif

bool stays_in_the_folder(const std::string& file) {
  return file.find_first_of(std::string("\\:\0", 3)) == file.npos && file[0] != '/' &&
         ("/" + file + "/").find("/../") == file.npos;
}

}  // namespace

std::string SavedProgram::path_of(const std::string& file) const {
  return file.empty() ? path_ : path_.substr(0, path_.find_last_of(kSeparators) + 1) + file;
}

template <class Read>
void SavedProgram::reading(const std::string& file, Read read) const try {
  read();
} catch (const std::logic_error& error) {
  fail<std::runtime_error>(
      path_of(file),
      file.empty() ? " is truncated, damaged or of another kind: "
                   : " is truncated, damaged or of another save than its program: ",
      error.what(),
      file.empty() ? ". Copy or save it again"
                   : ". Copy the folder again, or run graph-quant export on it");
}

SavedProgram::SavedProgram(const std::string& path, bool verifies_checksums) : path_(path) {
  reading("", [&] {
    files_.emplace("", path);
    const Json description = read_description();
    std::vector<Json> entries = description["weights"].items;
    const Json* const drafts = description.find("drafts");
    if (drafts) entries.push_back(*drafts);
    for (const Json& entry : entries) map_weight(entry);
    if (verifies_checksums) verify_weights(entries);
    if (drafts) {
      drafts_ = weights_.back();
      weights_.pop_back();
    }
    has_int8_cache_ = description["int8_cache"].text == "true";
    program_.emplace(description["steps"].text);
    GQ_CHECK(program_->input_count >= int64_t(weights_.size()), "it has too many weights");
  });
  borrowed_ = borrowed(weights_, sizes_and_strides_);
}

Json SavedProgram::read_description() const {
  if (!metadata(kProgram)) {
    fail<std::runtime_error>(path_, " holds no program, or its header is damaged. Write one with ",
                             "graph_quant.save, to a name that ends in .gq");
  }
  Json description = Json::parse(*metadata(kProgram));
  if (const int64_t version = description["version"].integer(); version > kProgramVersion) {
    fail<std::runtime_error>(path_, " was saved in a newer format: its program has version ",
                             version, ", and this runtime reads up to version ", kProgramVersion,
                             "; upgrade graph-quant");
  }
  uint32_t checksum = 0;
  for (const char* key : {kRecord, kProgram, kInterface}) {
    GQ_CHECK(metadata(key), "it lacks ", key);
    checksum = crc32(*metadata(key), checksum);
  }
  const bool is_right = metadata(kChecksum) && *metadata(kChecksum) == std::to_string(checksum);
  GQ_CHECK(is_right, "the checksum of its header is wrong");
  return description;
}

void SavedProgram::map_weight(const Json& entry) {
  const std::string &file = entry["file"].text, &name = entry["name"].text;
  GQ_CHECK(stays_in_the_folder(file), "it names a file outside its folder");
  const DType dtype = dtype_named(entry["dtype"].text);
  const Shape shape = entry["shape"].integers();
  const uint64_t size = count_of(shape) * bytes_of(dtype);
  reading(file, [&] {
    const TensorFile& mapped = files_.try_emplace(file, path_of(file)).first->second;
    const std::string_view bytes = mapped.bytes_of(name);
    GQ_CHECK(bytes.size() == size, name, " has ", bytes.size(), " bytes, not ", size);
    GQ_CHECK(reinterpret_cast<uintptr_t>(bytes.data()) % bytes_of(dtype) == 0, name,
             " is not aligned");
    weights_.push_back(Tensor::over(const_cast<char*>(bytes.data()), dtype, shape));
  });
}

void SavedProgram::verify_weights(const std::vector<Json>& entries) const {
  constexpr int64_t kLeastBytesOfAWorker = 1 << 20;
  const auto content = [&](int64_t index) {
    const Tensor& weight = weights_[index];
    return std::string_view(weight.data<char>(), weight.numel() * bytes_of(weight.dtype()));
  };
  // Layers that are tied read the same bytes.
  std::map<std::pair<const char*, size_t>, int64_t> first_readers;
  std::vector<int64_t> twins;
  int64_t total = 0;
  for (size_t i = 0; i < entries.size(); ++i) {
    twins.push_back(
        first_readers.try_emplace({content(i).data(), content(i).size()}, i).first->second);
    total += content(i).size();
  }
  std::vector<uint32_t> checksums(entries.size());
  run_tasks(entries.size(), workers_for(total, kLeastBytesOfAWorker), [&] {
    return [&](int64_t i) { checksums[i] = twins[i] == i ? crc32(content(i)) : 0; };
  });
  for (size_t i = 0; i < entries.size(); ++i) {
    const bool is_right = checksums[twins[i]] == entries[i]["crc32"].integer();
    reading(entries[i]["file"].text,
            [&] { GQ_CHECK(is_right, "the checksum of ", entries[i]["name"].text, " is wrong"); });
  }
}

}  // namespace gq
