#include "self_check.h"

#include "drivers.h"
#include "runtime.h"

namespace gq {

std::vector<float> self_check_results() {
  // It runs as the library loads, when there may be no threads to ask for.
  const Solo solo;
  // Each size leaves a tile unfinished.
  constexpr int64_t kRows = 37, kWidth = 268, kPanels = 3, kChannels = kPanels * kPanel - 5;
  constexpr int64_t kBlockSize = 128, kBlocks = ceil_div(kWidth, kBlockSize);
  uint32_t state = 1;
  const auto next = [&] { return int((state = state * 1664525 + 1013904223) >> 25) - 64; };

  std::vector<uint8_t> codes(kPanels * kPanel * kWidth);
  std::vector<int32_t> blocks(kPanels * kBlocks * kPanel);
  for (int64_t i = 0; i < int64_t(codes.size()); ++i) {
    const int64_t panel = i / (kPanel * kWidth), channel = i / 4 % kPanel;
    const int64_t block = i % (kPanel * kWidth) / (kPanel * kBlockSize);
    const int code = next();
    codes[i] = uint8_t(code);
    int32_t& sum = blocks[(panel * kBlocks + block) * kPanel + channel];
    sum = (sum + code) & 0xffff;
  }
  std::vector<float> x(kRows * kWidth);
  for (float& value : x) value = float(next());
  const std::vector<float> scale(kChannels, 1);
  const Weight weight{codes.data(),
                      blocks.data(),
                      scale.data(),
                      nullptr,
                      WeightFormat::int8,
                      kWidth,
                      kChannels,
                      kWidth * kPanel,
                      kBlocks * kPanel,
                      kBlockSize,
                      kBlocks,
                      1,
                      false};

  std::vector<float> results((kRows + 1) * kChannels);
  Output out{kChannels};
  out.values = results.data();
  linear({kRows, kWidth, x.data()}, weight, out);
  out.values += kRows * kChannels;
  linear({1, kWidth, x.data()}, weight, out);
  return results;
}

}  // namespace gq
