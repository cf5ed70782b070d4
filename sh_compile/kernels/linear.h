// Matmuls with quantized weights, which `ops/quantized_weights.py` lays out. The inputs are
// quantized to 8 bits in the same blocks, so that each block's sum is taken in integers.
#pragma once

#include "block_sums.h"

namespace sh {

constexpr int64_t kPanelOutputs = 32, kCacheLine = 64;

// Fetches a panel into the cache at an even pace, while the one before it is multiplied.
struct Prefetcher {
  const uint8_t *next, *end;
  int64_t lines;  // at each call
  SH_INLINE void advance() {
    if (next >= end) return;
    for (int64_t line = 0; line < lines; line++, next += kCacheLine) __builtin_prefetch(next);
  }
};

template <int Bits>
struct Linear {
  using Sums = BlockSums<Bits>;
  struct InputBlock {
    typename Sums::Levels levels;
    float scale;
    int32_t start;  // of its sums, which takes off the offset of the weights' integers
  };

  int64_t inputs, outputs;
  const uint8_t* packed;    // [panels, blocks, Bits, kPanelOutputs, 4]
  const uint16_t* scales;   // [panels, blocks, kPanelOutputs]
  bool scales_are_float16;  // or else bfloat16

  int64_t blocks() const { return parts(inputs, kBlockInputs); }
  int64_t panels() const { return parts(outputs, kPanelOutputs); }
  // How many quantized rows stay in the L2 cache while the panels pass by.
  int64_t band() const { return padded(parts(250'000, blocks() * sizeof(InputBlock) + 1), kRows); }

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
      int8_t bytes[kBlockInputs];
      SH_UNROLLED for (int j = 0; j < kVectors; j++) {
        const Ints levels = to_ints(some[j] * inverse);
        store(bytes + j * kLanes, __builtin_convertvector(levels, VectorOf<int8_t>::type));
        sum += to_floats(levels);
      }
      const float total = across(sum + flaw, add)[0];
      to->levels.set(bytes);
      to->scale = scale[0] + total * 0;
      to->start = total == total ? -Sums::kOffset * int32_t(total) : 0;
    }
  }

  // One panel's outputs of `rows` quantized rows, into y [rows, outputs].
  void multiply(const InputBlock* x, int64_t rows, int64_t panel, float* y) const {
    const int64_t first = panel * kPanelOutputs, end = std::min(outputs, first + kPanelOutputs);
    const int64_t bytes = blocks() * kBlockBytes;
    const int64_t passes = rows <= kFewRows ? 1 : parts(rows, kRows) * (kPanelVectors / kWide);
    // A single pass reads the panel in the order of memory, so a short lead is enough.
    const uint8_t* ahead = packed + panel * bytes + (passes == 1 ? kAhead : bytes);
    Prefetcher prefetcher{ahead, ahead + bytes, parts(kBlockBytes / kCacheLine, passes)};
    if (rows <= kFewRows) {
      return in_pieces<kFewRows>(0, rows, [&](int64_t, auto some) {
        piece<some(), kPanelVectors>(x, first, y, prefetcher);
      });
    }
    in_pieces<kRows>(0, rows, [&](int64_t row, auto some) {
      for (int64_t column = first; column < end; column += kWide * kLanes)
        piece<some(), kWide>(x + row * blocks(), column, y + row * outputs, prefetcher);
    });
  }

 private:
  static constexpr int kPanelVectors = kPanelOutputs / kLanes;
  // A piece has so many rows and vectors of outputs, or fewer rows and a whole panel's outputs.
  static constexpr int kRows = kRegisters == 32 ? 6 : 4, kWide = 2;
  static constexpr int kFewRows = kPanelVectors == kWide ? kRows : 2;
  static constexpr int64_t kLine = 4 * kPanelOutputs, kBlockBytes = Bits * kLine;
  static constexpr int64_t kAhead = 4096;  // bytes

  // The weights' integers for a block's inputs from `4 * quad` on.
  static SH_INLINE Ints weights(const uint8_t* block, int quad) {
    const Ints stored = load<Ints>(block + quad % Bits * kLine);
    if constexpr (Bits == 4) return stored >> quad / 4 * 4 & 0x0f0f0f0f;
    else return stored;
  }

  template <int Rows, int Wide>
  void piece(const InputBlock* x, int64_t column, float* y, Prefetcher& shared) const {
    const int64_t count = blocks(), panel = column / kPanelOutputs, within = column % kPanelOutputs;
    const uint8_t* block = packed + panel * count * kBlockBytes + 4 * within;
    const uint16_t* scale = scales + panel * count * kPanelOutputs + within;
    Prefetcher prefetcher = shared;  // a copy can stay in registers
    Floats totals[Rows][Wide] = {};
    for (int64_t b = 0; b < count; b++, x++, block += kBlockBytes, scale += kPanelOutputs) {
      prefetcher.advance();
      __builtin_prefetch(scale + kAhead / 8);
      Sums sums[Rows][Wide];
      SH_UNROLLED for (int quad = 0; quad < kBlockInputs / 4; quad++)
        SH_UNROLLED for (int i = 0; i < Rows; i++)
          SH_UNROLLED for (int j = 0; j < Wide; j++)
            sums[i][j].add(weights(block + 4 * j * kLanes, quad), x[i * count].levels, quad);
      SH_UNROLLED for (int j = 0; j < Wide; j++) {
        const uint16_t* some = scale + j * kLanes;
        const Floats steps = scales_are_float16 ? from_float16(some) : from_bfloat16(some);
        SH_UNROLLED for (int i = 0; i < Rows; i++) {
          const InputBlock& input = x[i * count];
          totals[i][j] += to_floats(sums[i][j].total() + input.start) * (steps * input.scale);
        }
      }
    }
    shared = prefetcher;
    SH_UNROLLED for (int i = 0; i < Rows; i++)
      SH_UNROLLED for (int j = 0; j < Wide; j++)
        if (const int64_t at = column + j * kLanes; at < outputs)
          store_first(y + i * outputs + at, totals[i][j], outputs - at);
  }
};

}  // namespace sh
