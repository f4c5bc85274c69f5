// A .gq file's program, with its weights. docs/format.md describes the file.
#pragma once

#include <map>

#include "../binding/program.h"
#include "tensor_file.h"

namespace gq {

class SavedProgram {
 public:
  // Its errors name the file that is at fault, and the way out.
  SavedProgram(const std::string& path, bool verifies_checksums);

  const Program& program() const { return *program_; }
  // The program's last inputs. They count no references, and last as long as this object.
  const Tensors& weights() const { return borrowed_; }
  // A language model's table of drafts, which may be absent.
  const Tensor& drafts() const { return drafts_; }
  // Whether a language model's KV cache is in int8.
  bool has_int8_cache() const { return has_int8_cache_; }
  const std::string* metadata(std::string_view key) const { return files_.at("").metadata(key); }

 private:
  Json read_description() const;
  void map_weight(const Json& entry);
  void verify_weights(const std::vector<Json>& entries) const;
  // Runs `read`, and says that the file is damaged if that finds fault with it.
  template <class Read>
  void reading(const std::string& file, Read read) const;
  std::string path_of(const std::string& file) const;

  const std::string path_;
  // By their names in the program. Its own file has an empty one.
  std::map<std::string, TensorFile> files_;
  std::optional<Program> program_;
  bool has_int8_cache_ = false;
  Tensor drafts_;
  Tensors weights_, borrowed_;
  std::vector<int64_t> sizes_and_strides_;
};

}  // namespace gq
