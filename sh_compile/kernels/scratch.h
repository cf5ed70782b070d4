// A thread's working memory for one call of a kernel.
#pragma once

#include <memory>
#include <vector>

#include "matmul.h"

namespace sh {

class Scratch {
 public:
  // Rows of `columns` numbers that are padded to whole lanes, and may be overrun by a vector.
  Matrix uninitialized(int64_t rows, int64_t columns) {
    // An odd number of cache lines, so that a column does not fall into a few of the cache's sets.
    const int64_t stride = (parts(columns + kLanes, kLine) | 1) * kLine, size = rows * stride;
    if (size > left) {
      left = std::max(size, kSmallestChunk);
      chunks.emplace_back(new float[left + kLine]);
      next = chunks.back().get();
      next += -reinterpret_cast<uintptr_t>(next) / sizeof(float) % kLine;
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
  static constexpr int64_t kLine = 16;  // floats in a cache line
#if defined(__SANITIZE_ADDRESS__)
  static constexpr int64_t kSmallestChunk = 0;  // so that the sanitizer knows each matrix's end
#else
  static constexpr int64_t kSmallestChunk = 16384;
#endif

  std::vector<std::unique_ptr<float[]>> chunks;
  float* next = nullptr;
  int64_t left = 0;
};

}  // namespace sh
