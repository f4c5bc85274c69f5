// Runs seeded random problems on every path that this CPU has, with no torch, so that it can
// run under an emulator. Prints a checksum of each path's bits; they must all be equal.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "../../graph_quant/csrc/drivers/dispatch.h"
#include "../../graph_quant/csrc/drivers/drivers.h"
#include "../../graph_quant/csrc/drivers/head_sketch.h"
#include "../../graph_quant/csrc/drivers/pages.h"
#include "../../graph_quant/csrc/drivers/patches.h"
#include "../../graph_quant/csrc/drivers/runtime.h"
#include "../../graph_quant/csrc/drivers/sampling.h"

namespace gq {

// The library chooses its path before it has found torch, or the runtime's threads.
bool has_threads = false;

int host_thread_count() {
  if (!has_threads) std::abort();
  return 3;
}

void host_parallel_for(int64_t count, void (*body)(int64_t, int64_t, void*), void* context) {
  for (int64_t i = count; i-- > 0;) body(i, i + 1, context);
}

}  // namespace gq

namespace {

using namespace gq;
using std::vector;

uint64_t state, checksum;

int between(int low, int high) {
  state = state * 6364136223846793005u + 1442695040888963407u;
  return low + int((state >> 33) % (high - low + 1));
}

vector<float> random_floats(int64_t count) {
  vector<float> values(count);
  for (float& value : values) value = between(-30000, 30000) / 1e4f;
  return values;
}

template <class T>
void absorb(const vector<T>& values) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
  for (size_t i = 0; i < values.size() * sizeof(T); ++i)
    checksum = (checksum ^ bytes[i]) * 1099511628211u;
}

// Extreme codes with unit scales, packed as docs/format.md says.
struct RandomWeight {
  RandomWeight(int out, int in, WeightFormat format) : centered(out * in), scale(out, 1) {
    const bool four_bit = format == WeightFormat::uint4;
    const int block = four_bit ? 32 : 128, count = int(ceil_div(in, block));
    const int64_t panels = ceil_div(out, kPanel), panel_bytes = ceil_div(in, four_bit ? 8 : 4) * 64;
    codes.assign(panels * panel_bytes, format == WeightFormat::uint8 ? 128 : 0);
    blocks.assign(panels * count * kPanel, 0);
    const int low = four_bit ? 0 : format == WeightFormat::int8 ? -64 : -128;
    const int high = four_bit ? 15 : format == WeightFormat::int8 ? 64 : 127;
    for (int n = 0; n < out; ++n) {
      uint8_t* channel = &codes[n / kPanel * panel_bytes + n % kPanel * 4];
      for (int b = 0; b < count; ++b) {
        const int zero_point = format == WeightFormat::int8 ? 0 : between(low, high);
        int sum = 0;
        for (int k = b * block; k < in && k < (b + 1) * block; ++k) {
          const int code = between(0, 1) ? low : high;
          sum += centered[n * in + k] = code - zero_point;
          if (four_bit) channel[k / 8 * 64 + k % 4] |= code << (k & 4);
          if (!four_bit) channel[k / 4 * 64 + k % 4] ^= uint8_t(code);
        }
        blocks[(n / kPanel * count + b) * kPanel + n % kPanel] =
            four_bit ? 0x3f800000 | (sum & 0xfff) << 4 | zero_point
                     : zero_point * 65536 + (sum & 0xffff);
      }
    }
    view = {codes.data(), blocks.data(),  scale.data(), nullptr, format, in,      out,
            panel_bytes,  count * kPanel, block,        count,   1,      four_bit};
  }

  vector<uint8_t> codes;
  vector<int32_t> blocks, centered;
  vector<float> scale;
  Weight view;
};

void check_integer_product(const RandomWeight& weight, int rows) {
  const int64_t in = weight.view.in_features, out = weight.view.out_features;
  vector<uint8_t> codes(rows * in);
  for (uint8_t& code : codes) code = between(0, 2) ? 255 : 0;
  const float scale = 1;
  const int32_t zero_point = between(0, 255);
  vector<float> y(rows * out);
  Output output{out};
  output.values = y.data();
  linear({rows, in, nullptr, nullptr, codes.data(), &scale, &zero_point, 0}, weight.view, output);
  for (int64_t i = 0; i < rows * out; ++i) {
    int64_t exact = 0;
    for (int64_t k = 0; k < in; ++k) {
      exact += (codes[i / out * in + k] - zero_point) * weight.centered[i % out * in + k];
    }
    if (y[i] != float(exact)) {
      std::fprintf(stderr, "%s: %g, not %lld\n", path_name(), y[i], static_cast<long long>(exact));
      std::exit(1);
    }
  }
}

