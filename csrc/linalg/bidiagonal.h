// The SVD of a small or thin matrix, by Golub and Kahan's way: reflections make it bidiagonal, and implicit QR steps
// make that diagonal. The matrix is held transposed, so that every step works on whole rows.
#pragma once

#include "eigen.h"

namespace headscope::linalg {
namespace {

// Reflects the rows of a from `first` on: x -= (x . v) v.
HEADSCOPE_INLINE void reflect_rows(Matrix<double> a, int64_t first, double* v, Span span) {
  for (int64_t i = first; i < a.rows; ++i) add_multiple(row(a, i), -dot(row(a, i), v, span), v, span);
}

// t^T = P B Q^T. The rows of t are left holding the reflections of P, and those of `right` those of Q.
void bidiagonalise(Matrix<double> t, Square right, double* diagonal, double* beside, double* w) {
  const int64_t n = t.rows;
  for (int64_t k = 0; k < n; ++k) {
    diagonal[k] = make_reflection(row(t, k), k, t.columns);
    if (k + 1 == n) break;
    reflect_rows(t, k + 1, row(t, k), from_column(k, t.columns));
    double* v = row(right, k);
    vectors(v)[vector_count<double>(n) - 1] = Simd<double>::Vector{};
    for (int64_t i = k + 1; i < n; ++i) v[i] = row(t, i)[k];
    beside[k] = make_reflection(v, k + 1, n);
    const Span span = from_column(k + 1, t.columns);
    combine_rows(t, v, k + 1, w, span);
    for (int64_t i = k + 1; i < n; ++i) add_multiple(row(t, i), -v[i], w, span);
  }
}

// As `rotation`, with a Newton step towards c^2 + s^2 = 1. A row is turned hundreds of times, and its length would
// drift.
HEADSCOPE_INLINE Rotation close_rotation(double x, double y) {
  const auto [c, s, length] = rotation(x, y);
  const double larger = max(__builtin_fabs(c), __builtin_fabs(s)), smaller = min(__builtin_fabs(c), __builtin_fabs(s));
  const double half_gap = ((1 - larger * larger) - smaller * smaller) / 2;
  return {c + c * half_gap, s + s * half_gap, length};
}

// One QR step of B^T B with Wilkinson's shift, on rows first..last of B. The rows of u and v follow the rotations.
HEADSCOPE_INLINE void chase_both_sides(double* d, double* e, int64_t first, int64_t last, Matrix<double> u, Square v) {
  const double above = last - 1 > first ? e[last - 2] : 0, corner = d[last] * d[last] + e[last - 1] * e[last - 1];
  const double shift = wilkinson_shift(d[last - 1] * d[last - 1] + above * above, d[last - 1] * e[last - 1], corner);
  double top = d[first], side = e[first], x = top * top - shift, bulge = top * side;
  for (int64_t k = first; k < last; ++k) {
    const Rotation right = close_rotation(x, bulge);
    if (k > first) e[k - 1] = right.length;
    const double upper = right.c * side - right.s * top, lower = right.c * d[k + 1];
    const Rotation left = close_rotation(right.c * top + right.s * side, right.s * d[k + 1]);
    d[k] = left.length;
    x = left.c * upper + left.s * lower, top = left.c * lower - left.s * upper;
    if (k + 1 < last) bulge = left.s * e[k + 1], side = left.c * e[k + 1];
    rotate_rows(v, k, right), rotate_rows(u, k, left);
  }
  d[last] = top, e[last - 1] = x;
}

// Scales a by a power of two, to a norm near 1. Returns that power, or 0 if the squares leave float64's range.
double normalise(Matrix<double> a) {
  const Span span = from_column(0, a.columns);
  double squares = 0;
  for (int64_t i = 0; i < a.rows; ++i) squares += dot(row(a, i), row(a, i), span);
  if (!(squares > 1e-250 && squares < 1e250)) return 0;
  const double scale = __builtin_scalbn(1.0, -__builtin_ilogb(squares) / 2);
  for (int64_t i = 0; i < a.rows; ++i)
    for (int64_t j = 0; j < span.stop; ++j) vectors(row(a, i))[j] *= scale;
  return scale;
}

bool small_svd(Matrix<double> t, double* values, Matrix<double> u, Square v, Matrix<double> work) {
  const int64_t n = t.rows;
  const double scale = normalise(t);
  if (!scale) return false;
  double *beside = row(work, n), *w = row(work, n + 1);
  const Square right{work.data, n, n, work.step};
  bidiagonalise(t, right, values, beside, w);
  const auto is_regular = [&] {
    for (int64_t k = 0; k < n; ++k)
      if (!(__builtin_fabs(values[k]) > 1e-8)) return false;
    return true;
  };
  if (!is_regular()) return false;
  if (u.data) {
    multiply_out(right, v, w);
    set_identity(u);
    for (int64_t k = n - 1; k >= 0; --k) reflect_rows(u, k, row(t, k), from_column(k, t.columns));
  }
  const auto is_negligible = [&](int64_t k) {
    return __builtin_fabs(beside[k]) <= 0x1p-53 * (__builtin_fabs(values[k]) + __builtin_fabs(values[k + 1]));
  };
  const auto step = [&](int64_t first, int64_t last) { chase_both_sides(values, beside, first, last, u, v); };
  if (!(diagonalise(n, is_negligible, step) && is_regular())) return false;
  for (int64_t k = 0; k < n; ++k) {
    for (int64_t j = 0; v.data && values[k] < 0 && j < n; ++j) row(v, k)[j] *= -1;
    values[k] = __builtin_fabs(values[k]) / scale;
  }
  return true;
}

}  // namespace
}  // namespace headscope::linalg
