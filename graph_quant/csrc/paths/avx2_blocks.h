// AVX2's block product. vpmaddwd after every vpmaddubsw would take half of the multiply ports, so
// it adds the products of up to four steps in int16 and widens them once.
//
// Those sums wrap. Each starts from minus the centre times its weights, and so ends as the sum of
// (code - centre) * weight modulo 2^16. By Cauchy-Schwarz, that true sum is no larger than the
// length of its centred codes times the length of its weights. Where that product is at most 32767
// for every row and channel, the int16 is exact. Other chunks take two steps at a time, or one.
#pragma once

#include "../simd/avx2.h"
// It needs the primitives above.
#include "../kernels/lanes.h"

namespace gq {
namespace {

// A chunk is four steps, each of four codes.
constexpr int kChunkSteps = 4;
constexpr int64_t kChunk = 4 * kChunkSteps;

// The largest sum of squared weights that one chunk's rows allow in an int16 lane.
struct Limits {
  uint16_t of_four_steps, of_two_steps;
};

GQ_INLINE int64_t chunk_count(int64_t width) { return (width + kChunk - 1) / kChunk; }

// The packed rows are each chunk's codes for all rows, and then each chunk's limits.
GQ_INLINE const Limits* limits_of(const PackedBlock& block) {
  return reinterpret_cast<const Limits*>(block.codes +
                                         chunk_count(block.width) * block.count * kChunk);
}

GQ_INLINE uint16_t limit_for(int32_t squared_codes) {
  // A saturated sum of squares, 65535, must never pass.
  return uint16_t(smaller(32767 * 32767 / larger(squared_codes, 1), 65534));
}

// The mean zero point of the rows that count.
GQ_INLINE int32_t centre_of(const BlockSource& rows) {
  int32_t total = 0, count = 0;
  for (int64_t r = 0; r < rows.count; ++r) {
    const BlockTerm& term = rows.terms[index_of(rows, r)];
    if (term.scale != 0) total -= term.minus_zero_point, ++count;
  }
  return count ? total / count : 0;
}

// Packs `Chunks` whole chunks, or one that has only `tail` codes.
template <int Chunks>
GQ_INLINE void pack_chunks(const BlockSource& rows, int64_t first, int64_t tail, int32_t centre,
                           uint8_t* packed, Limits* limits) {
  Ints four_steps[Chunks] = {}, two_steps[Chunks] = {};
  for (int64_t r = 0; r < rows.count; ++r) {
    const int64_t index = index_of(rows, r);
    const bool counts = rows.terms[index].scale != 0;
    GQ_UNROLL for (int c = 0; c < Chunks; ++c) {
      const uint8_t* const from =
          rows.codes + (counts ? index : 0) * rows.stride + (first + c) * kChunk;
      __m128i codes = _mm_set1_epi8(char(centre));
      if (counts) tail ? void(memcpy(&codes, from, tail)) : void(codes = load<__m128i>(from));
      store(packed + ((first + c) * rows.count + r) * kChunk, codes);
      const Ints centred = Ints(Halves(_mm256_cvtepu8_epi16(codes)) - uint16_t(centre));
      // An int16 lane takes the first pair of each step's codes, or the second.
      const Ints of_pairs = multiply_pairs(centred, centred);
      const Ints of_two = of_pairs + shuffle<Swap<2>>(of_pairs, of_pairs);
      two_steps[c] = larger(two_steps[c], of_two);
      four_steps[c] = larger(four_steps[c], of_two + shuffle<Swap<4>>(of_two, of_two));
    }
  }
  GQ_UNROLL for (int c = 0; c < Chunks; ++c) {
    limits[first + c] = {limit_for(largest_lane(four_steps[c])),
                         limit_for(largest_lane(two_steps[c]))};
  }
}

PackedBlock pack_block(const BlockSource& rows, uint8_t* room) {
  const PackedBlock block{room, rows.count, rows.width, centre_of(rows)};
  Limits* const limits = const_cast<Limits*>(limits_of(block));
  const int64_t whole = rows.width / kChunk, tail = rows.width % kChunk;
  int64_t chunk = 0;
  for (; chunk + 4 <= whole; chunk += 4) pack_chunks<4>(rows, chunk, 0, block.centre, room, limits);
  for (; chunk < whole; ++chunk) pack_chunks<1>(rows, chunk, 0, block.centre, room, limits);
  if (tail) pack_chunks<1>(rows, chunk, tail, block.centre, room, limits);
  return block;
}

GQ_INLINE Halves pair_products(Ints codes, Ints weights) {
  return Halves(_mm256_maddubs_epi16(__m256i(codes), __m256i(weights)));
}

GQ_INLINE Ints widened(Halves sums) { return multiply_pairs(Ints(sums), splat(0x10001)); }

// One chunk of one panel. It has two vectors for each step.
struct ChunkWeights {
  Ints codes[kChunkSteps][2];

