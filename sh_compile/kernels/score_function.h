// Applies a score formula to one query's scores at a time.
//
// Each instruction runs over all of a head's slots before the next, so interpreting it costs next
// to nothing. What does not vary with the query is computed once for all queries, and what does not
// vary with the slot is a single vector.
#pragma once

#include "formula.h"
#include "scratch.h"

namespace sh {

class ScoreFunction {
 public:
  // Without a formula it takes no memory, and must not be used.
  ScoreFunction(Scratch& scratch, const Formula* formula, int64_t slots) : formula(formula) {
    if (!formula) return;
    values.reserve(formula->instructions.size());
    for (const Instruction& x : formula->instructions) {
      const int64_t bytes = x.is_float ? sizeof(float) : sizeof(int64_t);
      const int64_t count = x.by_slot ? padded(slots) : kLanes;
      values.push_back({scratch.row<char>(count * bytes), x.by_slot});
    }
  }

  // `positions` must be padded to whole lanes.
  void take_keys(const int32_t* positions, int64_t slots) {
    keys = positions;
    padded_slots = padded(slots);
    for (size_t i = 0; i < values.size(); i++)
      if (!formula->instructions[i].by_query) run(i);
  }

  void apply(float* scores, int64_t query_position, int64_t query_head) {
    query = query_position;
    head = query_head;
    char* const own = reinterpret_cast<char*>(scores);
    const Instruction& last = formula->instructions[formula->result];
    const bool is_in_place = last.by_query && last.by_slot;
    if (is_in_place) values[formula->result].data = own;
    for (size_t i = 0; i < values.size(); i++) {
      if (formula->instructions[i].op == Op::kScore) values[i].data = own;
      else if (formula->instructions[i].by_query) run(i);
    }
    for (int64_t s = 0; !is_in_place && s < padded_slots; s++)
      scores[s] = values[formula->result].at<float>(s);
  }

 private:
  using Longs = VectorOf<int64_t, kLanes / 2>::type;
  using Bits64 = VectorOf<uint64_t, kLanes / 2>::type;  // which may overflow, as torch's do

  // An instruction's result: a number for each slot, or else kLanes equal ones.
  struct Value {
    char* data;
    bool by_slot;

    // The i-th of its numbers, or of its vectors.
    template <class T>
    SH_INLINE T at(int64_t i) const { return load<T>(data + i * (by_slot * sizeof(T))); }
  };

  // to[i] = function(from[i]...) for the first `count` of type T.
  template <class T, class Function, class... From>
  static SH_INLINE void map(Value to, int64_t count, Function function, From... from) {
    for (int64_t i = 0; i < count; i++) {
      const auto result = function(from.template at<T>(i)...);
      store(to.data + i * sizeof result, result);
    }
  }

  void run(size_t number) {
    const Instruction& x = formula->instructions[number];
    const Value to = values[number];
    const Value a = values[x.operands[0]], b = values[x.operands[1]], c = values[x.operands[2]];
    const int64_t count = x.by_slot ? padded_slots : kLanes;
    const int64_t vectors = count / kLanes;  // of floats
    const auto floats = [&](auto f, auto... from) { map<Floats>(to, vectors, f, from...); };
    const auto longs = [&](auto f, auto... from) { map<Longs>(to, 2 * vectors, f, from...); };
    const auto either = [&](auto f, auto... from) {
      x.is_float ? floats(f, from...) : longs(f, from...);
    };
    const auto wrapping = [&](auto f) {
      x.is_float ? floats(f, a, b) : map<Bits64>(to, 2 * vectors, f, a, b);
    };
    const auto one_by_one = [&](auto f) { map<int64_t>(to, count, f, a, b); };
    const auto fill = [&](int64_t n) { longs([=] { return Longs{} + n; }); };

    switch (x.op) {
      case Op::kScore: return;
      case Op::kQuery: return fill(query);
      case Op::kHead: return fill(head);
      case Op::kKey: return void(std::copy_n(keys, count, reinterpret_cast<int64_t*>(to.data)));
      case Op::kNumber: return x.is_float ? store(to.data, splat(x.real)) : fill(x.integer);
      case Op::kToFloat: return to_float(to, count, a);
      case Op::kToInteger: return map<float>(to, count, [](float p) { return int64_t(p != 0); }, a);
      case Op::kRoundToFloat16: return floats([](Floats p) { return round_to_float16(p); }, a);
      case Op::kRoundToBfloat16: return floats([](Floats p) { return round_to_bfloat16(p); }, a);
      case Op::kAdd: return wrapping([](auto p, auto q) { return p + q; });
      case Op::kSub: return wrapping([](auto p, auto q) { return p - q; });
      case Op::kMul: return wrapping([](auto p, auto q) { return p * q; });
      case Op::kMinimum: return either(minimum, a, b);
      case Op::kMaximum: return either(maximum, a, b);
      case Op::kEqual: return either([](auto p, auto q) { return one_if(p == q, p); }, a, b);
      case Op::kLess: return either([](auto p, auto q) { return one_if(p < q, p); }, a, b);
      case Op::kLessOrEqual: return either([](auto p, auto q) { return one_if(p <= q, p); }, a, b);
      case Op::kWhere: return either(where, a, b, c);
      case Op::kDiv: return floats([](Floats p, Floats q) { return p / q; }, a, b);
      case Op::kTanh: return floats([](Floats p) { return tanh_of(p); }, a);
      case Op::kFloorDivide: return one_by_one(floor_divide);
      case Op::kRemainder: return one_by_one(remainder);
      case Op::kAnd: return longs([](Longs p, Longs q) { return p & q; }, a, b);
      case Op::kOr: return longs([](Longs p, Longs q) { return p | q; }, a, b);
      case Op::kXor: return longs([](Longs p, Longs q) { return p ^ q; }, a, b);
      case Op::kInside: return one_by_one(inside);
      case Op::kLookUp: return look_up(formula->tables[x.integer], to, count, a, b);
    }
  }

