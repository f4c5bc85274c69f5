// The part of libtorch's stable C interface that we call. It is declared here and resolved
// from the loaded library, so the build needs no torch and one binary serves every version.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gq {

using Handle = void*;
using Boxed = uint64_t;
using BoxedKernel = void (*)(Boxed* stack, uint64_t inputs, uint64_t outputs);

// The calling convention that the kernels follow: that of torch 2.10.
constexpr uint64_t kAbiVersion = uint64_t{2} << 56 | uint64_t{10} << 48;

// Each returns 0 on success.
#define GQ_TORCH_FUNCTIONS(F)                                                                     \
  F(aoti_torch_library_init_fragment, const char*, const char*, uint32_t, Handle*)                \
  F(aoti_torch_library_init_impl, const char*, const char*, const char*, uint32_t, Handle*)       \
  F(aoti_torch_library_def, Handle, const char*)                                                  \
  F(aoti_torch_delete_library_object, Handle)                                                     \
  F(torch_library_impl, Handle, const char*, BoxedKernel, uint64_t)                               \
  F(aoti_torch_delete_tensor_object, Handle)                                                      \
  F(aoti_torch_new_tensor_handle, Handle, Handle*)                                                \
  F(aoti_torch_get_data_ptr, Handle, void**)                                                      \
  F(aoti_torch_get_dim, Handle, int64_t*)                                                         \
  F(aoti_torch_get_sizes, Handle, int64_t**)                                                      \
  F(aoti_torch_get_strides, Handle, int64_t**)                                                    \
  F(aoti_torch_get_dtype, Handle, int32_t*)                                                       \
  F(aoti_torch_get_storage_size, Handle, int64_t*)                                                \
  F(aoti_torch_get_storage_offset, Handle, int64_t*)                                              \
  F(aoti_torch_empty_strided, int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, \
    Handle*)                                                                                      \
  F(aoti_torch__reinterpret_tensor, Handle, int64_t, const int64_t*, const int64_t*, int64_t,     \
    Handle*)                                                                                      \
  F(aoti_torch_create_tensor_from_blob, void*, int64_t, const int64_t*, const int64_t*, int64_t,  \
    int32_t, int32_t, int32_t, Handle*)                                                           \
  F(aoti_torch_copy_, Handle, Handle, int32_t)                                                    \
  F(torch_new_list_reserve_size, size_t, Handle*)                                                 \
  F(torch_list_push_back, Handle, Boxed)                                                          \
  F(torch_list_size, Handle, size_t*)                                                             \
  F(torch_list_get_item, Handle, size_t, Boxed*)                                                  \
  F(torch_delete_list, Handle)                                                                    \
  F(torch_string_c_str, Handle, const char**)                                                     \
  F(torch_delete_string, Handle)                                                                  \
  F(torch_get_num_threads, uint32_t*)                                                             \
  F(torch_parallel_for, int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*)

struct TorchApi {
#define GQ_DECLARE(name, ...) int32_t (*name)(__VA_ARGS__);
  GQ_TORCH_FUNCTIONS(GQ_DECLARE)
#undef GQ_DECLARE
  // Throws torch's own error if the condition is false.
  void (*aoti_torch_check)(bool condition, const char* function, const char* file, uint32_t line,
                           const char* message);
  // Null before torch 2.13, where a plain `delete` frees an optional's box.
  int32_t (*torch_delete_stable_ivalue)(Boxed*);
};

extern TorchApi api;

// Fills `api`, or throws an error that names what is missing.
void resolve_torch_api();

// Whether `resolve_torch_api` has succeeded.
bool has_torch();

[[noreturn]] void throw_torch_failure(const char* doing);

inline void succeed(int32_t status, const char* doing) {
  if (status != 0) throw_torch_failure(doing);
}

}  // namespace gq