struct Codes {
  Codes(int rows, Output& out)
      : codes(rows * out.width), scale(rows * ceil_div(out.width, 32)), zero_point(scale.size()) {
    out.codes = codes.data();
    out.scale = scale.data();
    out.zero_point = zero_point.data();
    out.group_size = 32;
  }
  ~Codes() { absorb(codes), absorb(scale), absorb(zero_point); }

  vector<uint8_t> codes;
  vector<float> scale;
  vector<int32_t> zero_point;
};

void absorb_linear(RandomWeight& weight, int rows) {
  for (float& scale : weight.scale) scale = between(1, 9) / 3000.0f;
  const int64_t out = weight.view.out_features;
  const vector<float> x = random_floats(rows * weight.view.in_features), bias = random_floats(out);
  weight.view.bias = bias.data();
  const bool gated = out % 32 == 0;
  Output floats{gated ? out / 2 : out, Activation(between(0, 11)), gated}, quantized = floats;
  vector<float> y = random_floats(rows * floats.width), residual = y;
  floats.values = y.data();
  floats.residual = residual.data();
  const Codes codes(rows, quantized);
  for (const Output& output : {floats, quantized})
    linear({rows, 128, x.data()}, weight.view, output);
  absorb(y);
}

void absorb_norm_and_attention(int rows) {
  const int size = between(1, 40), width = 2 * size, keys = between(1, 50);
  const vector<float> x = random_floats(rows * width), kv = random_floats(keys * size);
  vector<float> y(x.size());
  Output out{width};
  const Codes codes(rows, out);
  norm_quantize(x.data(), rows, {x.data(), nullptr, 1e-5f, between(0, 1) == 1}, out);
  vector<uint8_t> keep(rows * keys);
  for (uint8_t& kept : keep) kept = between(0, 3) > 0;
  const Sequence query{x.data(), rows, 2, 0, size, width}, key{kv.data(), keys, 1, 0, size, size};
  attention({query, key, key, {keep.data(), nullptr, 0, 0, keys}, 1, size, 0.2f}, y.data());
  absorb(y);
}

void absorb_integer_attention() {
  const int rows = between(7, 9), keys = between(256, 300), size = between(1, 40);
  const vector<float> x = random_floats(rows * size), kv = random_floats(keys * size);
  const Sequence query{x.data(), rows, 1, 0, size, size}, key{kv.data(), keys, 1, 0, size, size};
  vector<float> y(x.size());
  attention({query, key, key, {}, 1, size, 0.2f, false, true, nullptr, 3, {nullptr, x.data()}},
            y.data());
  absorb(y);
}

void absorb_paged_attention(bool is_narrow) {
  const int size = between(1, 70), heads = between(1, 7), length = between(1, 280);
  const int rows = std::min(length, between(1, 4));
  const PagedLayer layer(0, 1, size, is_narrow);
  vector<uint8_t> memory(ceil_div(length, kPage) * layer.end());
  vector<uint8_t*> pages;
  for (size_t at = 0; at < memory.size(); at += layer.end()) pages.push_back(&memory[at]);
  vector<Past> pasts;
  for (int position = 0; position < length; ++position)
    pasts.push_back({pages.data(), position + 1});
  const vector<float> keys = random_floats(length * size), values = random_floats(length * size);
  store_in_pages(layer, pasts, {keys.data(), size, 0}, {values.data(), size, 0});
  pasts.erase(pasts.begin(), pasts.end() - rows);
  const vector<float> queries = random_floats(rows * heads * size);
  vector<float> y(queries.size());
  paged_attention(layer, pasts, {{queries.data(), heads * size, size}, heads, 0.1f}, y.data());
  absorb(y);
}

