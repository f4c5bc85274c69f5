// Runs a saved model with no Python in the process.
//
//   run_model MODEL INPUTS OUTPUT [KERNEL_LIBRARY]
//
// INPUTS is a tuple of tensors written by torch.save, and torch.load reads OUTPUT. A native
// file needs the kernel library, whose path `graph-quant info` prints; a portable one does not.
#include <dlfcn.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>
#include <iterator>

// Loading the library registers its ops.
void load_kernels(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  if (!library) throw std::runtime_error(dlerror());
  const auto load_error =
      reinterpret_cast<const char* (*)()>(dlsym(library, "graph_quant_load_error"));
  if (!load_error) throw std::runtime_error("that is not graph-quant's kernel library");
  if (*load_error()) throw std::runtime_error(load_error());
}

int main(int argc, char** argv) try {
  if (argc < 4 || argc > 5) throw std::runtime_error("usage: MODEL INPUTS OUTPUT [KERNEL_LIBRARY]");
  if (argc == 5) load_kernels(argv[4]);
  // The JIT's optimizer gains nothing on these graphs, and slows the first calls.
  const torch::jit::GraphOptimizerEnabledGuard no_optimizer(false);
  torch::jit::Module model = torch::jit::load(argv[1]);

  std::ifstream input_file(argv[2], std::ios::binary);
  if (!input_file) throw std::runtime_error(std::string("cannot read ") + argv[2]);
  const std::vector<char> bytes(std::istreambuf_iterator<char>(input_file), {});
  const c10::IValue output =
      model.forward(torch::jit::pickle_load(bytes).toTupleRef().elements().vec());

  const std::vector<char> saved = torch::jit::pickle_save(output);
  std::ofstream output_file(argv[3], std::ios::binary);
  if (!output_file.write(saved.data(), std::streamsize(saved.size())).flush()) {
    throw std::runtime_error(std::string("cannot write ") + argv[3]);
  }
} catch (const std::exception& error) {
  std::cerr << "run_model: " << error.what() << '\n';
  return 1;
}
