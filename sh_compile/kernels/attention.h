// Budgeted attention and the votes for its slots, in one visit to a head. `operands.py` defines the
// result, and `ops/attention.py` the letters for sizes.
//
// A task is a tile of one head's queries. It scores all slots, takes each query's softmax and
// votes, and mixes the values.
#pragma once

#include <cmath>
#include <vector>

#include "float_products.h"
#include "hadamard.h"
#include "pair_products.h"
#include "score_function.h"

namespace sh {

struct Attention {
  int64_t rows, tokens, heads, group, slots;
  Slots query;                      // [B, T, H, G, D]
  const int64_t* query_positions;   // [B, T]
  std::vector<Slots> keys, values;  // runs of slots, which are read as if joined
  const int32_t* key_positions;     // [B, H, S], or [B, 1, S] if `shares_positions`
  bool shares_positions;
  const float* bias;  // [B, H, S], or null
  float scale;
  bool rotated;            // whether to rotate the queries, and the output back
  const Formula* formula;  // null if the scores stay as they are
  int64_t window, span;    // 0 if there is none

  Slots residuals;  // [B, H, recent + T, D], if `recent`
  int64_t recent;
  const float *outliers, *basis;  // [B, H, S, apart] and [H, apart, D]
  int64_t apart;

  const float* weights;  // [B, C, T]
  int64_t counters;
  bool below_uniform;

  float* output;   // [B, T, H, G, Dv]
  float* log_sum;  // [B, T, H, G]
  float* votes;    // [tasks, C, padded S]

  static constexpr int64_t kMostQueries = 48;

  // The queries of a task. Votes below uniform are those of a token's whole group.
  int64_t tile() const {
    const int64_t most = below_uniform ? parts(kMostQueries, group) * group : kMostQueries;
    return std::clamp<int64_t>(tokens * group, 1, most);
  }
  int64_t tiles() const { return parts(tokens * group, tile()); }  // of each head
  int64_t tasks() const { return rows * heads * tiles(); }
  int64_t votes_of_a_task() const { return counters * padded(slots); }
  int64_t key_width() const { return keys[0].width; }
  int64_t value_width() const { return values[0].width; }

  bool has_all_slots() const {
    const auto size = [](const std::vector<Slots>& runs) {
      int64_t sum = 0;
      for (const Slots& run : runs) sum += run.of_a_head;
      return sum;
    };
    return size(keys) == slots && size(values) == slots;
  }
};

// One thread's memory, and its work on the tasks that it takes.
template <class Products>
class Visitor {
 public:
  explicit Visitor(const Attention& a)
      : a(a),
        products(scratch, a.tile(), a.keys[0], a.values[0]),
        score_function(scratch, a.formula, a.slots),
        queries(scratch.zeros(a.tile(), a.key_width())),
        scores(scratch.uninitialized(a.tile(), a.slots + kLanes)),
        mixed(scratch.uninitialized(a.tile(), a.value_width())),
        along_basis(scratch.uninitialized(a.apart ? a.tile() : 0, a.apart)),
        turned_outliers(scratch.zeros(a.apart, a.slots)),
        residual(scratch.zeros(1, a.key_width())),
        positions(scratch.row<int32_t>(a.slots)),
        bias(scratch.row(a.slots)),
        group_sum(scratch.row(a.slots)),
        shares(scratch.row(a.tile())) {}

  void run(int64_t task) {
    begin(task);
    products.take_queries(queries, count);
    each_block(a.keys, [&](const SlotBlock& block, int64_t slot) {
      products.score(block, scores.from(0, slot));
    });
    if (a.apart) add_outliers();
    if (a.recent) add_residuals();

    const Matrix votes{a.votes + task * a.votes_of_a_task(), padded(a.slots)};
    std::fill_n(votes.data, a.votes_of_a_task(), 0.f);
    if (a.formula) score_function.take_keys(positions, end);
    for (int64_t q = 0; q < count; q++) {
      if (a.formula) apply_formula(q);
      soften(q);
      a.below_uniform ? vote_below_uniform(q, votes) : vote(q, votes);
    }

    std::fill_n(mixed.data, count * mixed.stride, 0.f);
    each_block(a.values, [&](const SlotBlock& block, int64_t slot) {
      products.mix(block, scores.from(0, slot), mixed);
    });
    write_output();
  }

