/* The C interface of the graph-quant runtime, which runs a saved program without libtorch.
 *
 * A function that can fail returns null or a value other than zero, and `gq_last_error` then says
 * why. Any number of threads may use one model, and so may a forked child.
 */
#ifndef GRAPH_QUANT_H
#define GRAPH_QUANT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if !defined(_WIN32)
#define GQ_API __attribute__((visibility("default")))
#elif defined(GQ_BUILDS_THE_LIBRARY)
#define GQ_API __declspec(dllexport)
#else
#define GQ_API __declspec(dllimport)
#endif

/* A later version only adds to this header. */
#define GQ_INTERFACE_VERSION 1
#define GQ_MAX_RANK 16

enum gq_dtype {
  GQ_UINT8 = 0,
  GQ_INT8 = 1,
  GQ_INT16 = 2,
  GQ_INT32 = 3,
  GQ_INT64 = 4,
  GQ_FLOAT16 = 5,
  GQ_FLOAT32 = 6,
  GQ_FLOAT64 = 7,
  GQ_BOOL = 11
};

enum gq_open_flags {
  /* Leaves the weights unread until they are used. Damage then goes unnoticed. */
  GQ_SKIP_CHECKSUMS = 1,
  /* Runs on the threads of the libtorch that the process has loaded. */
  GQ_TORCH_THREADS = 2
};

/* Contiguous values in row-major order, aligned to the size of one value. */
typedef struct {
  void* data;
  int32_t dtype;
  int32_t rank;
  int64_t shape[GQ_MAX_RANK];
} gq_array;

typedef struct gq_model gq_model;

/* The version of this header that the library was built with. */
GQ_API int32_t gq_interface_version(void);

/* The message of the calling thread's last failure. It lasts until that thread's next one. */
GQ_API const char* gq_last_error(void);

/* Maps a .gq file, with the files beside it that hold its weights. With zero `threads`, it takes
 * one for each core that the process may use. On Windows the path is in UTF-8. */
GQ_API gq_model* gq_open(const char* path, int32_t threads, uint32_t flags);

/* No call may be using the model. */
GQ_API void gq_close(gq_model* model);

GQ_API int32_t gq_thread_count(const gq_model* model);

/* An entry of the file's metadata, or null. "graph_quant_interface" is JSON that lists the inputs
 * and the outputs. The text lasts as long as the model. */
GQ_API const char* gq_metadata(const gq_model* model, const char* key);

/* Runs the program, which writes to no input. The caller passes each output's `data` to
 * `gq_free`. After a failure there is nothing to free. */
GQ_API int32_t gq_run(gq_model* model, const gq_array* inputs, size_t input_count,
                      gq_array* outputs, size_t output_count);

GQ_API void gq_free(void* data);

/* Advances sequences of tokens by a language model's program, and changes their arrays in place.
 * Each sequence has eight arrays and then its pages, as graph_quant_runtime/sequence.py describes.
 * It returns when a sequence wants no more steps, when `*signal` is not zero, or after `seconds`.
 */
GQ_API int32_t gq_decode(gq_model* model, const gq_array* arrays, size_t array_count,
                         const int64_t* page_counts, size_t sequence_count, const int64_t* signal,
                         double seconds);

/* Picks a token as `gq_decode` does, for a caller that has asked it for logits. The four arrays are
 * those logits, which it changes, and the sequence's tokens, settings and hidden tokens. A negative
 * seed picks the best. The token is -1 if the logits give no distribution. */
GQ_API int32_t gq_pick(const gq_array* arrays, int64_t seed, int64_t* token);

#ifdef __cplusplus
}
#endif

#endif
