// The operators that write a cache's slots, and those of an eviction. See `operators.py`.
#pragma once

#include "encode.h"
#include "hadamard.h"
#include "nearest.h"
#include "tensors.h"

namespace sh {

inline void check_bits(int64_t bits, int64_t width) {
  STD_TORCH_CHECK(bits == 8 || (bits == 4 && width % 2 == 0), "unknown number of bits");
}

inline std::tuple<Tensor, Tensor> native_encode(Tensor vectors, int64_t bits) {
  const int64_t rows = vectors.size(0), width = vectors.size(1), bytes = width * bits / 8;
  check_bits(bits, width);
  const float* x = floats(vectors, {rows, width});
  const auto packed = result<uint8_t>({rows, bytes});
  const auto scales = result({rows, 1});
  in_parallel(rows, 4 * width, [&](int64_t row, int64_t end) {
    for (std::vector<uint8_t> spare(width); row < end; row++) {
      uint8_t* to = packed.second + row * bytes;
      scales.second[row] = encode(x + row * width, width, bits, to, spare.data());
    }
  });
  return {packed.first, scales.first};
}

// A tensor of vectors, which is used where it lies. Only each vector must be dense.
template <class T>
struct Vectors {
  T* data;
  int64_t strides[3] = {};

  Vectors(const Tensor& x, Type type, Sizes sizes) : data(static_cast<T*>(x.mutable_data_ptr())) {
    check_operand(x, type, sizes);
    const auto given = x.strides();
    STD_TORCH_CHECK(given.end()[-1] == 1 || sizes.end()[-1] == 1, "a vector must be dense");
    std::copy(given.begin(), given.end() - 1, strides);
  }

  T* at(const int64_t* index) const {
    return data + index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2];
  }
};

inline void native_store(
    Tensor keys, Tensor values, Tensor key_scales, Tensor value_scales, Tensor new_keys,
    Tensor new_values, Tensor index, Tensor real, int64_t bits, bool rotated) {
  const int64_t B = keys.size(0), H = keys.size(1), S = keys.size(2), T = real.size(1);
  const int64_t width = new_keys.size(2), bytes = width * bits / 8;
  check_bits(bits, width);
  STD_TORCH_CHECK(width, "a slot needs numbers");
  const int64_t* places = numbers<int64_t>(index, Type::Long, {B * T, H, 3});
  const uint8_t* is_real = numbers<uint8_t>(real, Type::Bool, {B, T});
  for (const int64_t* place = places; place < places + 3 * B * T * H; place += 3)
    STD_TORCH_CHECK(
        is_index(place[0], B) && is_index(place[1], H) && is_index(place[2], S), "no such slot");

  struct Part {
    Vectors<uint8_t> packed;
    Vectors<uint16_t> scales;
    Vectors<float> given;
  };
  const auto part = [&](const Tensor& packed, const Tensor& scales, Tensor& given) {
    if (given.stride(2) != 1) given = torch::stable::contiguous(given);
    return Part{
        {packed, Type::Byte, {B, H, S, bytes}},
        {scales, Type::Half, {B, H, S, 1}},
        {given, Type::Float, {B * T, H, width}}};
  };
  const Part parts[] = {part(keys, key_scales, new_keys), part(values, value_scales, new_values)};
  in_parallel(B * T * H, 8 * width, [&](int64_t number, int64_t end) {
    std::vector<float> vector(width);
    std::vector<uint8_t> spare(bits == 4 ? width : 0);
    for (; number < end; number++) {
      const int64_t source[] = {number / H, number % H, 0}, *place = places + 3 * number;
      if (!is_real[source[0]]) continue;
      for (const Part& each : parts) {
        std::copy_n(each.given.at(source), width, vector.data());
        if (rotated) rotate(vector.data(), width);
        const float scale = encode(vector.data(), width, bits, each.packed.at(place), spare.data());
        *each.scales.at(place) = as_stored(scale);
      }
    }
  });
}

inline Tensor native_decode(Tensor packed, Tensor scales, int64_t bits) {
  const int64_t H = packed.size(0), S = packed.size(1), bytes = packed.size(2);
  const Slots slots = quantized_slots(packed, scales, bits, {H, S, bytes}, {H, S, 1});
  const auto y = result({H, S, slots.width});
  in_parallel(H * S, slots.width / 2, [&](int64_t first, int64_t end) {
    slots.copy(first, end - first, {y.second + first * slots.width, slots.width});
  });
  return y.first;
}

inline Tensor native_take(Tensor x, Tensor slots) {
  const int64_t H = x.size(0), S = x.size(1), bytes = x.size(2), count = slots.size(1);
  const uint8_t* from = numbers<uint8_t>(x, Type::Byte, {H, S, bytes});
  const int64_t* wanted = numbers<int64_t>(slots, Type::Long, {H, count});
  const auto y = result<uint8_t>({H, count, bytes});
  for (int64_t head = 0; head < H; head++)
    for (int64_t i = head * count; i < (head + 1) * count; i++) {
      STD_TORCH_CHECK(is_index(wanted[i], S), "no such slot");
      std::copy_n(from + (head * S + wanted[i]) * bytes, bytes, y.second + i * bytes);
    }
  return y.first;
}

// The first vector with a target collects its sum, and the others then copy it.
inline Tensor native_pool(Tensor x, Tensor targets) {
  const int64_t H = x.size(0), count = x.size(1), width = x.size(2);
  const float* given = floats(x, {H, count, width});
  const int64_t* all_targets = numbers<int64_t>(targets, Type::Long, {H, count});
  const auto y = result({H, count, width});
  std::copy_n(given, H * count * width, y.second);
  std::vector<int64_t> firsts(count);
  for (int64_t head = 0; head < H; head++) {
    const int64_t* own = all_targets + head * count;
    const Matrix sums{y.second + head * count * width, width};
    for (int64_t i = 0; i < count; i++) {
      firsts[i] = std::find(own, own + i, own[i]) - own;
      for (int64_t d = 0; firsts[i] < i && d < width; d++) sums[firsts[i]][d] += sums[i][d];
    }
    for (int64_t i = 0; i < count; i++)
      if (firsts[i] < i) std::copy_n(sums[firsts[i]], width, sums[i]);
  }
  return y.first;
}

inline std::tuple<Tensor, Tensor> native_gaps(Tensor some, Tensor keys, Tensor norms, Tensor ends) {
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

}  // namespace sh
