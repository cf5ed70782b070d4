// Registers the kernels as torch's operators, which `operators.py` declares. Those of the matmuls
// are here.
#include <torch/csrc/stable/library.h>

#include <memory>

#include "attention_operator.h"
#include "cache_operators.h"
#include "linear.h"
#include "streamed.h"

namespace sh {
namespace {

template <int Bits>
Tensor multiply_quantized(Tensor& x, Tensor& packed, Tensor& scales, int64_t outputs) {
  const int64_t rows = x.size(0);
  Linear<Bits> w{x.size(1), outputs};
  const int64_t panels = w.panels(), blocks = w.blocks();
  w.packed = numbers<uint8_t>(packed, Type::Byte, {panels, blocks, Bits, kPanelOutputs, 4});
  w.scales_are_float16 = scales.scalar_type() == Type::UInt16;
  const Type scale_type = w.scales_are_float16 ? Type::UInt16 : Type::Short;
  w.scales = numbers<uint16_t>(scales, scale_type, {panels, blocks, kPanelOutputs});
  const float* given = floats(x, {rows, w.inputs});

  using InputBlock = typename Linear<Bits>::InputBlock;
  const std::unique_ptr<InputBlock[]> inputs(new InputBlock[rows * blocks]);
  in_parallel(rows, w.inputs, [&](int64_t row, int64_t end) {
    for (; row < end; row++) w.quantize_row(given + row * w.inputs, &inputs[row * blocks]);
  });
  const auto y = result({rows, outputs});
  const int64_t band = w.band();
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

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sh_compile, CPU, library) {
  library.impl("fused_attention", TORCH_BOX(&fused_attention));
  library.impl("native_decode", TORCH_BOX(&native_decode));
  library.impl("native_encode", TORCH_BOX(&native_encode));
  library.impl("native_gaps", TORCH_BOX(&native_gaps));
  library.impl("native_linear", TORCH_BOX(&native_linear));
  library.impl("native_pool", TORCH_BOX(&native_pool));
  library.impl("native_rotate", TORCH_BOX(&native_rotate));
  library.impl("native_store", TORCH_BOX(&native_store));
  library.impl("native_streamed", TORCH_BOX(&native_streamed));
  library.impl("native_take", TORCH_BOX(&native_take));
}

}  // namespace sh
