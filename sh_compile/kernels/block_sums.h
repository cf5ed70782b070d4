// Integer dot products of one block of inputs with a vector of outputs' weights, in the way that
// suits the processor. A lane of `weights` has four neighbouring inputs' integers for one output,
// a *quad*, with their offset. Each way has:
//
//   Levels    how it wants a block of quantized inputs
//   kOffset   what is left of the weights' offset in its sums
//   add       multiplies one quad
//   total     gives the sums after the block's last
#pragma once

#include "simd.h"

namespace sh {

constexpr int64_t kBlockInputs = 32;

struct ByteLevels {
  int8_t bytes[kBlockInputs];
  SH_INLINE void set(const int8_t* levels) { std::memcpy(bytes, levels, sizeof bytes); }
  SH_INLINE Ints quad(int number) const { return Ints{} + load<int32_t>(bytes + 4 * number); }
};

#if defined(__AVX512BW__) ? defined(__AVX512VNNI__) : !defined(__AVX2__) || defined(__AVXVNNI__)

// With one instruction for four products of bytes.
template <int Bits>
struct BlockSums {
  using Levels = ByteLevels;
  static constexpr bool kMakesSigned = Bits == 8 && !kUnsignedDot;
  static constexpr int32_t kOffset = kMakesSigned ? 0 : 1 << (Bits - 1);
  Ints sums{};

  SH_INLINE void add(Ints weights, const Levels& x, int quad) {
    sums = dot_bytes(sums, kMakesSigned ? weights ^ int32_t(0x80808080) : weights, x.quad(quad));
  }
  SH_INLINE Ints total() const { return sums; }
};

#else  // x86 without VNNI multiplies pairs: of bytes into 16 bits, or of 16 bits into 32.

using Words = VectorOf<uint16_t, 2 * kLanes>::type;

// The products of two unsigned bytes of `a` with two signed ones of `b`, added.
SH_INLINE Words dot_byte_pairs(Ints a, Ints b) {
#if defined(__AVX512BW__)
  return Words(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
#else
  return Words(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#endif
}

// Without this the compiler makes a tree of a block's additions, for which registers run out.
template <class V>
SH_INLINE void keep_in_order(V& sums) {
  asm("" : "+v"(sums));
}

template <int Bits>
struct BlockSums;

// A block's sums stay in 16 bits, where 16 products of 15 and 127 fit, and are widened once.
template <>
struct BlockSums<4> {
  using Levels = ByteLevels;
  static constexpr int32_t kOffset = 8;
  Words sums{};

  SH_INLINE void add(Ints weights, const Levels& x, int quad) {
    sums += dot_byte_pairs(weights, x.quad(quad));
    keep_in_order(sums);
  }
  SH_INLINE Ints total() const { return dot_pairs(Ints{}, Ints(sums), Ints{} + 0x00010001); }
};

// Two products of bytes may pass 16 bits, so both sides are widened, which many rows share.
template <>
struct BlockSums<8> {
  struct Levels {
    int16_t even[kBlockInputs / 2], odd[kBlockInputs / 2];
    SH_INLINE void set(const int8_t* levels) {
      using Pairs = VectorOf<int16_t, kBlockInputs / 2>::type;
      const Pairs pairs = load<Pairs>(levels);
      store(even, pairs << 8 >> 8);
      store(odd, pairs >> 8);
    }
  };
  static constexpr int32_t kOffset = 128;
  Ints sums{};

  SH_INLINE void add(Ints weights, const Levels& x, int quad) {
    sums = dot_pairs(sums, Ints(Words(weights) & 0xff), Ints{} + load<int32_t>(x.even + 2 * quad));
    keep_in_order(sums);
    sums = dot_pairs(sums, Ints(Words(weights) >> 8), Ints{} + load<int32_t>(x.odd + 2 * quad));
    keep_in_order(sums);
  }
  SH_INLINE Ints total() const { return sums; }
};

#endif

}  // namespace sh