void absorb_sampling() {
  vector<float> scores = random_floats(between(1, 700));
  path().activate(Activation(between(1, 11)), 0.1f, scores.data(), scores.size(), scores.data());
  adjust_scores({1, nullptr, 0, 0.7f, 90, 0.8, 0.01}, {}, scores.data(), scores.size());
  absorb(scores);
  absorb(vector{best_token(scores.data(), scores.size()),
                draw_token(scores.data(), scores.size(), between(0, 99), 1)});
}

// Half of the rows are near the sketch's samples, where its bounds leave almost no room.
void check_head_sketch(int rows) {
  const int in = 32 * between(1, 3), out = between(1500, 1600), first_panel = between(0, 3);
  RandomWeight weight(out, in, WeightFormat::int8);
  for (float& scale : weight.scale) scale = between(1, 999) / 3e5f;
  const vector<float> bias = random_floats(out);
  weight.view.bias = rows % 2 ? bias.data() : nullptr;
  vector<uint8_t> codes(rows * in);
  for (uint8_t& code : codes) code = between(0, 255);
  vector<float> samples((rows + 1) / 2 * in);
  const float scale = 0.05f;
  const int32_t zero_point = between(100, 150);
  for (size_t i = 0; i < samples.size(); ++i) samples[i] = float(codes[i] - zero_point);
  const LinearInput input{rows, in, nullptr, nullptr, codes.data(), &scale, &zero_point, 0};
  vector<float> exact(rows * out), found(rows * out);
  Output output{out};
  output.values = exact.data();
  linear(input, weight.view, output);

  const ScoreRules rules;
  const int wanted = between(1, 3);
  const int64_t panels =
      HeadSketch(weight.view, first_panel, samples)
          .score(input, weight.view, vector<BestTokens>(rows, {wanted, &rules, {}}), found.data());
  bool holds = panels < out / kPanel * 3 / 4;
  for (int r = 0; r < rows; ++r) {
    vector<float> sorted(exact.begin() + r * out, exact.begin() + (r + 1) * out);
    std::sort(sorted.rbegin(), sorted.rend());
    for (int i = r * out; i < (r + 1) * out; ++i) {
      holds &= found[i] == exact[i] || (exact[i] < found[i] && found[i] < sorted[wanted - 1]);
    }
  }
  if (!holds) {
    std::fprintf(stderr, "%s: a sketch's bounds are wrong, or rule out little\n", path_name());
    std::exit(1);
  }
  absorb(found);
}

void absorb_convolution(bool transposed) {
  const auto axis = [&] {
    Axis made{between(7, 12), 0, between(1, 3), between(1, 3), between(0, 2), between(1, 2)};
    const int64_t reach = made.dilation * (made.kernel - 1) + 1 - 2 * made.padding;
    made.out_size =
        transposed ? (made.size - 1) * made.stride + reach : (made.size - reach) / made.stride + 1;
    return made;
  };
  // Wide taps of whole panels can take a block product.
  const bool is_wide = between(0, 4) == 0;
  const int groups = is_wide ? 1 : between(1, 2), in = is_wide ? between(256, 270) : between(1, 40);
  const int out = is_wide ? 16 * between(1, 3) : groups * between(1, 70);
  const Axis height = axis(), width = axis();
  const int64_t taps = height.kernel * width.kernel,
                positions = 2 * height.out_size * width.out_size;
  const RandomWeight weight(int(taps * out), in, WeightFormat::int8);
  const vector<float> x = random_floats(2 * height.size * width.size * groups * in),
                      gain = random_floats(out);
  vector<float> y(positions * out);
  Output output{out};
  output.values = y.data();
  convolution({int64_t(x.size()) / in, in, x.data()},
              {2, groups, height, width, transposed, gain.data(), nullptr}, weight.view, output);
  absorb(y);
  if (transposed) return;

  const bool is_depthwise = between(0, 1);
  const vector<float> floats = random_floats(out * taps * in);
  vector<float> own(positions * (is_depthwise ? groups * in : out));
  const vector<float> gains = random_floats(own.size() / positions),
                      taps_of_each = random_floats(gains.size() * taps);
  Output narrow{int64_t(gains.size())};
  narrow.values = own.data();
  float_convolution(
      x.data(), is_depthwise ? 1 : in,
      {2, is_depthwise ? groups * in : groups, height, width, false, gains.data(), nullptr},
      (is_depthwise ? taps_of_each : floats).data(), narrow);
  absorb(own);

  const int64_t plane = height.size * width.size;
  const Patches patches(x.data(), 2 * in * plane, in, {Axis{}, height, width}, in * plane, plane,
                        {0, width.size, 1});
  LinearInput input{positions, 128};
  input.patches = &patches;
  linear(input, RandomWeight(out, int(taps * in), WeightFormat::int8).view, output);
  absorb(y);
}

