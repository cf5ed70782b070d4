// The kernels as torch's operators: checks of the operands, memory for the results, and threads.
// `operators.py` declares them. torch's stable interface compiles in a fraction of ATen's time.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <atomic>
#include <memory>

#include "attention.h"
#include "encode.h"
#include "linear.h"
#include "nearest.h"
#include "streamed.h"

namespace sh {
namespace {

using torch::stable::Tensor;
using Optional = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using OptionalTensors = std::optional<Tensors>;
using OptionalInt = std::optional<int64_t>;
using Sizes = std::initializer_list<int64_t>;
using Type = torch::headeronly::ScalarType;

// The numbers of a tensor that must have this type and these sizes. It is made dense if need be.
template <class T>
const T* numbers(Tensor& x, Type type, Sizes sizes) {
  const auto given = x.sizes();
  const bool fits = std::equal(given.begin(), given.end(), sizes.begin(), sizes.end());
  STD_TORCH_CHECK(fits && x.scalar_type() == type, "an operand has the wrong type or shape");
  if (!x.is_contiguous()) x = torch::stable::contiguous(x);
  return static_cast<const T*>(x.const_data_ptr());
}

const float* floats(Tensor& x, Sizes sizes) { return numbers<float>(x, Type::Float, sizes); }
const float* floats(Optional& x, Sizes sizes) { return x ? floats(*x, sizes) : nullptr; }

// A dense result, of floats, bytes or int64.
template <class T = float>
std::pair<Tensor, T*> result(Sizes sizes) {
  const int32_t type = std::is_same_v<T, float>     ? aoti_torch_dtype_float32()
                       : std::is_same_v<T, uint8_t> ? aoti_torch_dtype_uint8()
                                                    : aoti_torch_dtype_int64();
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t d = sizes.size() - 1; d > 0; d--) strides[d - 1] = strides[d] * sizes.begin()[d];
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
      sizes.size(), sizes.begin(), strides.data(), type, aoti_torch_device_type_cpu(), 0, &handle));
  Tensor x(handle);
  return {x, static_cast<T*>(x.mutable_data_ptr())};
}

// Calls `work(first, end)` on torch's threads, if each then has enough to repay waking it.
template <class Work>
void in_parallel(int64_t count, int64_t cost_of_one, const Work& work) {
  torch::stable::parallel_for(0, count, parts(16384, std::max<int64_t>(cost_of_one, 1)), work);
}

// Calls `work(next)` on torch's threads, each of which takes a task whenever it is free: `next()`
// is the number of one, or `count` or more.
template <class Work>
void in_turns(int64_t count, int64_t cost_of_one, const Work& work) {
  std::atomic<int64_t> taken = 0;
  in_parallel(count, cost_of_one, [&](int64_t, int64_t) { work([&] { return taken++; }); });
}

// Vectors of a floating type, in a tensor of these sizes, of which the last is their width.
Slots float_slots(Tensor& x, Sizes sizes, int64_t of_a_head = 0) {
  const Type type = x.scalar_type();
  STD_TORCH_CHECK(
      type == Type::Float || type == Type::Half || type == Type::BFloat16, "unknown kind of slots");
  const int64_t width = sizes.end()[-1];
  return {
      .data = numbers<uint8_t>(x, type, sizes),
      .storage = type == Type::Float  ? Storage::kFloat32
                 : type == Type::Half ? Storage::kFloat16
                                      : Storage::kBfloat16,
      .of_a_head = of_a_head,
      .width = width,
      .bytes = width * int64_t(x.element_size())};
}

// Runs of keys or values [B, H, S_i, stored width], which must all be stored alike.
std::vector<Slots> runs_of(
    Tensors& runs, OptionalTensors& scales, int64_t bits, int64_t B, int64_t H) {
  STD_TORCH_CHECK(bits == 0 || bits == 4 || bits == 8, "unknown number of bits");
  const bool has_scales = scales && scales->size() == runs.size();
  STD_TORCH_CHECK(!runs.empty() && (!bits || has_scales), "wrong runs of slots");
  const int64_t stored = runs[0].size(3);
  STD_TORCH_CHECK(stored, "a slot needs numbers");
  std::vector<Slots> slots;
  for (size_t run = 0; run < runs.size(); run++) {
    const int64_t n = runs[run].size(2);
    if (!bits) {
      slots.push_back(float_slots(runs[run], {B, H, n, stored}, n));
      continue;
    }
    slots.push_back({
        .data = numbers<uint8_t>(runs[run], Type::Byte, {B, H, n, stored}),
        .storage = bits == 4 ? Storage::kFourBits : Storage::kEightBits,
        .of_a_head = n,
        .total = B * H * n,
        .width = stored * 8 / bits,
        .bytes = stored,
        .scales = numbers<uint16_t>((*scales)[run], Type::Half, {B, H, n, 1})});
  }
  return slots;
}

