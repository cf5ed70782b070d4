// Attention's two matmuls for quantized slots, in 16-bit integers, of which a lane holds a pair.
// That doubles the products of an instruction, and the slots need no conversion to floats.
//
// The slots' levels are exact. Each query is rounded to 16 bits, and so are its weights for each
// block of values: steps that are 256 times finer than those of 8-bit slots.
#pragma once

#include "scratch.h"
#include "slots.h"

namespace sh {

// [rows, depth] @ [depth, columns] of pairs, times a scale for each row and each column.
struct PairMatmul {
  Matrix a, b, c;
  int64_t depth;
  const float *row_scales, *column_scales;
  Into into;

  void run(int64_t rows, int64_t columns) const {
    in_pieces<kRegisters / 8>(0, parts(columns, kLanes), [&](int64_t j, auto vectors) {
      in_pieces<6>(0, rows, [&](int64_t i, auto some) { piece<some(), vectors()>(i, j * kLanes); });
    });
  }

 private:
  template <int Rows, int Vectors>
  void piece(int64_t row, int64_t column) const {
    const Matrix left = a.from(row), right = b.from(0, column), to = c.from(row, column);
    Ints sums[Rows][Vectors] = {};
    for (int64_t k = 0; k < depth; k++)
      SH_UNROLLED for (int i = 0; i < Rows; i++) {
        const Ints pair = Ints{} + load<int32_t>(left[i] + k);
        SH_UNROLLED for (int j = 0; j < Vectors; j++)
          sums[i][j] = dot_pairs(sums[i][j], pair, load<Ints>(right[k] + j * kLanes));
      }
    const float *by_row = row_scales + row, *by_column = column_scales + column;
    const bool adds = into == Into::kSum;
    SH_UNROLLED for (int i = 0; i < Rows; i++)
      SH_UNROLLED for (int j = 0; j < Vectors; j++) {
        const Floats scale = by_row[i] * load(by_column + j * kLanes);
        const Floats before = adds ? load(to[i] + j * kLanes) : Floats{};
        store(to[i] + j * kLanes, before + to_floats(sums[i][j]) * scale);
      }
  }
};

// A slot's bytes are one *plane* of 8-bit levels, or two of 4-bit levels: low bits and high.
class PairProducts {
 public:
  PairProducts(Scratch& scratch, int64_t most, const Slots& keys, const Slots& values)
      : planes(keys.storage == Storage::kFourBits ? 2 : 1),
        top(planes == 2 ? 15 : 255),
        key_bytes(keys.bytes),
        plane_pairs(2 * parts(keys.bytes, 4)),
        query_pairs(scratch.uninitialized(most, planes * plane_pairs)),
        key_pairs(scratch.uninitialized(planes * plane_pairs, kBlockSlots)),
        weight_pairs(scratch.uninitialized(most, kBlockSlots / 2)),
        value_pairs(scratch.uninitialized(kBlockSlots / 2, values.width)),
        query_steps(scratch.row(most)),
        weight_steps(scratch.row(most)),
        ones(scratch.row(values.width)),
        spare(scratch.row<uint8_t>(kBlockSlots * std::max(keys.bytes, values.bytes))) {
    std::fill_n(ones, padded(values.width), 1.f);
  }

  void take_queries(Matrix queries, int64_t rows) {
    count = rows;
    const int64_t width = planes * key_bytes;
    const float most = std::min<int64_t>(INT16_MAX, INT32_MAX / (top * width));  // so sums fit
    for (int64_t q = 0; q < count; q++) {
      Floats reach = splat(kTiny);
      for (int64_t d = 0; d < width; d += kLanes)
        reach = furthest(reach, magnitude(load(queries[q] + d)));
      reach = across(reach, furthest);
      query_steps[q] = reach[0] / (2 * most);
      for (int64_t plane = 0; plane < planes; plane++)
        round_query(
            queries[q] + plane * key_bytes, most / reach, query_pairs[q] + plane * plane_pairs);
    }
  }

  void score(const SlotBlock& block, Matrix scores) {
    float scales[kBlockSlots];
    block.read_scales(scales);
    planes == 2 ? pack_keys<4>(block) : pack_keys<8>(block);
    const int64_t depth = planes * plane_pairs;
    PairMatmul{query_pairs, key_pairs, scores, depth, query_steps, scales, Into::kEmpty}.run(
        count, block.count);
  }

  void mix(const SlotBlock& block, Matrix weights, Matrix mixed) {
    float scales[kBlockSlots];
    block.read_scales(scales);
    planes == 2 ? pack_values<4>(block) : pack_values<8>(block);
    for (int64_t q = 0; q < count; q++)
      weight_steps[q] = round_weights(weights[q], scales, block.count, weight_pairs[q]);
    const int64_t depth = padded(block.count, 2 * kLanes) / 2;
    PairMatmul{weight_pairs, value_pairs, mixed, depth, weight_steps, ones, Into::kSum}.run(
        count, block.slots.width);
  }

