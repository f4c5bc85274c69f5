// The C interface, over the same steps and decoding loop as the ops `run` and `decode`.
#include <cstdlib>

#include "../../../graph_quant_runtime/include/graph_quant.h"
#include "../binding/experience.h"
#include "../binding/running.h"
#include "../binding/score_rules.h"
#include "../drivers/runtime.h"
#include "../drivers/thread_pool.h"
#include "saved_program.h"

struct gq_model {
  // Null if it runs on torch's threads.
  std::unique_ptr<gq::ThreadPool> pool;
  std::optional<gq::SavedProgram> saved;
  gq::Experience experience{/*weights_may_change=*/false};
};

namespace gq {
namespace {

thread_local std::string last_error;

// Returns the C interface's status, since no exception may leave it.
template <class Work>
int32_t attempt(Work work) try {
  work();
  return 0;
} catch (const std::bad_alloc&) {
  last_error = "there is not enough memory; free some, or pass a smaller input";
  return 1;
} catch (const std::exception& error) {
  last_error = error.what();
  return 1;
}

template <class Work>
int32_t attempt(const gq_model* model, Work work) {
  return attempt([&] {
    GQ_CHECK(model, "the model is null");
    const ThreadPool::Use threads(model->pool.get());
    work();
  });
}

bool is_in_the_interface(DType dtype) {
  return (dtype >= DType::uint8 && dtype <= DType::float64) || dtype == DType::boolean;
}

Tensors tensors_over(const gq_array* arrays, size_t count) {
  GQ_CHECK(arrays || !count, "the arrays are null");
  Tensors tensors;
  for (const gq_array* array = arrays; array != arrays + count; ++array) {
    const DType dtype{array->dtype};
    GQ_CHECK(is_in_the_interface(dtype), "an array has the unknown dtype ", array->dtype);
    GQ_CHECK(array->rank >= 0 && array->rank <= GQ_MAX_RANK, "an array has rank ", array->rank);
    tensors.push_back(Tensor::over(array->data, dtype, {array->shape, array->shape + array->rank}));
    const bool is_aligned = reinterpret_cast<uintptr_t>(array->data) % bytes_of(dtype) == 0;
    GQ_CHECK(!tensors.back().numel() || (array->data && is_aligned),
             "an array's data is null, or is not aligned");
  }
  return tensors;
}

using Memory = std::unique_ptr<void, decltype(&gq_free)>;

Memory copy_to(gq_array& array, const Tensor& tensor) {
  GQ_CHECK(is_in_the_interface(tensor.dtype()) && tensor.dim() <= GQ_MAX_RANK, "an output is ",
           tensor.dtype(), " of shape ", tensor.shape(), ", which no array can hold");
  Memory memory(std::malloc(tensor.numel() * bytes_of(tensor.dtype()) + 1), gq_free);
  if (!memory) throw std::bad_alloc();
  Tensor::over(memory.get(), tensor.dtype(), tensor.shape()).copy_from(tensor);
  array = {memory.get(), int32_t(tensor.dtype()), int32_t(tensor.dim())};
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) array.shape[axis] = tensor.size(axis);
  return memory;
}

}  // namespace
}  // namespace gq

using namespace gq;

int32_t gq_interface_version() { return GQ_INTERFACE_VERSION; }

const char* gq_last_error() { return last_error.c_str(); }

gq_model* gq_open(const char* path, int32_t threads, uint32_t flags) {
  std::unique_ptr<gq_model> model(new (std::nothrow) gq_model);
  const int32_t status = attempt(model.get(), [&] {
    GQ_CHECK(path, "the path is null");
    GQ_CHECK(threads >= 0, "the number of threads is negative");
    if (flags & GQ_TORCH_THREADS) {
      GQ_CHECK(has_torch(), "the process has no libtorch, whose threads it was asked to use");
    } else {
      const int size = std::min(threads ? threads : usable_cores(), kMaxWorkers);
      model->pool = std::make_unique<ThreadPool>(size);
    }
    const ThreadPool::Use own_threads(model->pool.get());
    model->saved.emplace(path, !(flags & GQ_SKIP_CHECKSUMS));
  });
  return status ? nullptr : model.release();
}

void gq_close(gq_model* model) { delete model; }

int32_t gq_thread_count(const gq_model* model) {
  int32_t count = 0;
  attempt(model, [&] { count = host_thread_count(); });
  return count;
}

const char* gq_metadata(const gq_model* model, const char* key) {
  const std::string* const text = model && key ? model->saved->metadata(key) : nullptr;
  return text ? text->c_str() : nullptr;
}

int32_t gq_run(gq_model* model, const gq_array* inputs, size_t input_count, gq_array* outputs,
               size_t output_count) {
  return attempt(model, [&] {
    const Program& program = model->saved->program();
    const Tensors& weights = model->saved->weights();
    const size_t expected = program.input_count - weights.size();
    GQ_CHECK(input_count == expected && output_count == program.outputs.size(), "the program has ",
             expected, " input(s) and ", program.outputs.size(), " output(s), not ", input_count,
             " and ", output_count);
    GQ_CHECK(outputs || !output_count, "the outputs are null");
    Frame frame{tensors_over(inputs, input_count)};
    frame.tensors.reserve(program.tensor_count);
    frame.tensors.insert(frame.tensors.end(), weights.begin(), weights.end());
    std::vector<Memory> copies;
    for (const Tensor& result : run_program(program, std::move(frame)))
      copies.push_back(copy_to(*outputs++, result));
    for (Memory& copy : copies) copy.release();
  });
}

void gq_free(void* data) { std::free(data); }

int32_t gq_decode(gq_model* model, const gq_array* arrays, size_t array_count,
                  const int64_t* page_counts, size_t sequence_count, const int64_t* signal,
                  double seconds) {
  return attempt(model, [&] {
    GQ_CHECK(page_counts && signal, "the page counts or the signal are null");
    const SavedProgram& saved = *model->saved;
    Tensors texts = tensors_over(arrays, array_count);
    decode_texts(saved.program(), saved.weights(), saved.drafts(), model->experience, texts,
                 {page_counts, page_counts + sequence_count}, saved.has_int8_cache(), signal,
                 seconds);
  });
}

int32_t gq_pick(const gq_array* arrays, int64_t seed, int64_t* token) {
  return attempt([&] {
    Tensors given = tensors_over(arrays, 4);
    const Tensor &logits = given[0], &tokens = given[1];
    GQ_CHECK(logits.dtype() == DType::float32 && logits.numel() && tokens.dtype() == DType::int64,
             "it needs float32 logits and int64 tokens");
    GQ_CHECK(token, "the token is null");
    *token =
        pick_token(read_score_rules(given[2], given[3]), {tokens.data<int64_t>(), tokens.numel()},
                   logits.data<float>(), logits.numel(), seed);
  });
}
