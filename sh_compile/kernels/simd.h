// Vectors as wide as the processor has. Arithmetic on them is the compiler's own extension, so only
// the few operations that it translates badly name an instruction set.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#endif

#define SH_INLINE inline __attribute__((always_inline))
#define SH_UNROLLED _Pragma("GCC unroll 16")

namespace sh {

#if defined(__AVX512BW__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 32;
#endif

template <class T, int Count = kLanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * Count)));
};
using Floats = VectorOf<float>::type;
using Ints = VectorOf<int32_t>::type;
using Bits32 = VectorOf<uint32_t>::type;  // which may overflow
using Shorts = VectorOf<int16_t, 2 * kLanes>::type;

template <class V = Floats>
SH_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// The first `count` lanes, and zeros.
template <class V, class T>
SH_INLINE V load_first(const T* from, int64_t count) {
  if (count >= kLanes) return load<V>(from);
  V v{};
  std::memcpy(&v, from, count * sizeof(T));
  return v;
}

template <class V>
SH_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

template <class V, class T>
SH_INLINE void store_first(T* to, V v, int64_t count) {
  count >= kLanes ? store(to, v) : void(std::memcpy(to, &v, count * sizeof(T)));
}

SH_INLINE Floats splat(float x) { return x - Floats{}; }
SH_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
SH_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

SH_INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & INT32_MAX); }

// Added to a magnitude below 2^22, this leaves the nearest integer in the sum's last bits.
constexpr float kRounder = 0x1.8p23f;
SH_INLINE Ints to_ints(Floats x) { return Ints(x + kRounder) - Ints(splat(kRounder)); }

constexpr int64_t parts(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int64_t padded(int64_t count, int64_t size = kLanes) { return parts(count, size) * size; }

// --- Widening kLanes narrow numbers ---

#if defined(__AVX512BW__)
SH_INLINE Ints widen(const uint8_t* x) { return Ints(_mm512_cvtepu8_epi32(load<__m128i>(x))); }
SH_INLINE Ints widen(const uint16_t* x) { return Ints(_mm512_cvtepu16_epi32(load<__m256i>(x))); }
SH_INLINE Floats from_float16(const uint16_t* x) { return _mm512_cvtph_ps(load<__m256i>(x)); }
#elif defined(__AVX2__)
SH_INLINE Ints widen(const uint8_t* x) { return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(x))); }
SH_INLINE Ints widen(const uint16_t* x) { return Ints(_mm256_cvtepu16_epi32(load<__m128i>(x))); }
SH_INLINE Floats from_float16(const uint16_t* x) { return _mm256_cvtph_ps(load<__m128i>(x)); }
#else
template <class T>
SH_INLINE Ints widen(const T* x) {
  return __builtin_convertvector(load<typename VectorOf<T>::type>(x), Ints);
}
SH_INLINE Floats from_float16(const uint16_t* x) {
#if defined(__ARM_NEON)
  return Floats(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(x))));
#else
  const Ints sign = widen(x) >> 15 << 31, rest = (widen(x) & 0x7fff) << 13;
  const Ints finite = Ints(Floats(rest) * 0x1p112f);  // the difference of the exponents' biases
  return Floats(sign | (rest >= 0x0f800000 ? rest | 0x7f800000 : finite));
#endif
}
#endif

SH_INLINE Floats from_bfloat16(const uint16_t* x) { return Floats(widen(x) * 65536); }

// --- Each lane of `sums`, plus the products of its four bytes in `a` with those in `b` ---
// The bytes of `b` are signed, and those of `a` as kUnsignedDot says.

#if defined(__AVX512BW__) && defined(__AVX512VNNI__)
constexpr bool kUnsignedDot = true;
SH_INLINE Ints dot_bytes(Ints sums, Ints a, Ints b) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
#elif defined(__AVXVNNI__) && !defined(__AVX512BW__)
constexpr bool kUnsignedDot = true;
SH_INLINE Ints dot_bytes(Ints sums, Ints a, Ints b) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
}
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr bool kUnsignedDot = false;
SH_INLINE Ints dot_bytes(Ints sums, Ints a, Ints b) {
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(a), int8x16_t(b)));
}
#else
constexpr bool kUnsignedDot = false;
SH_INLINE Ints dot_bytes(Ints sums, Ints a, Ints b) {
  SH_UNROLLED for (int up = 0; up < 32; up += 8) sums += (a << up >> 24) * (b << up >> 24);
  return sums;
}
#endif

// --- Each lane of `sums`, plus the products of its two int16 in `a` with those in `b` ---

#if defined(__AVX512BW__)
constexpr bool kHasDotPairs = true;
SH_INLINE Ints dot_pairs(Ints sums, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#else
  return sums + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#endif
}
#elif defined(__AVX2__)
constexpr bool kHasDotPairs = true;
SH_INLINE Ints dot_pairs(Ints sums, Ints a, Ints b) {
#if defined(__AVXVNNI__)
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
#else
  return sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#endif
}
#else
constexpr bool kHasDotPairs = false;  // NEON takes more instructions for it than for floats
Ints dot_pairs(Ints sums, Ints a, Ints b);
#endif

// --- Across lanes ---

