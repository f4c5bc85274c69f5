// The input rows of a linear, as its tile reads them.
#pragma once

#include <cmath>
#include <cstring>
#include <tuple>

#include "drivers.h"
#include "packed_blocks.h"
#include "patches.h"
#include "row_blocks.h"

namespace gq {

// Brings blocks of input rows into the form that the tile reads, in this thread's scratch.
class RowPreparer {
 public:
  RowPreparer(const Path& path, const LinearInput& input, const Weight& weight,
              int64_t strip_channels)
      : path_(path),
        input_(input),
        weight_(weight),
        width_(weight.in_features),
        groups_(ceil_div(width_, input.group_size)),
        blocks_per_group_(ceil_div(input.group_size, weight.block_size)),
        strip_channels_(strip_channels),
        is_one_sum_(weight.format == WeightFormat::two_level ||
                    (weight.format == WeightFormat::int8 && !weight.scale_per_block &&
                     groups_ == 1 && width_ <= kMaxSpan)),
        term_count_(is_one_sum_ ? 1 : weight.block_count) {}

  Rows prepare(int64_t first, int64_t count) const {
    thread_local Scratch<uint8_t> code_scratch, weight_scratch;
    thread_local Scratch<BlockTerm> term_scratch;
    thread_local Scratch<float> scale_scratch;
    thread_local Scratch<int32_t> zero_point_scratch;
    const bool in_place = input_.codes && width_ % 8 == 0 && !path_.signed_codes;
    const int64_t stride = in_place ? width_ : round_up(width_ + (width_ % 8 ? 8 : 0), 64);
    uint8_t* const copies = in_place ? nullptr : code_scratch.reserve(count * stride);
    BlockTerm* const terms = term_scratch.reserve(count * term_count_);
    const float* scale = input_.scale + first * input_.qparams_stride;
    const int32_t* zero_point = input_.zero_point + first * input_.qparams_stride;
    int64_t qparams_stride = input_.qparams_stride;
    if (!input_.codes) {
      const CodeRows made{copies, scale_scratch.reserve(count * groups_),
                          zero_point_scratch.reserve(count * groups_), stride, groups_};
      input_.patches ? quantize_patches(first, count, made)
                     : quantize({input_.values + first * width_, count, width_, width_}, made);
      std::tie(scale, zero_point, qparams_stride) =
          std::tuple(made.scale, made.zero_point, groups_);
    }

    for (int64_t r = 0; r < count; ++r) {
      const uint8_t* codes =
          input_.codes ? input_.codes + (first + r) * width_ : copies + r * stride;
      fill_terms(codes, scale + r * qparams_stride, zero_point + r * qparams_stride, terms + r,
                 count);
      if (in_place) continue;
      if (input_.codes) std::memcpy(copies + r * stride, codes, width_);
      finish_copy(copies + r * stride);
    }
    const bool is_streamed =
        count <= path_.stream_rows && !takes_block_product(path_, count, width_);
    const bool unpacks = weight_.format == WeightFormat::two_level && !is_streamed;
    Rows rows{in_place ? input_.codes + first * width_ : copies,
              terms,
              count,
              stride,
              std::min(blocks_per_group_, kMaxSpan / weight_.block_size),
              is_one_sum_,
              unpacks ? weight_scratch.reserve(strip_channels_ * width_) : nullptr};
    if (weight_.format == WeightFormat::two_level && !unpacks) rows.code_sums = sum_codes(rows);
    if (is_one_sum_) add_packed_blocks(path_, width_, 1, rows);
    return rows;
  }

 private:
  const int32_t* sum_codes(const Rows& rows) const {
    thread_local Scratch<int32_t> scratch;
    int32_t* const sums = scratch.reserve(weight_.block_count * rows.count);
    const uint8_t flip = path_.signed_codes ? 128 : 0;
    for (int64_t r = 0; r < rows.count; ++r) {
      for (int64_t block = 0; block < weight_.block_count; ++block) {
        const uint8_t* const codes = rows.codes + r * rows.stride + block * kTwoLevelBlock;
        int32_t sum = -flip * kTwoLevelBlock;
        for (int64_t i = 0; i < kTwoLevelBlock; ++i) sum += uint8_t(codes[i] ^ flip);
        sums[block * rows.count + r] = sum;
      }
    }
    return sums;
  }

  void quantize(const FloatRows& x, const CodeRows& out) const {
    if (!input_.fixed) return rotate_and_quantize(x, input_.rotation, input_.group_size, out);
    for (int64_t r = 0; r < x.count; ++r) {
      const float* row = x.values + r * x.stride;
      path_.quantize(row, width_, *input_.fixed, 0, 255, out.codes + r * out.stride);
      // Codes cannot hold NaN, so the scale carries it to the output.
      const Range range = path_.scan(row, width_);
      const bool is_finite = std::isfinite(range.low) && std::isfinite(range.high);
      out.scale[r] = is_finite ? input_.fixed->scale : NAN;
      out.zero_point[r] = input_.fixed->zero_point;
    }
  }

  void quantize_patches(int64_t first, int64_t count, const CodeRows& out) const {
    thread_local Scratch<float> scratch;
    const int64_t batch = rows_in_l1(width_);
    float* const rows = scratch.reserve(batch * width_ + Patches::kSlack);
    for (int64_t done = 0; done < count; done += batch) {
      const int64_t some = std::min(batch, count - done), at = done * groups_;
      input_.patches->gather(first + done, some, rows);
      quantize({rows, some, width_, width_}, {out.codes + done * out.stride, out.scale + at,
                                              out.zero_point + at, out.stride, groups_});
    }
  }

  void fill_terms(const uint8_t* codes, const float* scale, const int32_t* zero_point,
                  BlockTerm* terms, int64_t terms_stride) const {
    const int flip = path_.signed_codes ? 128 : 0;
    for (int64_t g = 0, b = 0; g < groups_; ++g) {
      const int64_t first = g * input_.group_size;
      const int64_t count = std::min(input_.group_size, width_ - first);
      const BlockTerm term{usable_scale(scale[g], codes + first, count, zero_point[g]),
                           int16_t(flip - zero_point[g]), 0};
      const int64_t end = std::min(term_count_, b + blocks_per_group_);
      for (; b < end; ++b) terms[b * terms_stride] = term;
    }
    // Only weights with zero points need the sums.
    if (weight_.format != WeightFormat::int8 && !is_one_sum_) {
      path_.sum_blocks(codes, width_, weight_.block_size, terms, terms_stride);
    }
  }

  void finish_copy(uint8_t* codes) const {
    if (path_.signed_codes) {
      for (int64_t i = 0, end = width_; i < end; ++i) codes[i] ^= 0x80;
    }
    if (width_ % 8) std::memset(codes + width_, 0, 8);
  }

  const Path& path_;
  const LinearInput& input_;
  const Weight& weight_;
  const int64_t width_, groups_, blocks_per_group_, strip_channels_;
  const bool is_one_sum_;
  const int64_t term_count_;
};

}  // namespace gq
