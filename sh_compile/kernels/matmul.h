// The two float matmuls that attention is made of. Vectors are padded to whole lanes.
#pragma once

#include "simd.h"

namespace sh {

struct Matrix {
  float* data;
  int64_t stride;
  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
};

// A matrix that is read one number at a time, and may therefore lie either way.
struct Strided {
  float* data;
  int64_t down, right;
  float& operator()(int64_t row, int64_t column) const { return data[row * down + column * right]; }
  Strided from(int64_t row, int64_t column = 0) const {
    return {&(*this)(row, column), down, right};
  }
};

enum class Into { kEmpty, kSum };

template <int Rows, int Vectors>
void multiply_piece(Strided a, Matrix b, Matrix c, int64_t depth, Into into) {
  Floats sums[Rows][Vectors];
  SH_UNROLLED for (int i = 0; i < Rows; i++)
    SH_UNROLLED for (int j = 0; j < Vectors; j++)
      sums[i][j] = into == Into::kSum ? load(c[i] + j * kLanes) : Floats{};
  for (int64_t k = 0; k < depth; k++)
    SH_UNROLLED for (int i = 0; i < Rows; i++)
      SH_UNROLLED for (int j = 0; j < Vectors; j++) sums[i][j] += a(i, k) * load(b[k] + j * kLanes);
  SH_UNROLLED for (int i = 0; i < Rows; i++)
    SH_UNROLLED for (int j = 0; j < Vectors; j++) store(c[i] + j * kLanes, sums[i][j]);
}

// [rows, depth] @ [depth, columns], into `c`.
inline void multiply(
    Strided a, Matrix b, Matrix c, int64_t rows, int64_t depth, int64_t columns, Into into) {
  in_pieces<kRegisters / 8>(0, parts(columns, kLanes), [&](int64_t j, auto vectors) {
    in_pieces<6>(0, rows, [&](int64_t i, auto some) {
      multiply_piece<some(), vectors()>(
          a.from(i), b.from(0, j * kLanes), c.from(i, j * kLanes), depth, into);
    });
  });
}

// The dot products of `x` with the first kLanes rows.
SH_INLINE Floats dots(const float* x, Matrix rows, int64_t width) {
  Floats each[kLanes] = {};
  for (int64_t k = 0; k < width; k += kLanes)
    SH_UNROLLED for (int i = 0; i < kLanes; i++) each[i] += load(x + k) * load(rows[i] + k);
  return sums_of(each);
}

}  // namespace sh