 private:
  static constexpr float kTiny = 1e-30f;
  static constexpr int64_t kAhead = 4096;  // bytes that are asked for before they are needed

  // From the levels at bit `shift` of each half of a lane, twice their distance from the middle.
  template <int Bits>
  static SH_INLINE Shorts centred(Ints halves, int shift) {
    constexpr int16_t kTop = (1 << Bits) - 1;
    const Shorts levels = Shorts(halves) >> shift & kTop;
    return levels + levels - kTop;
  }

  // Four bytes of a key make the pairs of its numbers (0, 2) and (1, 3), and a query's are alike.
  void round_query(const float* query, Floats factor, float* pairs) const {
    for (int64_t d = 0; d < key_bytes; d += kLanes) {
      const Floats some = load_first<Floats>(query + d, key_bytes - d);
      const Ints levels = to_ints(shuffle<SwapMiddle>(some, some) * factor);
      store(pairs + d / 2, __builtin_convertvector(levels, VectorOf<int16_t>::type));
    }
  }

  struct SwapMiddle {
    static constexpr int source(int lane) { return lane / 4 * 4 + lane % 2 * 2 + lane % 4 / 2; }
  };

  // Into [pair of numbers, slot].
  template <int Bits>
  void pack_keys(const SlotBlock& block) const {
    const int64_t bytes = key_bytes, pairs = plane_pairs;
    const uint8_t* keys = block.bytes(spare);
    const Matrix to = key_pairs;
    for (int64_t s = 0; s < block.count; s += kLanes, keys += kLanes * bytes)
      for (int64_t byte = 0; byte < bytes; byte += sizeof(Ints)) {
        Floats square[kLanes];
        SH_UNROLLED for (int i = 0; i < kLanes; i++) {
          __builtin_prefetch(keys + i * bytes + byte + kAhead);
          square[i] = load(keys + i * bytes + byte);
        }
        transpose(square);
        SH_UNROLLED for (int i = 0; i < kLanes; i++)
          if (const int64_t pair = byte / 2 + 2 * i; pair < pairs)
            SH_UNROLLED for (int shift = 0; shift < 16; shift += Bits) {
              const int64_t row = shift % 8 / 4 * pairs + pair + shift / 8;
              store(to[row] + s, centred<Bits>(Ints(square[i]), shift));
            }
      }
  }

  // Into [pair of slots, number]. A slot's partner is the one that comes kLanes after it.
  template <int Bits>
  void pack_values(const SlotBlock& block) const {
    const int64_t bytes = block.slots.bytes, pairs = padded(block.count, 2 * kLanes) / 2;
    const uint8_t* values = block.bytes(spare);
    const Matrix to = value_pairs;
    for (int64_t pair = 0; pair < pairs; pair++) {
      const uint8_t* first = values + (pair + pair / kLanes * kLanes) * bytes;
      const uint8_t* second = first + kLanes * bytes;
      for (int64_t byte = 0; byte < 2 * bytes; byte += 64)
        __builtin_prefetch(values + 2 * pair * bytes + byte + kAhead);
      SH_UNROLLED for (int shift = 0; shift < 8; shift += Bits)
        for (int64_t d = 0; d < bytes; d += kLanes) {
          const Ints both = widen(first + d) | widen(second + d) << 16;
          store(to[pair] + shift / 4 * bytes + d, centred<Bits>(both, shift));
        }
    }
  }

  // Rounds a query's weights times the values' scales, pairs them as the values are, and returns
  // the step of the result.
  static float round_weights(const float* weights, const float* scales, int64_t count, float* to) {
    constexpr int kVectors = kBlockSlots / kLanes;
    Floats scaled[kVectors], reach = splat(kTiny);
    SH_UNROLLED for (int j = 0; j < kVectors; j++) {
      scaled[j] = j * kLanes < count ? load(weights + j * kLanes) * load(scales + j * kLanes)
                                     : Floats{};
      reach = furthest(reach, magnitude(scaled[j]));
    }
    reach = across(reach, furthest);
    const Floats factor = float(INT16_MAX) / reach;
    SH_UNROLLED for (int j = 0; j < kVectors; j += 2) {
      const Bits32 first = Bits32(scaled[j] * factor + kRounder);
      const Bits32 second = Bits32(scaled[j + 1] * factor + kRounder);
      store(to + j / 2 * kLanes, (first & 0xffff) | second << 16);
    }
    return reach[0] * (0.5f / INT16_MAX);
  }

  const int64_t planes, top;  // the highest level
  const int64_t key_bytes, plane_pairs;
  const Matrix query_pairs, key_pairs, weight_pairs, value_pairs;
  float *const query_steps, *const weight_steps, *const ones;
  uint8_t* const spare;
  int64_t count;
};

}  // namespace sh
