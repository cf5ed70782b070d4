// A thread's working memory for one call of a kernel.
#pragma once

#include <memory>
#include <vector>

#include "matmul.h"

namespace sh {

class Scratch {
 public:
  // A thread keeps its first chunk from call to call, since malloc tidies its heap for a large one.
  Scratch() : first(std::move(kept())), left(kChunk) {
    if (!first) first = allocate(kChunk);
    next = aligned(first.get());
  }
  ~Scratch() { kept() = std::move(first); }

  // Rows of `columns` numbers that are padded to whole lanes, and may be overrun by a vector.
  Matrix uninitialized(int64_t rows, int64_t columns) {
    // An odd number of cache lines, so that a column does not fall into a few of the cache's sets.
    const int64_t stride = (parts(columns + kLanes, kLine) | 1) * kLine, size = rows * stride;
    if (size > left) {
      left = std::max(size, kChunk);
      next = aligned(others.emplace_back(allocate(left)).get());
    }
    const Matrix matrix{next, stride};
    next += size;
    left -= size;
    return matrix;
  }

  Matrix zeros(int64_t rows, int64_t columns) {
    const Matrix matrix = uninitialized(rows, columns);
    std::fill_n(matrix.data, rows * matrix.stride, 0.f);
    return matrix;
  }

  // One such row, of any type.
  template <class T = float>
  T* row(int64_t count) {
    return reinterpret_cast<T*>(uninitialized(1, parts(padded(count) * sizeof(T), 4)).data);
  }

 private:
  using Chunk = std::unique_ptr<float[]>;
  static constexpr int64_t kLine = 16;  // floats in a cache line
#if defined(__SANITIZE_ADDRESS__)
  static constexpr int64_t kChunk = 0;  // so that the sanitizer knows each matrix's end
#else
  static constexpr int64_t kChunk = 1 << 16;  // floats
#endif

  static Chunk allocate(int64_t size) { return Chunk(new float[size + kLine]); }
  static float* aligned(float* x) {
    return x + -reinterpret_cast<uintptr_t>(x) / sizeof(float) % kLine;
  }
  static Chunk& kept() {
    thread_local Chunk chunk;
    return chunk;
  }

  Chunk first;
  std::vector<Chunk> others;
  float* next;
  int64_t left;
};

}  // namespace sh