  // As in torch, a NaN wins.
  static constexpr auto minimum = [](auto p, auto q) { return ((p < q) | (p != p)) ? p : q; };
  static constexpr auto maximum = [](auto p, auto q) { return ((p > q) | (p != p)) ? p : q; };
  static constexpr auto where = [](auto truth, auto p, auto q) { return truth != 0 ? p : q; };

  template <class Mask, class V>
  static SH_INLINE V one_if(Mask holds, V) { return holds ? V{} + 1 : V{}; }

  // Few processors convert vectors of int64, so their low halves stand in unless one is too large.
  static void to_float(Value to, int64_t count, Value from) {
    constexpr uint64_t kHalfRange = uint64_t(1) << 31;
    Bits64 lifted{};
    for (int64_t i = 0; i < count / kLanes; i++) {
      const Bits64 first = from.at<Bits64>(2 * i), second = from.at<Bits64>(2 * i + 1);
      lifted |= (first + kHalfRange) | (second + kHalfRange);
      const Ints low = Ints(shuffle<Alternate<0>>(Floats(first), Floats(second)));
      store(to.data + i * sizeof(Floats), to_floats(low));
    }
    for (int lane = 0; lane < kLanes / 2; lane++)
      if (lifted[lane] >> 32)
        return map<int64_t>(to, count, [](int64_t p) { return float(p); }, from);
  }

  static SH_INLINE Floats round_to_bfloat16(Floats x) {
    const Bits32 bits = Bits32(x);
    return x == x ? Floats((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000) : x;
  }

  // Adding 2^13 times the leading bit leaves a magnitude the 11 bits that a float16 has.
  static SH_INLINE Floats round_to_float16(Floats x) {
    constexpr float kSmallestNormal = 0x1p-14f, kOverflows = 65520;
    const Floats size = magnitude(x), leading = Floats(Ints(x) & Ints(splat(INFINITY)));
    const Floats lift = larger(leading, splat(kSmallestNormal)) * 0x1p13f;
    const Floats rounded = size >= kOverflows ? splat(INFINITY) : size + lift - lift;
    return Floats(Ints(rounded) | (Ints(x) & INT32_MIN));
  }

  // The processor would trap on a division by 0, which a hidden key may ask for, and on one by -1.
  static int64_t floor_divide(int64_t x, int64_t y) {
    if (y == 0 || y == -1) return uint64_t(x) * y;
    return x / y - (x % y != 0 && (x < 0) != (y < 0));
  }

  static int64_t remainder(int64_t x, int64_t y) { return x - uint64_t(y) * floor_divide(x, y); }

  static int64_t inside(int64_t index, int64_t size) {
    if (uint64_t(index) < uint64_t(size)) [[likely]] return index;
    return index < 0 ? std::max<int64_t>(index + size, 0) : size - 1;
  }

  static void look_up(const Table& table, Value to, int64_t count, Value start, Value index) {
    const int64_t size = table.sizes.back();
    const auto read = [&]<class T>(const T* data, auto widen) {
      const auto element = [=](int64_t row, int64_t i) {
        return widen(data[row + inside(i, size)]);
      };
      if (start.by_slot) return map<int64_t>(to, count, element, start, index);
      const int64_t row = start.at<int64_t>(0);
      for (int64_t first = 0; first < count; first += kLanes)  // the usual case, as in MPT's ALiBi
        SH_UNROLLED for (int lane = 0; lane < kLanes; lane++) {
          const auto value = element(row, load<int64_t>(index.data + (first + lane) * sizeof size));
          store(to.data + (first + lane) * sizeof value, value);
        }
    };
    const auto* halves = static_cast<const uint16_t*>(table.data);
    switch (table.type) {
      case Table::kFloat32:
        return read(static_cast<const float*>(table.data), [](float x) { return x; });
      case Table::kBfloat16: return read(halves, [](uint32_t x) { return x << 16; });
      case Table::kFloat16:
        return read(halves, [](uint16_t x) {
          const uint16_t alone[kLanes] = {x};
          return from_float16(alone)[0];
        });
      case Table::kInt64:
        return read(static_cast<const int64_t*>(table.data), [](int64_t x) { return x; });
      case Table::kBool:
        return read(static_cast<const uint8_t*>(table.data), [](int64_t x) { return x; });
    }
  }

  const Formula* const formula;
  std::vector<Value> values;  // of each instruction
  const int32_t* keys;
  int64_t padded_slots, query, head;
};

}  // namespace sh