template <class Order, int... Lane>
SH_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Order::source(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{Order::source(Lane)...});
#endif
}

// Lane i of the result is lane `Order::source(i)`, counted through `a` and then `b`.
template <class Order>
SH_INLINE Floats shuffle(Floats a, Floats b) {
  return shuffle<Order>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Every other lane of `a` and then of `b`.
template <int First>
struct Alternate {
  static constexpr int source(int lane) { return 2 * lane + First; }
};

// In each four lanes, one half of `a`'s and of `b`'s in turn.
template <int Half>
struct Zip {
  static constexpr int source(int lane) {
    return lane / 4 * 4 + 2 * Half + lane % 4 / 2 + lane % 2 * kLanes;
  }
};

// In each 2 * Size lanes, one half of `a`'s and then that of `b`'s.
template <int Size, int Half>
struct Halves {
  static constexpr int source(int lane) {
    return (lane & ~Size) + Half * Size + (lane & Size ? kLanes : 0);
  }
};

// Transposes a square of kLanes rows: first its squares of four, and then ever larger ones.
template <int Size = kLanes>
SH_INLINE void transpose(Floats* rows) {
  if constexpr (Size == 4) {
    SH_UNROLLED for (int round = 0; round < 2; round++) {
      const Floats a = rows[0], b = rows[1], c = rows[2], d = rows[3];
      rows[0] = shuffle<Zip<0>>(a, c);
      rows[1] = shuffle<Zip<1>>(a, c);
      rows[2] = shuffle<Zip<0>>(b, d);
      rows[3] = shuffle<Zip<1>>(b, d);
    }
  } else {
    constexpr int kHalf = Size / 2;
    transpose<kHalf>(rows);
    transpose<kHalf>(rows + kHalf);
    SH_UNROLLED for (int i = 0; i < kHalf; i++) {
      const Floats a = rows[i], b = rows[i + kHalf];
      rows[i] = shuffle<Halves<kHalf, 0>>(a, b);
      rows[i + kHalf] = shuffle<Halves<kHalf, 1>>(a, b);
    }
  }
}

// The results of `join` on neighbouring lanes, of `a` and then of `b`.
template <class Join>
SH_INLINE Floats fold(Floats a, Floats b, Join join) {
  return join(shuffle<Alternate<0>>(a, b), shuffle<Alternate<1>>(a, b));
}

// The result of `join` on all lanes, in every lane.
template <int Size = kLanes / 2, class Join>
SH_INLINE Floats across(Floats x, Join join) {
  x = join(shuffle<Halves<Size, 0>>(x, x), shuffle<Halves<Size, 1>>(x, x));
  if constexpr (Size == 1) return x;
  else return across<Size / 2>(x, join);
}

constexpr auto add = [](Floats a, Floats b) { return a + b; };
constexpr auto greatest = [](Floats a, Floats b) { return larger(a, b); };
// The larger of two magnitudes. As an integer, a NaN is larger than any, and so is never lost.
constexpr auto furthest = [](Floats a, Floats b) {
  return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b));
};

// Lane i has the sum of the lanes of `each[i]`.
template <int Count = kLanes>
SH_INLINE Floats sums_of(const Floats* each) {
  if constexpr (Count == 1) return *each;
  else return fold(sums_of<Count / 2>(each), sums_of<Count / 2>(each + Count / 2), add);
}

// e^x for x <= 0, to 2e-7. Far below it is 0, as numbers near underflow slow a processor down.
SH_INLINE Floats exp_of(Floats x) {
  constexpr float kFar = -60, kBiased = kRounder + 127;
  const Ints is_far = x < kFar;
  x = larger(splat(kFar), x);
  const Floats exponent = x * 1.44269504f + kBiased, whole = exponent - kBiased;
  const Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Floats series = r * (1.f / 720) + 1.f / 120;
  SH_UNROLLED for (float term : {1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  return series * Floats(Ints(Bits32(exponent) << 23) & ~is_far);
}

// To a relative 4e-7: a ratio of polynomials, fitted up to where tanh rounds to 1.
SH_INLINE Floats tanh_of(Floats x) {
  constexpr float kFlat = 9;
  x = larger(splat(-kFlat), x);
  x = kFlat < x ? splat(kFlat) : x;
  const Floats square = x * x;
  Floats above = splat(1.34197427e-8f), below = splat(7.80469634e-7f);
  SH_UNROLLED for (float term : {2.06612021e-5f, 3.49899242e-3f, 1.33839771e-1f, 1.f})
    above = above * square + term;
  SH_UNROLLED for (float term : {3.29103234e-4f, 2.58901920e-2f, 4.67172980e-1f, 1.f})
    below = below * square + term;
  return x * above / below;
}

// Calls `work(first, size)` for pieces of at most `Most` that cover the range, with `size` as a
// constant, so that a piece's sums can stay in registers.
template <int Most, class Work>
SH_INLINE void in_pieces(int64_t first, int64_t end, Work work) {
  for (; first + Most <= end; first += Most) work(first, std::integral_constant<int, Most>{});
  if constexpr (Most > 1) in_pieces<Most - 1>(first, end, work);
}

}  // namespace sh