std::vector<Table> tables_of(OptionalTensors& tensors) {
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

std::tuple<Tensor, Tensor, Tensor> fused_attention(
    Tensor query, Tensor query_positions, Tensors keys, Tensors values, OptionalTensors key_scales,
    OptionalTensors value_scales, Optional residuals, Optional outliers, Optional basis,
    Tensor key_positions, Optional bias, OptionalTensors tables, Optional tally, Optional weights,
    Optional fade, std::string score, double scale, OptionalInt bits, OptionalInt window,
    OptionalInt span, bool below_uniform) {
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

template <int Bits>
Tensor multiply_quantized(Tensor& x, Tensor& packed, Tensor& scales, int64_t outputs) {
  const int64_t rows = x.size(0);
  Linear<Bits> w{x.size(1), outputs};
  const int64_t panels = w.panels(), blocks = w.blocks();
  w.packed = numbers<uint8_t>(packed, Type::Byte, {panels, blocks, Bits, kPanelOutputs, 4});
  w.scales = numbers<uint16_t>(scales, Type::Short, {panels, blocks, kPanelOutputs});
  const float* given = floats(x, {rows, w.inputs});

  const std::unique_ptr<InputBlock[]> inputs(new InputBlock[rows * blocks]);
  in_parallel(rows, w.inputs, [&](int64_t row, int64_t end) {
    for (; row < end; row++) w.quantize_row(given + row * w.inputs, &inputs[row * blocks]);
  });
  const auto y = result({rows, outputs});
  const int64_t band = padded(parts(200'000, w.inputs + 1), 6);  // rows that stay in L2
  const int64_t tasks = parts(rows, band) * panels, cost = std::min(rows, band) * w.inputs * 8;
  const auto run = [&](int64_t task) {
    const int64_t row = task / panels * band, some = std::min(band, rows - row);
    w.multiply(&inputs[row * blocks], some, task % panels, y.second + row * outputs);
  };
  if (rows <= 16) {  // memory sets the pace, and is fastest in one long run for each thread
    in_parallel(tasks, cost, [&](int64_t task, int64_t end) { while (task < end) run(task++); });
  } else {
    in_turns(tasks, cost, [&](auto next) { for (int64_t t; (t = next()) < tasks;) run(t); });
  }
  return y.first;
}

Tensor native_linear(Tensor x, Tensor packed, Tensor scales, int64_t outputs) {
  if (packed.size(2) == 4) return multiply_quantized<4>(x, packed, scales, outputs);
  return multiply_quantized<8>(x, packed, scales, outputs);
}

Tensor native_streamed(Tensor x, Tensor weight) {
  Streamed s{x.size(0), x.size(1), weight.size(0)};
  s.x = floats(x, {s.rows, s.inputs}), s.weights = floats(weight, {s.outputs, s.inputs});
  const auto y = result({s.rows, s.outputs});
  s.y = y.second;
  in_parallel(s.outputs, s.inputs, [&](int64_t first, int64_t end) { s.run(first, end); });
  return y.first;
}

Tensor native_rotate(Tensor vectors, Tensor matrix) {
  const int64_t rows = vectors.size(0), width = vectors.size(1);
  STD_TORCH_CHECK(width % kLanes == 0, "the width must fill whole vectors");
  const Strided x{const_cast<float*>(floats(vectors, {rows, width})), width, 1};
  const Matrix turn{const_cast<float*>(floats(matrix, {width, width})), width};
  const auto y = result({rows, width});
  in_parallel(rows, width * width / 16, [&](int64_t row, int64_t end) {
    const Matrix to{y.second + row * width, width};
    multiply(x.from(row), turn, to, end - row, width, width, Into::kEmpty);
  });
  return y.first;
}

std::tuple<Tensor, Tensor> native_encode(Tensor vectors, int64_t bits) {
  const int64_t rows = vectors.size(0), width = vectors.size(1), bytes = width * bits / 8;
  STD_TORCH_CHECK(bits == 8 || (bits == 4 && width % 2 == 0), "unknown number of bits");
  const float* x = floats(vectors, {rows, width});
  const auto packed = result<uint8_t>({rows, bytes});
  const auto scales = result({rows, 1});
  in_parallel(rows, 4 * width, [&](int64_t row, int64_t end) {
    for (std::vector<uint8_t> each(width); row < end; row++) {
      scales.second[row] = encode(x + row * width, width, bits, each.data());
      for (int64_t k = 0; bits == 4 && k < bytes; k++) each[k] += 16 * each[bytes + k];
      std::copy_n(each.data(), bytes, packed.second + row * bytes);
    }
  });
  return {packed.first, scales.first};
}

std::tuple<Tensor, Tensor> native_gaps(Tensor some, Tensor keys, Tensor norms, Tensor ends) {
  const int64_t heads = keys.size(0);
  Nearest n{some.size(1), keys.size(1), keys.size(2)};
  n.some = floats(some, {heads, n.count, n.width});
  n.keys = floats(keys, {heads, n.slots, n.width});
  n.norms = floats(norms, {heads, n.slots});
  n.ends = numbers<int64_t>(ends, Type::Long, {heads, n.count});
  const auto gaps = result({heads, n.count});
  const auto found = result<int64_t>({heads, n.count});
  n.gaps = gaps.second, n.found = found.second;
  in_parallel(heads * n.tiles(), n.slots * n.width, [&](int64_t task, int64_t end) {
    for (; task < end; task++) n.run(task);
  });
  return {gaps.first, found.first};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sh_compile, CPU, library) {
  library.impl("fused_attention", TORCH_BOX(&fused_attention));
  library.impl("native_encode", TORCH_BOX(&native_encode));
  library.impl("native_gaps", TORCH_BOX(&native_gaps));
  library.impl("native_linear", TORCH_BOX(&native_linear));
  library.impl("native_rotate", TORCH_BOX(&native_rotate));
  library.impl("native_streamed", TORCH_BOX(&native_streamed));
}

}  // namespace sh
