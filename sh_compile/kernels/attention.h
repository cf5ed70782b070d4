// Budgeted attention and the votes for its slots, in one visit to a head. `ops/attention.py` and
// `ops/importance.py` define the result and the letters for sizes.
//
// A task is up to kTile queries of one head. The scores of a few queries lie with slots in the
// lanes, and those of many with queries in the lanes, so that neither needs keys transposed.
#pragma once

#include <vector>

#include "slots.h"

namespace sh {

struct Attention {
  int64_t rows, tokens, heads, group, slots;
  const float* query;              // [B, T, H, G, D]
  const int64_t* query_positions;  // [B, T]
  Slots keys, values;
  const int32_t* key_positions;  // [B, H, S]
  const float* bias;             // [B, H, S], or null
  float scale;
  int64_t window, span;  // 0 if there is none

  Slots residuals;  // [B, H, recent + T, D], if `recent`
  int64_t recent;
  const float *outliers, *basis;  // [B, H, S, apart] and [H, apart, D]
  int64_t apart;

  const float* weights;  // [B, C, T]
  int64_t counters;

  float* output;  // [B, T, H, G, Dv]
  float* votes;   // [tasks, C, padded S]

  static constexpr int64_t kTile = kLanes * kRegisters / 8;
  int64_t tiles() const { return parts(tokens * group, kTile); }  // of each head
  int64_t tasks() const { return rows * heads * tiles(); }
  int64_t votes_of_a_task() const { return counters * padded(slots); }
};

// One thread's memory, and its work on the tasks that it takes.
class Visitor {
 public:
  explicit Visitor(const Attention& a)
      : a(a), few(a.tokens * a.group < 3 * kLanes / 4),
        most(few ? a.tokens * a.group : Attention::kTile) {
    const int64_t width = padded(a.keys.width), value_width = padded(a.values.width);
    const int64_t lanes = padded(most), slots = padded(a.slots);
    struct { Matrix& matrix; int64_t rows, stride; } plan[] = {
        {queries, lanes, width},      {turned, few ? 0 : width, lanes},
        {some_keys, kBlock, width},   {some_values, kBlock, value_width},
        {mixed, most, value_width},   {weights, a.counters, lanes},
        {scores, few ? most : slots, few ? slots : lanes}};
    int64_t total = kLanes;
    for (auto& part : plan) total += part.rows * part.stride;
    memory.resize(total);
    float* next = memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) / 4 % kLanes;
    for (auto& part : plan) part.matrix = {next, part.stride}, next += part.rows * part.stride;
    by_query = few ? Strided{scores.data, slots, 1} : Strided{scores.data, 1, lanes};
  }

  void run(int64_t task) {
    begin(task);
    for (int64_t slot = 0; slot < end; slot += kBlock) score(slot, std::min(kBlock, end - slot));
    if (a.recent) add_residuals();
    few ? soften_few() : soften_many();
    mix();
    vote({a.votes + task * a.votes_of_a_task(), padded(a.slots)});
  }

 private:
  static constexpr int64_t kBlock = 48;  // slots that are converted at a time, and stay in L1
  static constexpr float kHidden = -1e30f;

  int64_t token(int64_t query) const { return (first + query) / a.group; }

  // In `query` and `output`.
  int64_t place(int64_t query) const {
    const int64_t member = (first + query) % a.group;
    return ((row * a.tokens + token(query)) * a.heads + head % a.heads) * a.group + member;
  }

  void begin(int64_t task) {
    head = task / a.tiles(), row = head / a.heads, base = head * a.slots;
    first = task % a.tiles() * Attention::kTile;
    count = std::min(most, a.tokens * a.group - first);
    for (int64_t q = 0; q < count; q++) {
      const int64_t at = a.query_positions[row * a.tokens + token(q)];
      latest[q] = at;
      earliest[q] = std::max(
          a.window ? at - a.window + 1 : INT32_MIN, a.span ? at - at % a.span : INT32_MIN);
      const float* given = a.query + place(q) * a.keys.width;
      for (int64_t d = 0; d < a.keys.width; d++) queries[q][d] = given[d] * a.scale;
      if (!few)
        for (int64_t d = 0; d < a.keys.width; d++) turned[d][q] = queries[q][d];
    }
    const int32_t last = *std::max_element(latest, latest + count);
    for (end = a.slots; end > 1 && a.key_positions[base + end - 1] > last;) end--;
  }

