// What all operators need of torch: checked operands, memory for the results, and threads.
// torch's stable interface compiles in a fraction of ATen's time.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "slots.h"

namespace sh {

using torch::stable::Tensor;
using Optional = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using OptionalTensors = std::optional<Tensors>;
using OptionalInt = std::optional<int64_t>;
using Sizes = std::initializer_list<int64_t>;
using Type = torch::headeronly::ScalarType;

inline void check_operand(const Tensor& x, Type type, Sizes sizes) {
  const auto given = x.sizes();
  const bool fits = std::equal(given.begin(), given.end(), sizes.begin(), sizes.end());
  STD_TORCH_CHECK(fits && x.scalar_type() == type, "an operand has the wrong type or shape");
}

// The text of a `str` operand, whose handle this frees. An operator must not ask for a std::string:
// torch's conversion to one leaks a copy at every call (in 2.11 to 2.13 at least).
inline std::string take_text(StringHandle handle) {
  size_t length;
  const char* characters;
  TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &characters));
  std::string text(characters, length);
  TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
  return text;
}

inline bool is_index(int64_t index, int64_t size) { return 0 <= index && index < size; }

// The numbers of a tensor that must have this type and these sizes. It is made dense if need be.
template <class T>
const T* numbers(Tensor& x, Type type, Sizes sizes) {
  check_operand(x, type, sizes);
  if (!x.is_contiguous()) x = torch::stable::contiguous(x);
  return static_cast<const T*>(x.const_data_ptr());
}

inline const float* floats(Tensor& x, Sizes sizes) { return numbers<float>(x, Type::Float, sizes); }
inline const float* floats(Optional& x, Sizes sizes) { return x ? floats(*x, sizes) : nullptr; }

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
inline Slots float_slots(Tensor& x, Sizes sizes) {
  const Type type = x.scalar_type();
  STD_TORCH_CHECK(
      type == Type::Float || type == Type::Half || type == Type::BFloat16, "unknown kind of slots");
  const int64_t width = sizes.end()[-1];
  return {
      .data = numbers<uint8_t>(x, type, sizes),
      .storage = type == Type::Float  ? Storage::kFloat32
                 : type == Type::Half ? Storage::kFloat16
                                      : Storage::kBfloat16,
      .of_a_head = sizes.end()[-2],
      .width = width,
      .bytes = width * int64_t(x.element_size())};
}

inline Slots quantized_slots(
    Tensor& packed, Tensor& scales, int64_t bits, Sizes sizes, Sizes sizes_of_scales) {
  STD_TORCH_CHECK(bits == 4 || bits == 8, "unknown number of bits");
  const int64_t bytes = sizes.end()[-1];
  return {
      .data = numbers<uint8_t>(packed, Type::Byte, sizes),
      .storage = bits == 4 ? Storage::kFourBits : Storage::kEightBits,
      .of_a_head = sizes.end()[-2],
      .total = scales.numel(),
      .width = bytes * 8 / bits,
      .bytes = bytes,
      .scales = numbers<uint16_t>(scales, Type::Half, sizes_of_scales)};
}

}  // namespace sh