  // How many steps' products fit in int16.
  GQ_INLINE int safe_steps(Limits limits) const {
    const auto squares = [&](int step, int v) GQ_LAMBDA {
      const __m256i size = _mm256_abs_epi8(__m256i(codes[step][v]));
      return _mm256_maddubs_epi16(size, size);
    };
    const auto is_within = [](__m256i a, __m256i b, uint16_t limit) GQ_LAMBDA {
      const __m256i excess = _mm256_subs_epu16(_mm256_max_epu16(a, b), _mm256_set1_epi16(limit));
      return _mm256_testz_si256(excess, excess);
    };
    __m256i of_two[2], of_four[2];
    GQ_UNROLL for (int v = 0; v < 2; ++v) {
      const __m256i early = _mm256_adds_epu16(squares(0, v), squares(1, v));
      const __m256i late = _mm256_adds_epu16(squares(2, v), squares(3, v));
      of_two[v] = _mm256_max_epu16(early, late);
      of_four[v] = _mm256_adds_epu16(early, late);
    }
    if (is_within(of_four[0], of_four[1], limits.of_four_steps)) return 4;
    return is_within(of_two[0], of_two[1], limits.of_two_steps) ? 2 : 1;
  }
};

// Adds one chunk to each row's sums, and widens after every `Steps` steps.
template <int Steps, bool IsFirst>
GQ_INLINE void add_chunk(const ChunkWeights& weights, Ints centre, const uint8_t* codes,
                         int64_t count, int32_t* __restrict sums) {
  constexpr int kParts = kChunkSteps / Steps;
  Halves starts[kParts][2] = {};
  // One step cannot wrap, so its centre is taken off after widening.
  Ints wide_starts[2] = {};
  for_tile<kChunkSteps, 2>([&](int step, int v) GQ_LAMBDA {
    const Halves of_centre = pair_products(centre, weights.codes[step][v]);
    if constexpr (Steps == 1) wide_starts[v] -= widened(of_centre);
    if constexpr (Steps > 1) starts[step / Steps][v] -= of_centre;
  });
  _Pragma("GCC unroll 2") for (int64_t r = 0; r < count; ++r, codes += kChunk, sums += kPanel) {
    Ints wide[2] = {wide_starts[0], wide_starts[1]};
    GQ_UNROLL for (int part = 0; part < kParts; ++part) {
      Halves narrow[2] = {starts[part][0], starts[part][1]};
      GQ_UNROLL for (int step = part * Steps; step < (part + 1) * Steps; ++step) {
        const Ints four_codes = splat(load<int32_t>(codes + 4 * step));
        GQ_UNROLL for (int v = 0; v < 2; ++v) {
          narrow[v] += pair_products(four_codes, weights.codes[step][v]);
          // Or the compiler gathers the products first, and runs out of registers.
          asm("" : "+x"(narrow[v]));
        }
      }
      GQ_UNROLL for (int v = 0; v < 2; ++v) wide[v] += widened(narrow[v]);
    }
    GQ_UNROLL for (int v = 0; v < 2; ++v) {
      store(sums + v * kLanes, IsFirst ? wide[v] : load<Ints>(sums + v * kLanes) + wide[v]);
    }
  }
}

void multiply_block(const PackedBlock& block, const BlockWeights& weights, int32_t* sums) {
  constexpr int64_t kChunkBytes = kChunk * kPanel;
  const int64_t count = block.count, chunks = chunk_count(block.width);
  const Limits* const limits = limits_of(block);
  const Ints centre = splat(int32_t(block.centre * 0x01010101u));
  for (int64_t p = 0; p < weights.panels; ++p, sums += block_sums_of_a_panel(count)) {
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const uint8_t* from = weights.codes + p * weights.panel_bytes + chunk * kChunkBytes;
      GQ_UNROLL for (int line = 0; line < kChunkBytes; line += 64) {
        const uintptr_t later = uintptr_t(from) + weights.ahead + line;
        __builtin_prefetch(reinterpret_cast<const void*>(later), 0, 2);
      }
      uint8_t padded[kChunkBytes];
      if (const int64_t left = weights.panel_bytes - chunk * kChunkBytes; left < kChunkBytes) {
        memset(padded, 0, sizeof padded);
        from = static_cast<const uint8_t*>(memcpy(padded, from, left));
      }
      ChunkWeights loaded;
      for_tile<kChunkSteps, 2>([&](int step, int v) GQ_LAMBDA {
        loaded.codes[step][v] = load<Ints>(from + (2 * step + v) * sizeof(Ints));
      });
      const uint8_t* const codes = block.codes + chunk * count * kChunk;
      const auto add = [&](auto steps) GQ_LAMBDA {
        constexpr int kSteps = decltype(steps)::value;
        chunk ? add_chunk<kSteps, false>(loaded, centre, codes, count, sums)
              : add_chunk<kSteps, true>(loaded, centre, codes, count, sums);
      };
      const int steps = loaded.safe_steps(limits[chunk]);
      steps == 4 ? add(Constant<4>{}) : steps == 2 ? add(Constant<2>{}) : add(Constant<1>{});
    }
  }
}

// Narrow rows often miss the bound for four steps, but from 64 codes on two steps still gain.
constexpr BlockProduct kAvx2Blocks = {14, 64, pack_block, multiply_block};

}  // namespace
}  // namespace gq