 private:
  static constexpr float kHidden = -1e30f;

  int64_t token(int64_t query) const { return (first + query) / a.group; }
  int64_t member(int64_t query) const { return (first + query) % a.group; }  // of its group
  int64_t query_head(int64_t query) const { return head % a.heads * a.group + member(query); }

  // In `query`, `output` and `log_sum`.
  int64_t place(int64_t query) const {
    return (row * a.tokens + token(query)) * a.heads * a.group + query_head(query);
  }

  // A query sees the positions from `earliest` up to its own.
  int32_t position(int64_t query) const { return a.query_positions[row * a.tokens + token(query)]; }
  int32_t earliest(int64_t query) const {
    const int64_t own = position(query);
    const int64_t in_window = a.window ? own - a.window + 1 : INT32_MIN;
    return std::max<int64_t>(in_window, a.span ? own - own % a.span : INT32_MIN);
  }

  void begin(int64_t task) {
    head = task / a.tiles();
    row = head / a.heads;
    first = task % a.tiles() * a.tile();
    count = std::min(a.tile(), a.tokens * a.group - first);
    oldest_seen = INT32_MAX;
    newest_seen = INT32_MIN;
    for (int64_t q = 0; q < count; q++) {
      oldest_seen = std::min(oldest_seen, earliest(q));
      newest_seen = std::max(newest_seen, position(q));
      a.query.copy(place(q), 1, queries.from(q));
      if (a.rotated) rotate(queries[q], a.key_width(), a.scale);
      else for (int64_t d = 0; d < a.key_width(); d++) queries[q][d] *= a.scale;
    }

    const int32_t* given = a.key_positions + (a.shares_positions ? row : head) * a.slots;
    for (end = a.slots; end > 1 && given[end - 1] > newest_seen;) end--;
    std::fill(std::copy_n(given, end, positions), positions + padded(end), INT32_MAX);
    float* const unbiased = a.bias ? std::copy_n(a.bias + head * a.slots, end, bias) : bias;
    std::fill(unbiased, bias + padded(end), 0.f);
  }

  // Calls `work(block, the number of its first slot)` in order. Each block is cut down to the slots
  // from the first that some query sees to the last.
  template <class Work>
  void each_block(const std::vector<Slots>& runs, Work work) const {
    const auto is_seen = [&](int64_t slot) {
      return oldest_seen <= positions[slot] && positions[slot] <= newest_seen;
    };
    int64_t start = 0;
    for (const Slots& run : runs) {
      const int64_t stop = std::min(start + run.of_a_head, end);
      for (int64_t block = start; block < stop; block += kBlockSlots) {
        int64_t from = block, to = std::min(block + kBlockSlots, stop);
        while (from < to && !is_seen(from)) from++;
        while (from < to && !is_seen(to - 1)) to--;
        if (from < to) work({run, head * run.of_a_head + from - start, to - from}, from);
      }
      start += run.of_a_head;
    }
  }

  static float dot(const float* x, const float* y, int64_t width) {
    Floats sum{};
    for (int64_t d = 0; d < width; d += kLanes)
      sum += load_first<Floats>(x + d, width - d) * load_first<Floats>(y + d, width - d);
    return across(sum, add)[0];
  }

  void add_outliers() {
    const int64_t width = a.key_width();
    const float* outliers = a.outliers + head * a.slots * a.apart;
    for (int64_t n = 0; n < a.apart; n++) {
      const float* direction = a.basis + (head % a.heads * a.apart + n) * width;
      for (int64_t q = 0; q < count; q++) along_basis[q][n] = dot(queries[q], direction, width);
      for (int64_t s = 0; s < end; s++) turned_outliers[n][s] = outliers[s * a.apart + n];
    }
    multiply(by_rows(along_basis), turned_outliers, scores, count, a.apart, end, Into::kSum);
  }

  // A query gets back the quantization errors of its own newest keys.
  void add_residuals() {
    const int64_t oldest = a.query_positions[row * a.tokens] - a.recent;
    const int64_t kept = a.recent + a.tokens, first_token = token(0);
    for (int64_t slot = 0; slot < end; slot++) {
      const int64_t age = positions[slot] - oldest;
      if (age <= first_token || age >= kept) continue;
      a.residuals.copy(head * kept + age, 1, residual);
      const int64_t from = std::max<int64_t>((age - a.recent) * a.group - first, 0);
      for (int64_t q = from; q < std::min(age * a.group - first, count); q++)
        scores[q][slot] += dot(queries[q], residual[0], a.key_width());
    }
  }

