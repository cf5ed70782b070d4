// Matmuls with quantized weights, which `ops/quantized_weights.py` lays out. The inputs are
// quantized to 8 bits in the same blocks, so that each block's sum is taken in integers.
#pragma once

#include "simd.h"

namespace sh {

constexpr int64_t kBlockInputs = 32, kPanelOutputs = 32;

struct InputBlock {
  int8_t levels[kBlockInputs];
  float scale;
  int32_t start;  // of its sums, which takes off the offset of the weights' integers
};

template <int Bits>
struct Linear {
  int64_t inputs, outputs;
  const uint8_t* packed;   // [panels, blocks, Bits, kPanelOutputs, 4]
  const uint16_t* scales;  // bfloat16 [panels, blocks, kPanelOutputs]

  int64_t blocks() const { return parts(inputs, kBlockInputs); }
  int64_t panels() const { return parts(outputs, kPanelOutputs); }

  void quantize_row(const float* x, InputBlock* to) const {
    constexpr int kVectors = kBlockInputs / kLanes;
    for (int64_t first = 0; first < inputs; first += kBlockInputs, to++) {
      Floats some[kVectors], reach{}, flaw{}, sum{};
      SH_UNROLLED for (int j = 0; j < kVectors; j++) {
        const int64_t k = first + j * kLanes;
        some[j] = k < inputs ? load_first<Floats>(x + k, inputs - k) : Floats{};
        reach = larger(reach, larger(some[j], -some[j]));
        flaw += some[j] * 0;  // a NaN or an infinity must reach the result
      }
      const Floats scale = larger(across(reach, greatest), splat(1e-30f)) * (1.f / 127);
      const Floats inverse = 1 / scale;
      SH_UNROLLED for (int j = 0; j < kVectors; j++) {
        const Ints levels = to_ints(some[j] * inverse);
        store(to->levels + j * kLanes, __builtin_convertvector(levels, VectorOf<int8_t>::type));
        sum += to_floats(levels);
      }
      const float total = across(sum + flaw, add)[0];
      to->scale = scale[0] + total * 0;
      to->start = total == total ? -kOffset * int32_t(total) : 0;
    }
  }

  // One panel's outputs of `rows` quantized rows, into y [rows, outputs].
  void multiply(const InputBlock* x, int64_t rows, int64_t panel, float* y) const {
    const int64_t end = std::min(outputs, (panel + 1) * kPanelOutputs);
    in_pieces<kRegisters == 32 ? 6 : 2>(0, rows, [&](int64_t row, auto some) {
      for (int64_t column = panel * kPanelOutputs; column < end; column += kWide * kLanes)
        piece<some()>(x + row * blocks(), column, y + row * outputs, row == 0);
    });
  }

 private:
  static constexpr int kWide = 2;  // vectors of outputs in a piece
  static constexpr int64_t kLine = 4 * kPanelOutputs, kAhead = 4096;  // bytes
  // What is left of the integers' offset when they are multiplied.
  static constexpr int32_t kOffset = Bits == 4 ? 8 : kUnsignedDot ? 128 : 0;

  // The weights' integers for a block's inputs from `4 * quad` on.
  static SH_INLINE Ints weights(const uint8_t* block, int quad) {
    const Ints stored = load<Ints>(block + quad % Bits * kLine);
    if constexpr (Bits == 4) return stored >> quad / 4 * 4 & 0x0f0f0f0f;
    else return kUnsignedDot ? stored : stored ^ int32_t(0x80808080);
  }

  template <int Rows>
  void piece(const InputBlock* x, int64_t column, float* y, bool is_cold) const {
    const int64_t count = blocks(), panel = column / kPanelOutputs, within = column % kPanelOutputs;
    const uint8_t* block = packed + panel * count * Bits * kLine + 4 * within;
    const uint16_t* scale = scales + panel * count * kPanelOutputs + within;
    Floats totals[Rows][kWide] = {};
    for (int64_t b = 0; b < count; b++, x++, block += Bits * kLine, scale += kPanelOutputs) {
      if (is_cold) {
        SH_UNROLLED for (int at = 0; at < Bits * kLine; at += 64)
          __builtin_prefetch(block + kAhead + at);
        __builtin_prefetch(scale + kAhead / 8);
      }
      Ints sums[Rows][kWide];
      SH_UNROLLED for (int i = 0; i < Rows; i++)
        SH_UNROLLED for (int j = 0; j < kWide; j++) sums[i][j] = Ints{} + x[i * count].start;
      SH_UNROLLED for (int quad = 0; quad < kBlockInputs / 4; quad++)
        SH_UNROLLED for (int i = 0; i < Rows; i++) {
          const Ints four = Ints{} + load<int32_t>(x[i * count].levels + 4 * quad);
          SH_UNROLLED for (int j = 0; j < kWide; j++)
            sums[i][j] = dot_bytes(sums[i][j], weights(block + 4 * j * kLanes, quad), four);
        }
      SH_UNROLLED for (int i = 0; i < Rows; i++)
        SH_UNROLLED for (int j = 0; j < kWide; j++)
          totals[i][j] +=
              to_floats(sums[i][j]) * (from_bfloat16(scale + j * kLanes) * x[i * count].scale);
    }
    SH_UNROLLED for (int i = 0; i < Rows; i++)
      SH_UNROLLED for (int j = 0; j < kWide; j++)
        if (const int64_t at = column + j * kLanes; at < outputs)
          store_first(y + i * outputs + at, totals[i][j], outputs - at);
  }
};

}  // namespace sh
