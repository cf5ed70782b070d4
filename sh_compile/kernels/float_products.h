// Attention's two matmuls in floats, for slots of any storage. `pair_products.h` has the same
// interface. Scores lie as [query, slot].
#pragma once

#include "scratch.h"
#include "slots.h"

namespace sh {

inline Strided by_rows(Matrix x) { return {x.data, x.stride, 1}; }

class FloatProducts {
 public:
  // For at most `most` queries, and slots like these.
  FloatProducts(Scratch& scratch, int64_t most, const Slots& keys, const Slots& values)
      : is_few(most < kLanes),
        some_keys(scratch.zeros(kBlockSlots, keys.width)),
        turned_keys(scratch.uninitialized(is_few ? 0 : padded(keys.width), kBlockSlots)),
        some_values(scratch.zeros(kBlockSlots, values.width)) {}

  // The queries' columns past the width must be zero.
  void take_queries(Matrix given, int64_t rows) {
    queries = given;
    count = rows;
  }

  // The queries' dot products with a block's keys. Up to a vector more is written.
  void score(const SlotBlock& block, Matrix scores) {
    const int64_t width = block.slots.width;
    const Matrix keys = block.slots.read(block.first, block.count, some_keys);
    if (is_few) {  // which would not repay transposing the keys
      for (int64_t s = 0; s < block.count; s += kLanes)
        for (int64_t q = 0; q < count; q++)
          store(scores[q] + s, dots(queries[q], keys.from(s), width));
      return;
    }
    for (int64_t s = 0; s < block.count; s += kLanes)
      for (int64_t d = 0; d < width; d += kLanes) {
        Floats square[kLanes];
        SH_UNROLLED for (int i = 0; i < kLanes; i++) square[i] = load(keys[s + i] + d);
        transpose(square);
        SH_UNROLLED for (int i = 0; i < kLanes; i++) store(turned_keys[d + i] + s, square[i]);
      }
    multiply(by_rows(queries), turned_keys, scores, count, width, block.count, Into::kEmpty);
  }

  // Adds a block's values to `mixed`, by each query's `weights`.
  void mix(const SlotBlock& block, Matrix weights, Matrix mixed) {
    const Matrix values = block.slots.read(block.first, block.count, some_values);
    multiply(by_rows(weights), values, mixed, count, block.count, block.slots.width, Into::kSum);
  }

 private:
  const bool is_few;
  const Matrix some_keys, turned_keys, some_values;
  Matrix queries;
  int64_t count;
};

}  // namespace sh