  Matrix read_keys(int64_t slot, int64_t some) {
    const Matrix keys = a.keys.read(base + slot, some, some_keys);
    for (int64_t n = 0; n < a.apart; n++) {  // only quantized keys have outliers, so `keys` is the buffer
      const float* direction = a.basis + (head % a.heads * a.apart + n) * a.keys.width;
      for (int64_t i = 0; i < some; i++) {
        const float amount = a.outliers[(base + slot + i) * a.apart + n];
        for (int64_t d = 0; d < a.keys.width; d++) keys[i][d] += amount * direction[d];
      }
    }
    return keys;
  }

  void score(int64_t slot, int64_t some) {
    const Matrix keys = read_keys(slot, some);
    if (!few) {
      const Strided each{keys.data, keys.stride, 1};
      return multiply(each, turned, scores.from(slot), some, a.keys.width, count, Into::kEmpty);
    }
    for (int64_t i = 0; i < some; i += kLanes)
      for (int64_t q = 0; q < count; q++)
        store(scores[q] + slot + i, dots(queries[q], keys.from(i), a.keys.width));
  }

  // A query gets back the quantization errors of its own newest keys.
  void add_residuals() {
    const int64_t oldest = a.query_positions[row * a.tokens] - a.recent;
    const int64_t kept = a.recent + a.tokens;
    for (int64_t slot = 0; slot < end; slot++) {
      const int64_t age = a.key_positions[base + slot] - oldest;
      if (age <= token(0) || age >= kept) continue;
      a.residuals.copy(head * kept + age, 1, some_keys);
      const int64_t from = std::max<int64_t>((age - a.recent) * a.group - first, 0);
      for (int64_t q = from; q < std::min(age * a.group - first, count); q++) {
        Floats sum{};
        for (int64_t d = 0; d < a.keys.width; d += kLanes)
          sum += load(queries[q] + d) * load(some_keys[0] + d);
        by_query(q, slot) += across(sum, add)[0];
      }
    }
  }

  // Each leaves e^(score - the query's highest) in `scores`, and 1 / their sum in `shares`.
  void soften_few() {
    for (int64_t q = 0; q < count; q++) {
      float* own = scores[q];
      Floats top = splat(kHidden), sum{};
      std::fill(own + end, own + padded(end), 2 * kHidden);
      for (int64_t s = 0; s < end; s += kLanes) {
        const Ints at = load_first<Ints>(a.key_positions + base + s, end - s);
        const Floats bias = a.bias ? load_first<Floats>(a.bias + base + s, end - s) : Floats{};
        const Floats x = masked(load(own + s) + bias, (at <= latest[q]) & (at >= earliest[q]));
        store(own + s, x), top = larger(x, top);
      }
      top = across(top, greatest);
      for (int64_t s = 0; s < end; s += kLanes) {
        const Floats p = exp_of(load(own + s) - top);
        store(own + s, p), sum += p;
      }
      shares[q] = 1 / across(sum, add)[0];
    }
  }

