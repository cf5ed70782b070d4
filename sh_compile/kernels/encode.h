// Quantizing one key or value, as `encode` in `ops/quantize.py` does.
#pragma once

#include <cmath>

#include "simd.h"

namespace sh {

// Writes a byte for each of the `width` numbers, and returns the scale.
inline float encode(const float* x, int64_t width, int bits, uint8_t* bytes) {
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

}  // namespace sh