  void apply_formula(int64_t q) { score_function.apply(scores[q], position(q), query_head(q)); }

  // Leaves e^(score - the query's highest) in `scores`, and 1 / their sum in `shares`.
  void soften(int64_t q) {
    float* const own = scores[q];
    const int32_t* const at = positions;
    const float* const biases = bias;
    const int32_t from = earliest(q), to = position(q);
    const int64_t slots = end;
    Floats top = splat(kHidden), sum{};
    for (int64_t s = 0; s < slots; s += kLanes) {
      const Ints key = load<Ints>(at + s);
      const Ints is_hidden = (key > to) | (key < from);
      const Floats x = is_hidden ? splat(kHidden) : load(own + s) + load(biases + s);
      store(own + s, x);
      top = larger(x, top);
    }
    top = across(top, greatest);
    for (int64_t s = 0; s < slots; s += kLanes) {
      const Floats p = exp_of(load(own + s) - top);
      store(own + s, p);
      sum += p;
    }
    store(own + padded(slots), Floats{});  // which a block that starts between lanes reads
    // The sum is at least 1, unless a formula has hidden every key behind -inf.
    const float total = std::max(across(sum, add)[0], 1.f);
    shares[q] = 1 / total;
    a.log_sum[place(q)] = top[0] + std::log(total);
  }

  float weight(int64_t counter, int64_t query) const {
    return a.weights[(row * a.counters + counter) * a.tokens + token(query)];
  }

  void add_scaled(float* to, const float* x, float factor) const {
    for (int64_t s = 0, slots = end; s < slots; s += kLanes)
      store(to + s, load(to + s) + load(x + s) * factor);
  }

  void vote(int64_t q, Matrix votes) const {
    for (int64_t c = 0; c < a.counters; c++)
      add_scaled(votes[c], scores[q], weight(c, q) * shares[q] / a.group);
  }

  // A token votes once, after the last query of its group, for each slot that is written by then.
  void vote_below_uniform(int64_t q, Matrix votes) const {
    float* const sums = group_sum;
    if (member(q) == 0) std::fill_n(sums, padded(end), 0.f);
    add_scaled(sums, scores[q], shares[q]);
    if (member(q) < a.group - 1) return;
    const int32_t own = position(q);
    const float uniform = a.group / (own + 1.0);
    for (int64_t s = 0, slots = end; s < slots; s += kLanes) {
      const Ints is_below = (load(sums + s) < uniform) & (load<Ints>(positions + s) <= own);
      store(sums + s, is_below & Ints(splat(1)));
    }
    for (int64_t c = 0; c < a.counters; c++)
      if (weight(c, q) != 0) add_scaled(votes[c], sums, weight(c, q));
  }

  void write_output() const {
    const int64_t width = a.value_width();
    for (int64_t q = 0; q < count; q++) {
      float* output = a.output + place(q) * width;
      for (int64_t d = 0; d < width; d += kLanes)
        store_first(output + d, load(mixed[q] + d) * shares[q], width - d);
      if (a.rotated) rotate(output, width);
    }
  }

  const Attention& a;
  Scratch scratch;
  Products products;
  ScoreFunction score_function;
  const Matrix queries, scores, mixed;        // each with a row for a query
  const Matrix along_basis, turned_outliers;  // [query, apart] and [apart, slot]
  const Matrix residual;
  int32_t* const positions;             // the head's own, padded to whole lanes
  float *const bias, *const group_sum;  // likewise
  float* const shares;

  // Of the present task. `head` counts on through the rows. No query sees a slot from `end` on.
  int64_t row, head, first, count, end;
  int32_t oldest_seen, newest_seen;  // the positions that some query sees
};

// Runs the tasks whose numbers `next()` gives, until one is past the last.
template <class Next>
void visit_heads(const Attention& a, Next next) {
  const auto visit = [&](auto&& visitor) {
    for (int64_t task; (task = next()) < a.tasks();) visitor.run(task);
  };
  if constexpr (kHasDotPairs)
    if (a.keys[0].scales) return visit(Visitor<PairProducts>(a));
  visit(Visitor<FloatProducts>(a));
}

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
