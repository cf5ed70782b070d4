// Matmuls of a few rows with float weights, each of which is read once, in the order of memory.
#pragma once

#include "simd.h"

namespace sh {

struct Streamed {
  static constexpr int kOutputs = kRegisters / 8;  // in a piece
  int64_t rows, inputs, outputs;
  const float *x, *weights;  // [rows, inputs] and [outputs, inputs]
  float* y;

  void run(int64_t first, int64_t end) const {
    in_pieces<kOutputs>(first, end, [&](int64_t output, auto wide) {
      in_pieces<4>(0, rows, [&](int64_t row, auto some) { piece<some(), wide()>(row, output); });
    });
  }

 private:
  template <int Rows, int Outputs>
  void piece(int64_t row, int64_t output) const {
    const float *from = x + row * inputs, *w = weights + output * inputs;
    Floats sums[Rows][Outputs] = {};
    const auto take = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
      SH_UNROLLED for (int j = 0; j < Outputs; j++) {
        __builtin_prefetch(w + Outputs * (inputs + k) + j * kLanes);  // the next piece, in order
        const Floats some = load_first<Floats>(w + j * inputs + k, count);
        SH_UNROLLED for (int i = 0; i < Rows; i++)
          sums[i][j] += some * load_first<Floats>(from + i * inputs + k, count);
      }
    };
    const int64_t whole = inputs / kLanes * kLanes;
    for (int64_t k = 0; k < whole; k += kLanes) take(k, kLanes);
    if (whole < inputs) take(whole, inputs - whole);
    SH_UNROLLED for (int i = 0; i < Rows; i++)
      SH_UNROLLED for (int j = 0; j < Outputs; j++)
        y[(row + i) * outputs + output + j] = across(sums[i][j], add)[0];
  }
};

}  // namespace sh
