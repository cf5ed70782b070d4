// The least gaps between keys, without a matrix of all gaps. `ops/nearest.py` defines them.
#pragma once

#include <vector>

#include "matmul.h"

namespace sh {

struct Nearest {
  int64_t count, slots, width;
  const float *some, *keys, *norms;  // [H, count, width], [H, slots, width] and [H, slots]
  const int64_t* ends;               // [H, count]
  float* gaps;                       // [H, count]
  int64_t* found;                    // [H, count]

  static constexpr int64_t kTile = kLanes * kRegisters / 8, kBlock = 48;
  int64_t tiles() const { return parts(count, kTile); }  // of each head

  // One tile of `some`, which lies in the lanes.
  void run(int64_t task) const {
    const int64_t head = task / tiles(), within = task % tiles() * kTile;
    const int64_t first = head * count + within, taken = std::min(kTile, count - within);
    std::vector<Floats> memory((width + kBlock) * kTile / kLanes);
    const Matrix turned{reinterpret_cast<float*>(memory.data()), kTile}, dots = turned.from(width);
    int32_t end[kTile] = {}, at[kTile] = {};
    float least[kTile];
    for (int64_t i = 0; i < taken; i++) {
      end[i] = std::clamp<int64_t>(ends[first + i], 0, slots);
      for (int64_t d = 0; d < width; d++) turned[d][i] = -2 * some[(first + i) * width + d];
    }
    std::fill(least, least + kTile, 1e30f);
    const int32_t last = *std::max_element(end, end + taken);
    for (int32_t slot = 0; slot < last; slot += kBlock) {
      const int32_t size = std::min<int32_t>(kBlock, last - slot);
      const Strided block{const_cast<float*>(keys) + (head * slots + slot) * width, width, 1};
      multiply(block, turned, dots, size, width, taken, Into::kEmpty);
      for (int64_t i = 0; i < taken; i += kLanes) {
        Floats best = load(least + i);
        Ints where = load<Ints>(at + i);
        for (int32_t s = slot; s < slot + size; s++) {
          const Floats gap = load(dots[s - slot] + i) + norms[head * slots + s];
          const Ints is_less = (gap < best) & (s < load<Ints>(end + i));
          best = is_less ? gap : best, where = is_less ? s : where;
        }
        store(least + i, best), store(at + i, where);
      }
    }
    std::copy_n(least, taken, gaps + first);
    std::copy_n(at, taken, found + first);
  }
};

}  // namespace sh
