// Matrices, and the routines that are compiled once per instruction set.
// Plain data with no member functions: code for several instruction sets includes this header.
#pragma once

#include <cstdint>

#include "array.h"

namespace headscope::linalg {

constexpr int kRowBytes = 64;  // the widest vector

// Anybody's matrix. Steps count elements.
template <class T>
struct View {
  const T* data;
  int64_t rows, columns, row_step, column_step;
};

// A working matrix. Rows are aligned and padded to kRowBytes, and routines may read and write that padding.
template <class T>
struct Matrix {
  T* data;
  int64_t rows, columns, step;
};

template <class T>
static inline T* row(const Matrix<T>& a, int64_t i) {
  return a.data + i * a.step;
}

template <class T>
static inline View<T> view(const Matrix<T>& a) {
  return {a.data, a.rows, a.columns, a.step, 1};
}

template <class T>
static inline View<T> transposed(const View<T>& a) {
  return {a.data, a.columns, a.rows, a.column_step, a.row_step};
}

template <class T>
static inline View<T> some_rows(const View<T>& a, int64_t first, int64_t count) {
  return {a.data + first * a.row_step, count, a.columns, a.row_step, a.column_step};
}

enum class Product {
  assign,    // c = a b
  subtract,  // c -= a b
  upper,     // c = a b on and above the diagonal; below it, anything
};

template <class T>
struct Routines {
  // These two copy, zero the padding, and tell whether all values are finite.
  bool (*load)(View<T> from, Matrix<T> to);
  bool (*widen)(View<T> from, Matrix<double> to);
  void (*multiply)(View<T> a, Matrix<T> b, Matrix<T> c, Product product);
  // c = a b, or from - a b where `from` has data; with `upper`, only on and above the diagonal. Nothing need be aligned
  // or padded, c included. The rows of a and `from` are dense, and so are either the rows or the columns of b.
  void (*multiply_unpacked)(View<T> a, View<T> b, View<T> from, Matrix<T> c, bool upper);
  // Writes the columns, times their signs, to dense rows.
  void (*store)(View<double> from, const double* signs, T* to);
  // Turns each column of dense rows so that its first entry of largest magnitude is positive; `signs` says how.
  // `work` has room for two rows.
  void (*fix_signs)(T* a, int64_t rows, int64_t columns, double* signs, T* work);
};

struct Kernel {
  Routines<float> floats;
  Routines<double> doubles;
  // Of the symmetric `a`, which is overwritten; in no order. The eigenvectors are rows, and skipped if their data is
  // null. `work` has 2 rows. False if the iteration did not converge.
  bool (*eigen)(Matrix<double> a, double* values, Matrix<double> vectors, Matrix<double> work);
  // Of the transpose of t [n, m], where n <= m; t is overwritten. As in `eigen`, the values are in no order, and the
  // vectors u [n, m] and v [n, n] are rows and may be skipped. `work` is [n + 2, m]. False for a matrix that is close
  // to singular, whose smallest values LAPACK may find better.
  bool (*small_svd)(Matrix<double> t, double* values, Matrix<double> u, Matrix<double> v, Matrix<double> work);
};

extern const Kernel baseline_kernel, avx2_kernel, avx512_kernel;

}  // namespace headscope::linalg
