// The rotation of a quantized cache (`rotation` in `ops/quantize.py`), as a fast Walsh-Hadamard
// transform: a round of sums and differences for each factor of two in the width.
#pragma once

#include <cmath>

#include "simd.h"

namespace sh {

// The rounds whose partners lie in one vector.
template <int Distance = kLanes / 2>
SH_INLINE Floats rounds_within(Floats x) {
  const Floats lower = shuffle<Halves<Distance, 0>>(x, x);
  const Floats upper = shuffle<Halves<Distance, 1>>(x, x);
  const Floats signs = shuffle<Halves<Distance, 0>>(splat(1), splat(-1));
  x = lower + upper * signs;
  if constexpr (Distance == 1) return x;
  else return rounds_within<Distance / 2>(x);
}

// Rotates a vector in place, and multiplies it by `factor`.
inline void rotate(float* x, int64_t width, float factor = 1) {
  const int64_t power_of_two = width & -width;
  factor /= std::sqrt(float(power_of_two));
  int64_t distance = width / power_of_two;
  if (distance == 1 && width >= kLanes) {
    for (int64_t d = 0; d < width; d += kLanes) store(x + d, rounds_within(load(x + d) * factor));
    distance = kLanes;
  } else {
    for (int64_t d = 0; d < width; d++) x[d] *= factor;
  }
  const auto round = [&]<class T>(T, int64_t step) {
    for (int64_t first = 0; first < width; first += 2 * distance)
      for (int64_t d = first; d < first + distance; d += step) {
        const T lower = load<T>(x + d), upper = load<T>(x + d + distance);
        store(x + d, lower + upper);
        store(x + d + distance, lower - upper);
      }
  };
  for (; distance < width; distance *= 2)
    distance % kLanes ? round(0.f, 1) : round(Floats{}, kLanes);
}

}  // namespace sh
