// Quantizing one key or value, as `encode` in `ops/quantize.py` does.
#pragma once

#include <cmath>

#include "simd.h"

namespace sh {

// Writes a byte for each of the `width` numbers, and returns the scale.
inline float quantize(const float* x, int64_t width, int bits, uint8_t* bytes) {
  const float top = (1 << bits) - 1;
  Floats reaches{}, squares{}, overlaps{};
  for (int64_t k = 0; k < width; k += kLanes) {
    const Floats some = load_first<Floats>(x + k, width - k);
    reaches = larger(reaches, larger(some, -some)), squares += some * some;
  }
  const float square = across(squares, add)[0];
  float reach = across(reaches, greatest)[0];
  if (bits == 4) reach = std::min(reach, 2.5f * std::sqrt(square / width));
  const float step = std::max(reach / (top / 2), 1e-7f);
  for (int64_t k = 0; k < width; k += kLanes) {
    const Floats some = load_first<Floats>(x + k, width - k);
    const Ints levels = to_ints(-larger(-larger(some / step + top / 2, Floats{}), splat(-top)));
    overlaps += some * (to_floats(levels) - top / 2);
    store_first(bytes + k, __builtin_convertvector(levels, VectorOf<uint8_t>::type), width - k);
  }
  return square / std::max(across(overlaps, add)[0], 1e-20f);
}

// Writes the packed integers, and returns the scale. `spare` has room for `width` bytes.
inline float encode(const float* x, int64_t width, int bits, uint8_t* packed, uint8_t* spare) {
  if (bits == 8) return quantize(x, width, bits, packed);
  const float scale = quantize(x, width, bits, spare);
  for (int64_t k = 0; k < width / 2; k++) packed[k] = spare[k] + 16 * spare[width / 2 + k];
  return scale;
}

// A scale as a cache holds it: the nearest finite float16, or NaN. It must not be negative.
inline uint16_t as_stored(float scale) {
  constexpr float kLargest = 65504, kSmallestNormal = 0x1p-14f;
  constexpr uint32_t kNaN = 0x7e00, kOtherBias = (127 - 15) << 23;
  const auto bits_of = [](float x) { return load<uint32_t>(&x); };
  if (scale != scale) return kNaN;
  if (scale < kSmallestNormal) return bits_of(scale + 0.5f) - bits_of(0.5f);  // in steps of 2^-24
  const uint32_t bits = bits_of(std::min(scale, kLargest));
  return (bits - kOtherBias + 0xfff + (bits >> 13 & 1)) >> 13;
}

}  // namespace sh