  void soften_many() {
    in_pieces<kRegisters / 8>(0, parts(count, kLanes), [&](int64_t vector, auto vectors) {
      const int64_t q = vector * kLanes, slots = end;
      const Matrix own = scores.from(0, q);
      const int32_t* positions = a.key_positions + base;
      const float* biases = a.bias ? a.bias + base : nullptr;
      constexpr int kVectors = vectors();
      Floats top[kVectors], sum[kVectors] = {};
      Ints from[kVectors], to[kVectors];
      SH_UNROLLED for (int j = 0; j < kVectors; j++) {
        from[j] = load<Ints>(earliest + q + j * kLanes);
        to[j] = load<Ints>(latest + q + j * kLanes);
        top[j] = splat(kHidden);
      }
      for (int64_t s = 0; s < slots; s++) {
        const int32_t at = positions[s];
        const float bias = biases ? biases[s] : 0;
        SH_UNROLLED for (int j = 0; j < kVectors; j++) {
          const Ints visible = (at <= to[j]) & (at >= from[j]);
          const Floats x = masked(load(own[s] + j * kLanes) + bias, visible);
          store(own[s] + j * kLanes, x), top[j] = larger(x, top[j]);
        }
      }
      for (int64_t s = 0; s < slots; s++)
        SH_UNROLLED for (int j = 0; j < kVectors; j++) {
          const Floats p = exp_of(load(own[s] + j * kLanes) - top[j]);
          store(own[s] + j * kLanes, p), sum[j] += p;
        }
      SH_UNROLLED for (int j = 0; j < kVectors; j++) store(shares + q + j * kLanes, 1 / sum[j]);
    });
  }

  static SH_INLINE Floats masked(Floats x, Ints visible) { return visible ? x : splat(kHidden); }

  void mix() {
    const int64_t width = a.values.width;
    for (int64_t slot = 0; slot < end; slot += kBlock) {
      const int64_t some = std::min(kBlock, end - slot);
      const Matrix values = a.values.read(base + slot, some, some_values);
      const Into into = slot ? Into::kSum : Into::kEmpty;
      multiply(by_query.from(0, slot), values, mixed, count, some, width, into);
    }
    for (int64_t q = 0; q < count; q++) {
      float* output = a.output + place(q) * width;
      for (int64_t d = 0; d < width; d += kLanes)
        store_first(output + d, load(mixed[q] + d) * shares[q], width - d);
    }
  }

  void vote(Matrix votes) {
    for (int64_t c = 0; c < a.counters; c++) {
      const float* given = a.weights + (row * a.counters + c) * a.tokens;
      for (int64_t q = 0; q < padded(count); q++)
        weights[c][q] = q < count ? given[token(q)] * shares[q] / a.group : 0;
    }
    if (few) {
      const Strided each{weights.data, weights.stride, 1};
      multiply(each, scores, votes, a.counters, count, end, Into::kEmpty);
    } else {
      for (int64_t s = 0; count % kLanes && s < end; s++)  // these lanes hold what is not ours
        std::fill(scores[s] + count, scores[s] + padded(count), 0.f);
      for (int64_t s = 0; s < end; s += kLanes)
        for (int64_t c = 0; c < a.counters; c++)
          store(votes[c] + s, dots(weights[c], scores.from(s), count));
    }
    for (int64_t c = 0; c < a.counters; c++) std::fill(votes[c] + end, votes[c] + a.slots, 0.f);
  }

  const Attention& a;
  const bool few;
  const int64_t most;  // queries in a task
  std::vector<float> memory;
  Matrix queries, turned, some_keys, some_values, mixed, weights, scores;
  Strided by_query;  // `scores` as [query, slot]

  // Of the present task. `head` counts on through the rows, and `base` is its first slot.
  int64_t row, head, base, first, count, end;  // no query sees a slot from `end` on
  int32_t earliest[Attention::kTile] = {}, latest[Attention::kTile] = {};  // that each may see
  float shares[Attention::kTile];
};

// One head's tally [S, C] after the step, from its tasks' votes.
inline void count_votes(
    const Attention& a, int64_t head, const float* old, float fade, float* now) {
  const int64_t slots = a.slots, counters = a.counters;
  for (int64_t i = 0; i < slots * counters; i++) now[i] = old[i] * fade;
  for (int64_t task = head * a.tiles(); task < (head + 1) * a.tiles(); task++)
    for (int64_t c = 0; c < counters; c++) {
      const float* votes = a.votes + task * a.votes_of_a_task() + c * padded(slots);
      for (int64_t s = 0; s < slots; s++) now[s * counters + c] += votes[s];
    }
}

}  // namespace sh
