// Reading a cache's vectors, a block of slots at a time, however they are stored.
#pragma once

#include "matmul.h"

namespace sh {

enum class Storage { kFloat32, kFloat16, kBfloat16, kEightBits, kFourBits };

// The slots of all rows and heads, one after another. `ops/quantize.py` defines their packing.
struct Slots {
  const uint8_t* data;
  Storage storage;
  int64_t of_a_head, total;  // slots; the total only if they are quantized
  int64_t width, bytes;      // of one vector
  const uint16_t* scales;    // float16, one for each slot, if they are quantized

  // `count` vectors from `first` on, as rows that are padded to whole lanes in both directions:
  // where they lie if that will do, or else in `buffer`, whose columns past the width stay zero.
  Matrix read(int64_t first, int64_t count, Matrix buffer) const {
    if (storage == Storage::kFloat32 && width % kLanes == 0 && count % kLanes == 0)
      return {reinterpret_cast<float*>(const_cast<uint8_t*>(data + first * bytes)), width};
    copy(first, count, buffer);
    return buffer;
  }

  void copy(int64_t first, int64_t count, Matrix to) const {
    switch (storage) {
      case Storage::kFloat32:
        return convert<float>(first, count, to, width, [](auto x, float) { return load(x); });
      case Storage::kFloat16:
        return convert<uint16_t>(first, count, to, width, [](auto x, float) {
          return from_float16(x);
        });
      case Storage::kBfloat16:
        return convert<uint16_t>(first, count, to, width, [](auto x, float) {
          return from_bfloat16(x);
        });
      case Storage::kEightBits:
        return convert<uint8_t>(first, count, to, width, [](auto x, float scale) {
          return (to_floats(widen(x)) - 127.5f) * scale;
        });
      case Storage::kFourBits:  // the first half of a vector is in the low bits
        convert<uint8_t>(first, count, to, bytes, [](auto x, float scale) {
          return (to_floats(widen(x) & 15) - 7.5f) * scale;
        });
        return convert<uint8_t>(first, count, to.from(0, bytes), bytes, [](auto x, float scale) {
          return (to_floats(widen(x) >> 4) - 7.5f) * scale;
        });
    }
  }

 private:
  static constexpr int64_t kAhead = 4096;  // numbers that are asked for before they are needed

  template <class T, class Decode>
  void convert(int64_t first, int64_t count, Matrix to, int64_t numbers, Decode decode) const {
    const int64_t whole = numbers - numbers % kLanes, step = bytes;
    for (int64_t row = 0; row < count; row += kLanes) {
      const int64_t some = std::min<int64_t>(kLanes, count - row);
      const uint8_t* slots = data + (first + row) * step;
      const auto from = [=](int64_t i) { return reinterpret_cast<const T*>(slots + i * step); };
      uint16_t halves[kLanes] = {};
      if (scales) store(halves, load_first<VectorOf<uint16_t>::type>(scales + first + row, some));
      float factors[kLanes];
      store(factors, from_float16(halves));
      in_pieces<4>(0, whole / kLanes, [&](int64_t vector, auto vectors) {
        constexpr int kNumbers = vectors() * kLanes;
        for (int64_t i = 0; i < some; i++) {
          const T* in = from(i) + vector * kLanes;
          float *out = to[row + i] + vector * kLanes, scale = factors[i];
          __builtin_prefetch(in + kAhead);
          SH_UNROLLED for (int k = 0; k < kNumbers; k += kLanes)
            store(out + k, decode(in + k, scale));
        }
      });
      for (int64_t i = 0; whole < numbers && i < some; i++) {
        T last[kLanes] = {};
        std::copy(from(i) + whole, from(i) + numbers, last);
        store_first(to[row + i] + whole, decode(last, factors[i]), numbers - whole);
      }
    }
  }
};

constexpr int64_t kBlockSlots = 64;  // which are converted at a time, and stay in L1

// At most kBlockSlots consecutive slots of one head.
struct SlotBlock {
  const Slots& slots;
  int64_t first, count;

  // Writes kBlockSlots scales, which are zero past the block's end.
  void read_scales(float* to) const {
    for (int64_t s = 0; s < kBlockSlots; s += kLanes) {
      uint16_t halves[kLanes] = {};
      if (s < count)
        store(halves, load_first<VectorOf<uint16_t>::type>(slots.scales + first + s, count - s));
      store(to + s, from_float16(halves));
    }
  }

  // The block's bytes, of which kBlockSlots slots and a vector more may be read: where they lie,
  // or at the end of the tensor in `spare`.
  const uint8_t* bytes(uint8_t* spare) const {
    const uint8_t* data = slots.data + first * slots.bytes;
    const int64_t readable = kBlockSlots * slots.bytes + sizeof(Ints);
    if ((slots.total - first) * slots.bytes >= readable) return data;
    std::fill(std::copy_n(data, count * slots.bytes, spare), spare + readable, 0);
    return spare;
  }
};

}  // namespace sh
