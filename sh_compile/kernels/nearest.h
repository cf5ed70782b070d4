// The least gaps between keys, without a matrix of all gaps. `ops/nearest.py` defines them.
#pragma once

#include "scratch.h"

namespace sh {

struct Nearest {
  int64_t count, slots, width;
  const float *some, *keys, *norms;  // [H, count, width], [H, slots, width] and [H, slots]
  const int64_t* ends;               // [H, count]
  float* gaps;                       // [H, count]
  int64_t* found;                    // [H, count]

  static constexpr int64_t kTile = 64, kBlock = 48;
  static constexpr float kFar = 1e30f;
  int64_t tiles() const { return parts(count, kTile); }  // of each head

  // One tile of `some`, which lies in the lanes.
  void run(int64_t task) const {
    const int64_t head = task / tiles(), within = task % tiles() * kTile;
    const int64_t first = head * count + within, taken = std::min(kTile, count - within);
    Scratch scratch;
    const Matrix turned = scratch.zeros(width, kTile), dots = scratch.zeros(kBlock, kTile);
    const Matrix block = scratch.uninitialized(kBlock, width);
    Best best;
    for (int64_t i = 0; i < taken; i++) {
      best.end[i] = std::clamp<int64_t>(ends[first + i], 0, slots);
      for (int64_t d = 0; d < width; d++) turned[d][i] = -2 * some[(first + i) * width + d];
    }
    std::fill_n(best.gap, kTile, kFar);
    const int32_t last = *std::max_element(best.end, best.end + taken);
    const float* own_norms = norms + head * slots;
    for (int32_t slot = 0; slot < last;) {
      int32_t open[kBlock], size = 0;  // the next slots that can be chosen at all
      for (; slot < last && size < kBlock; slot++)
        if (own_norms[slot] < kFar) {
          std::copy_n(keys + (head * slots + slot) * width, width, block[size]);
          open[size++] = slot;
        }
      multiply({block.data, block.stride, 1}, turned, dots, size, width, taken, Into::kEmpty);
      for (int64_t i = 0; i < taken; i += 2 * kLanes) best.update(i, dots, own_norms, open, size);
    }
    std::copy_n(best.gap, taken, gaps + first);
    std::copy_n(best.slot, taken, found + first);
  }

 private:
  // For each of a tile, the least gap so far among the slots before its `end`.
  struct Best {
    int32_t end[kTile] = {}, slot[kTile] = {};
    float gap[kTile];

    // Two vectors at a time, since each comparison waits for the one before.
    void update(int64_t first, Matrix dots, const float* norms, const int32_t* open, int32_t size) {
      Floats least[2];
      Ints where[2];
      std::memcpy(least, gap + first, sizeof least);
      std::memcpy(where, slot + first, sizeof where);
      for (int32_t n = 0; n < size; n++)
        SH_UNROLLED for (int j = 0; j < 2; j++) {
          const int64_t i = first + j * kLanes;
          const Floats next = load(dots[n] + i) + norms[open[n]];
          const Ints is_less = (next < least[j]) & (open[n] < load<Ints>(end + i));
          least[j] = is_less ? next : least[j];
          where[j] = is_less ? open[n] : where[j];
        }
      std::memcpy(gap + first, least, sizeof least);
      std::memcpy(slot + first, where, sizeof where);
    }
  };
};

}  // namespace sh