// Multipliers up to 4 keep every code pair-safe.
void absorb_rotated_two_level(int rows) {
  const int in = 32 * between(1, 9), out = between(1, 90), panels = int(ceil_div(out, kPanel));
  const int words = int(1 + ceil_div(in, 128)) * kPanel;
  vector<uint8_t> codes(panels * in * 8);
  for (uint8_t& code : codes) code = between(0, 255);
  vector<int32_t> blocks(panels * words);
  for (int32_t& word : blocks) word = (between(1, 4) << 4 | between(0, 15)) * 0x01010101;
  for (int n = 0; n < panels * kPanel; ++n) {
    int32_t* const channel = &blocks[n / kPanel * words + n % kPanel];
    channel[0] = 0;
    for (int k = 0; k < in; ++k) {
      const int code =
          codes[n / kPanel * in * 8 + k / 8 * 64 + n % kPanel * 4 + k % 4] >> (k & 4) & 15;
      const int byte = channel[(1 + k / 128) * kPanel] & 255;
      channel[0] += (code - (byte & 15)) * (byte >> 4);
    }
  }
  const vector<float> x = random_floats(rows * in), factors = random_floats(in),
                      scale = random_floats(out);
  const Weight weight{codes.data(),
                      blocks.data(),
                      scale.data(),
                      nullptr,
                      WeightFormat::two_level,
                      in,
                      out,
                      in * 8,
                      words,
                      32,
                      in / 32,
                      1,
                      false};
  vector<float> y(rows * out);
  LinearInput input{rows, in, x.data()};
  input.rotation = {factors.data(), std::min(in & -in, 1 << between(0, 7))};
  Output output{out};
  output.values = y.data();
  linear(input, weight, output);
  absorb(y);
}

void absorb_recurrence(int kind, int batch) {
  const int size = between(1, 40), width = size * (kind == 0 ? 4 : kind == 1 ? 3 : 1);
  RandomWeight weight(width, size, WeightFormat::int8);
  for (float& scale : weight.scale) scale = 1e-3f;
  const vector<float> gates = random_floats(3 * batch * width);
  vector<float> hidden = random_floats(batch * size), cell = hidden, output(3 * batch * size);
  recurrent({{Cell(kind), gates.data(), nullptr, 3, batch, size, false, weight.view, hidden.data(),
              cell.data(), output.data()}});
  absorb(output);
}

}  // namespace

// With any argument, it only lists the paths.
int main(int argument_count, char**) {
  std::printf("default %s\n", path_name());
  has_threads = true;
  for (const std::string& name : available_paths()) {
    if (argument_count > 1) {
      std::printf("%s\n", name.c_str());
      continue;
    }
    select_path(name);
    state = checksum = 1;
    for (int trial = 0; trial < 60; ++trial) {
      const int rows = between(1, trial % 6 ? 20 : 50), in = between(1, 500);
      const int out = trial % 5 ? between(1, 150) : 32 * between(1, 9);
      RandomWeight weight(out, in, WeightFormat(trial % 3));
      check_integer_product(weight, rows);
      absorb_linear(weight, rows);
      absorb_rotated_two_level(rows);
      if (trial % 3 == 0) absorb_convolution(trial % 2);
      absorb_norm_and_attention(rows);
      if (trial % 3 == 1) absorb_paged_attention(trial % 2);
      if (trial % 10 == 2) absorb_integer_attention();
      absorb_sampling();
      if (trial % 10 == 3) check_head_sketch(1 + trial / 10);
      absorb_recurrence(trial % 4, rows);
    }
    std::printf("%s %016llx\n", name.c_str(), static_cast<unsigned long long>(checksum));
  }
}
