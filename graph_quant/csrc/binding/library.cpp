// Registers the ops if torch is there when the library loads, and exports the switch between paths.
#include "../../../graph_quant_runtime/include/graph_quant.h"
#include "../drivers/dispatch.h"
#include "held.h"
#include "ops.h"

namespace gq {
namespace {

constexpr const char* kNamespace = "graph_quant";
// With the kernels withdrawn, the dispatcher falls back to Python's reference ops.
constexpr const char* kReference = "reference";

Handle kernels = nullptr;

void define_schemas() {
  Handle schemas = nullptr;
  succeed(api.aoti_torch_library_init_fragment(kNamespace, __FILE__, __LINE__, &schemas),
          "open the op namespace");
#define GQ_OP(name, signature) \
  succeed(api.aoti_torch_library_def(schemas, #name signature), "define " #name);
#define GQ_STEP_OP GQ_OP
#define GQ_PYTHON_OP GQ_OP
#include "../schemas.inc"
}

void register_kernels() {
  succeed(api.aoti_torch_library_init_impl(kNamespace, "CPU", __FILE__, __LINE__, &kernels),
          "open the op namespace");
#define GQ_OP(name, signature)                                                    \
  succeed(api.torch_library_impl(kernels, #name, ops::name##_boxed, kAbiVersion), \
          "register " #name);
#define GQ_STEP_OP GQ_OP
#define GQ_PYTHON_OP(name, signature)
#include "../schemas.inc"
}

std::string start() {
  try {
    // Chooses the path, before any op can run.
    path();
    resolve_torch_api();
    define_schemas();
    register_kernels();
    return "";
  } catch (const std::exception& error) {
    return error.what();
  }
}

std::string load_error = start();

std::string join_paths() {
  std::string names = kReference;
  for (const std::string& name : available_paths()) names += " " + name;
  return names;
}

}  // namespace
}  // namespace gq

#define GQ_EXPORT extern "C" GQ_API

// Empty if the ops are registered. The runtime may have loaded the library before torch was there.
GQ_EXPORT const char* graph_quant_load_error() {
  if (!gq::has_torch()) gq::load_error = gq::start();
  return gq::load_error.c_str();
}

// Separated by spaces, slowest first.
GQ_EXPORT const char* graph_quant_available_paths() {
  static const std::string names = gq::join_paths();
  return names.c_str();
}

// Those that the compiler failed on, separated by spaces.
GQ_EXPORT const char* graph_quant_paths_not_built() { return GQ_NOT_BUILT; }

GQ_EXPORT const char* graph_quant_path() { return gq::kernels ? gq::path_name() : gq::kReference; }

// Python calls it as a weak reference's callback, which gets that reference too.
GQ_EXPORT void graph_quant_release(int64_t number, void*) { gq::release_held(number); }

// Returns 0, and changes nothing, if the path is not available. No op may be running.
GQ_EXPORT int graph_quant_select_path(const char* name) {
  using namespace gq;
  if (!load_error.empty()) return select_path(name);
  if (std::string(name) == kReference) {
    if (kernels) api.aoti_torch_delete_library_object(std::exchange(kernels, nullptr));
    return 1;
  }
  if (!select_path(name)) return 0;
  if (!kernels) register_kernels();
  return 1;
}
