// A key-value cache is a view of a larger buffer, so most appends copy only what is new.
#include <cstring>

#include "../drivers/runtime.h"
#include "arena.h"
#include "arguments.h"
#include "ops.h"

namespace gq::ops {
namespace {

// At the start of the buffer's storage, so that it goes wherever the values are copied.
struct Header {
  char mark[24];
  int64_t batch, heads, capacity, size;
  // Some view ends here. A cache that ends earlier has been appended to before, or cut.
  int64_t used;
};

constexpr char kMark[sizeof Header::mark] = "\x7f\xff\x7f\xffgraph_quant cache";
static_assert(sizeof(Header) == 64);

Shape strides_in(const Header& header) {
  return dense_strides({header.batch, header.heads, header.capacity, header.size});
}

// The cache with `added` more positions, if nothing else has claimed them.
Tensor grown(const Tensor& cache, int64_t added) {
  const Tensor storage = cache.storage();
  const int64_t bytes = bytes_of(cache.dtype()), lead = sizeof(Header) / bytes;
  if (!storage || storage.numel() < lead || reinterpret_cast<uintptr_t>(storage.data<char>()) % 8 ||
      std::memcmp(storage.data<char>(), kMark, sizeof kMark)) {
    return {};
  }
  Header& header = *storage.data<Header>();
  const int64_t offset = (cache.data<char>() - storage.data<char>()) / bytes - lead;
  const int64_t size = cache.size(3),
                room = (storage.numel() - lead) / size / cache.size(1) / cache.size(0);
  int64_t end = offset / size + cache.size(2);
  const bool is_ours = header.batch == cache.size(0) && header.heads == cache.size(1) &&
                       header.size == size && header.capacity == room && offset >= 0 &&
                       offset % size == 0 && cache.strides() == strides_in(header);
  if (!is_ours || end + added > room ||
      !__atomic_compare_exchange_n(&header.used, &end, end + added, false, __ATOMIC_RELAXED,
                                   __ATOMIC_RELAXED)) {
    return {};
  }
  return cache.view({header.batch, header.heads, cache.size(2) + added, size}, cache.strides());
}

Tensor with_room(const Shape& shape, DType dtype) {
  Header header{{},       shape[0], shape[1], round_up(shape[2] + shape[2] / 4 + 64, 16),
                shape[3], shape[2]};
  std::memcpy(header.mark, kMark, sizeof kMark);
  const Shape strides = strides_in(header);
  const int64_t lead = sizeof header / bytes_of(dtype);
  const ArenaUse off(false);
  const Tensor storage = Tensor::empty({lead + shape[0] * strides[0]}, dtype);
  // torch.save writes the spare room too, which must not show what the memory held before.
  const int64_t head_bytes = strides[1] * bytes_of(dtype);
  const int64_t used_bytes = shape[2] * shape[3] * bytes_of(dtype);
  for (int64_t head = 0; head < shape[0] * shape[1]; ++head) {
    char* start = storage.data<char>() + sizeof header + head * head_bytes;
    std::memset(start + used_bytes, 0, head_bytes - used_bytes);
  }
  *storage.data<Header>() = header;
  return storage.view(shape, strides, lead);
}

}  // namespace

Tensor append(Tensor& cache, Tensor& added) {
  check_float(added, "added");
  const bool is_new = cache.has_shape({0});
  GQ_CHECK(added.dim() == 4 && cache.dtype() == added.dtype() &&
               (is_new || (cache.dim() == 4 && cache.has_shape({added.size(0), added.size(1),
                                                                cache.size(2), added.size(3)}))),
           "added ", added.dtype(), " ", added.shape(), " does not fit the cache ", cache.dtype(),
           " ", cache.shape());
  const int64_t length = is_new ? 0 : cache.size(2);
  Tensor result = grown(cache, added.size(2));
  if (!result) {
    Shape shape = added.shape();
    shape[2] += length;
    result = with_room(shape, added.dtype());
    if (length) result.narrowed(2, 0, length).copy_from(cache);
  }
  result.narrowed(2, length, added.size(2)).copy_from(added);
  return result;
}
GQ_DEFINE_STEP_OP(append)

}  // namespace gq::ops
