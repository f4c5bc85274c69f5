#include <cstring>

#include "../drivers/runtime.h"
#include "arguments.h"
#include "batch.h"
#include "ops.h"

namespace gq {
namespace {

constexpr int64_t kMostHeads = 1 << 16, kMostPageBytes = int64_t{1} << 40;

HeadRows read_head_rows(Tensor& x, int64_t rows, int64_t heads, int64_t head_size) {
  check_float(x, "each input");
  GQ_CHECK(x.has_shape({rows, 1, heads * head_size}), "an input of shape ", x.shape(),
           " does not have ", rows, " rows of ", heads, " heads");
  make_rows_dense(x, DType::float32);
  return {x.data<float>(), x.stride(0), head_size};
}

void read_first_keys(Tensor& table, int64_t column, int64_t longest, PagedAttention& problem) {
  GQ_CHECK(table.dtype() == DType::int32 && table.dim() == 2 && table.size(0) >= longest &&
               column >= 0 && column < table.size(1),
           "first_keys ", table.shape(), " does not reach position ", longest - 1);
  problem.first_keys = table.data<int32_t>() + column * table.stride(1);
  problem.first_keys_stride = table.stride(0);
}

void read_bias(Tensor& bias, int64_t longest, PagedAttention& problem) {
  check_float(bias, "bias");
  GQ_CHECK(bias.dim() == 2 && (bias.size(0) == 1 || bias.size(0) == problem.heads) &&
               bias.size(1) >= longest,
           "bias ", bias.shape(), " does not reach ", longest, " keys");
  make_rows_dense(bias, DType::float32);
  problem.bias_end = bias.data<float>() + bias.size(1);
  problem.bias_stride = bias.size(0) == 1 ? 0 : bias.stride(0);
}

}  // namespace

PagedLayer read_paged_layer(int64_t offset, int64_t heads, int64_t head_size, bool is_narrow) {
  GQ_CHECK(head_size >= 1 && head_size <= kLargestPagedHead && heads >= 1 && heads <= kMostHeads,
           "pages take heads of 1 to ", kLargestPagedHead, " values, not ", heads, " of ",
           head_size);
  GQ_CHECK(offset >= 0 && offset < kMostPageBytes && offset % 64 == 0, "the program is damaged");
  return {offset, heads, head_size, is_narrow};
}

Tensor steps::paged_attention(const Batch*& batch, Tensor& query, OptionalTensor& key,
                              OptionalTensor& value, bool reads_source, int64_t offset,
                              int64_t key_heads, int64_t head_size, double scale,
                              OptionalTensor& first_keys, int64_t column, OptionalTensor& bias,
                              double cap, OptionalTensor& sinks) {
  GQ_CHECK(batch, "only decode has this step");
  const PagedLayer layer = read_paged_layer(offset, key_heads, head_size, batch->is_narrow);
  const auto& [pasts, page_bytes] = reads_source ? batch->source : batch->own;
  GQ_CHECK(layer.end() <= page_bytes, "the pages have ", page_bytes, " bytes, not ", layer.end());
  const int64_t rows = pasts.size(), heads = query.dim() ? query.size(-1) / head_size : 0;
  GQ_CHECK(heads && heads % key_heads == 0, "the query's heads do not fit the keys'");

  PagedAttention problem{read_head_rows(query, rows, heads, head_size), heads, float(scale)};
  problem.cap = float(cap);
  problem.sinks = read_vector(sinks, heads, "sinks");
  int64_t longest = 0;
  for (const Past& past : pasts) longest = std::max(longest, past.length);
  if (first_keys) read_first_keys(first_keys, column, longest, problem);
  if (bias) read_bias(bias, longest, problem);
  if (key) {
    GQ_CHECK(value && !reads_source, "the program is damaged");
    store_in_pages(layer, pasts, read_head_rows(key, rows, key_heads, head_size),
                   read_head_rows(value, rows, key_heads, head_size));
  }
  Tensor output = Tensor::empty(query.shape(), DType::float32);
  gq::paged_attention(layer, pasts, problem, output.data<float>());
  return output;
}

namespace ops {

Tensor pack_pages(Tensors& keys, Tensors& values, bool narrow) {
  GQ_CHECK(!keys.empty() && keys.size() == values.size(),
           "it needs keys and values for each layer");
  std::vector<PagedLayer> layers;
  for (size_t i = 0; i < keys.size(); ++i) {
    check_float(keys[i], "keys");
    check_float(values[i], "values");
    GQ_CHECK(keys[i].dim() == 3 && values[i].shape() == keys[i].shape() &&
                 keys[i].size(1) == keys[0].size(1),
             "keys ", keys[i].shape(), " and values ", values[i].shape(),
             " must have shape [heads, length, head_size], with one length for all layers");
    const int64_t offset = i ? layers.back().end() : 0;
    layers.push_back(read_paged_layer(offset, keys[i].size(0), keys[i].size(2), narrow));
  }
  const int64_t length = keys[0].size(1), page_bytes = layers.back().end();
  Tensor result = Tensor::empty({ceil_div(length, kPage), page_bytes}, DType::uint8);
  std::vector<uint8_t*> pages(result.size(0));
  for (size_t p = 0; p < pages.size(); ++p) pages[p] = result.data<uint8_t>() + p * page_bytes;
  if (length % kPage) std::memset(pages.back(), 0, page_bytes);
  std::vector<Past> pasts(length);
  for (int64_t position = 0; position < length; ++position) {
    pasts[position] = {pages.data(), position + 1};
  }
  const auto rows_of = [](Tensor& x) {
    make_rows_dense(x, DType::float32);
    return HeadRows{x.data<float>(), x.stride(1), x.stride(0)};
  };
  for (size_t i = 0; i < layers.size(); ++i) {
    store_in_pages(layers[i], pasts, rows_of(keys[i]), rows_of(values[i]));
    keys[i] = values[i] = {};
  }
  return result;
}
GQ_DEFINE_OP(pack_pages)

}  // namespace ops

}  // namespace gq
