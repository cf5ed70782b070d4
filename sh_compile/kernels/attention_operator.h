// The operator `fused_attention`, whose operands `operands.py` explains.
#pragma once

#include <memory>
#include <string>

#include "attention.h"
#include "tensors.h"

namespace sh {

// Runs of keys or values [B, H, S_i, stored width], which must all be equally wide.
inline std::vector<Slots> runs_of(
    Tensors& runs, OptionalTensors& scales, int64_t bits, int64_t B, int64_t H) {
  const bool has_scales = scales && scales->size() == runs.size();
  STD_TORCH_CHECK(!runs.empty() && (!bits || has_scales), "wrong runs of slots");
  const int64_t stored = runs[0].size(3);
  STD_TORCH_CHECK(stored, "a slot needs numbers");
  std::vector<Slots> slots;
  for (size_t run = 0; run < runs.size(); run++) {
    const int64_t n = runs[run].size(2);
    slots.push_back(
        bits ? quantized_slots(runs[run], (*scales)[run], bits, {B, H, n, stored}, {B, H, n, 1})
             : float_slots(runs[run], {B, H, n, stored}));
  }
  return slots;
}

inline std::vector<Table> tables_of(OptionalTensors& tensors) {
  constexpr Type kTypes[] = {Type::Float, Type::Half, Type::BFloat16, Type::Long, Type::Bool};
  std::vector<Table> tables;
  if (!tensors) return tables;
  for (Tensor& x : *tensors) {
    const Type* type = std::find(std::begin(kTypes), std::end(kTypes), x.scalar_type());
    STD_TORCH_CHECK(type != std::end(kTypes) && x.numel(), "a table has the wrong type or shape");
    if (!x.is_contiguous()) x = torch::stable::contiguous(x);
    const auto sizes = x.sizes();
    const auto kind = Table::Type(type - kTypes);
    tables.push_back({kind, x.const_data_ptr(), {sizes.begin(), sizes.end()}});
  }
  return tables;
}

inline std::tuple<Tensor, Tensor, Tensor> fused_attention(
    Tensor query, Tensor query_positions, Tensors keys, Tensors values, OptionalTensors key_scales,
    OptionalTensors value_scales, Optional residuals, Optional outliers, Optional basis,
    Tensor key_positions, Optional bias, OptionalTensors tables, Optional tally, Optional weights,
    Optional fade, StringHandle score_text, double scale, OptionalInt bits, OptionalInt window,
    OptionalInt span, bool below_uniform, bool rotated) {
  const std::string score = take_text(score_text);
  const int64_t B = query_positions.size(0), T = query_positions.size(1);
  const int64_t H = keys.empty() ? 0 : keys[0].size(1), S = key_positions.size(2);
  STD_TORCH_CHECK(H && S && query.size(1) >= H, "a head needs slots and queries");
  const int64_t G = query.size(1) / H, C = tally ? tally->size(3) : 0;
  Attention a{B, T, H, G, S};
  a.keys = runs_of(keys, key_scales, bits.value_or(0), B, H);
  a.values = runs_of(values, value_scales, bits.value_or(0), B, H);
  STD_TORCH_CHECK(a.has_all_slots(), "an operand has the wrong type or shape");
  const int64_t D = a.key_width();
  a.query = float_slots(query, {B * T, H * G, D});
  a.query_positions = numbers<int64_t>(query_positions, Type::Long, {B, T});
  a.shares_positions = key_positions.size(1) == 1;
  a.key_positions = numbers<int32_t>(key_positions, Type::Int, {B, a.shares_positions ? 1 : H, S});
  a.bias = floats(bias, {B, H, S});
  a.scale = scale;
  a.rotated = rotated;
  a.window = window.value_or(0);
  a.span = span.value_or(0);
  std::optional<Formula> formula;
  if (score != "score") a.formula = &formula.emplace(score, tables_of(tables));
  if (residuals) {
    a.recent = residuals->size(2) - T;
    STD_TORCH_CHECK(a.recent >= 0, "wrong residuals");
    a.residuals = float_slots(*residuals, {B, H, a.recent + T, D});
  }
  a.apart = outliers && basis ? basis->size(1) : 0;
  a.outliers = floats(outliers, {B, H, S, a.apart});
  a.basis = floats(basis, {H, a.apart, D});
  STD_TORCH_CHECK(!tally == !weights, "a tally needs weights");
  a.counters = C;
  a.weights = floats(weights, {B, C, T});
  a.below_uniform = below_uniform;
  const float *old = floats(tally, {B, H, S, C}), *fades = floats(fade, {B, 1, 1, 1});

  const auto output = result({B * T, H * G, a.value_width()});
  const auto counted = result({B, H, S, C});
  const auto log_sum = result({B * T, H * G});
  const std::unique_ptr<float[]> votes(new float[a.tasks() * a.votes_of_a_task()]);
  a.output = output.second;
  a.log_sum = log_sum.second;
  a.votes = votes.get();
  in_turns(a.tasks(), S * D, [&](auto next) { visit_heads(a, next); });
  in_parallel(B * H, S * C * a.tiles(), [&](int64_t head, int64_t end) {
    for (; head < end; head++) {
      const int64_t at = head * S * C;
      count_votes(a, head, old + at, fades ? fades[head / H] : 1, counted.second + at);
    }
  });
  return {output.first, counted.first, log_sum.first};
}

}  // namespace sh
