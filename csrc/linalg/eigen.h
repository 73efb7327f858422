// Eigenvalues and eigenvectors of a small symmetric matrix: Householder reflections, then implicit QR steps.
// At a head's size this is about three times as fast as LAPACK's dsyevd, which spends its time in small calls.
#pragma once

#include "multiply.h"

namespace headscope::linalg {
namespace {

using Square = Matrix<double>;

// The vectors of a row that cover the columns from some point on.
struct Span {
  int64_t first, stop;
};

HEADSCOPE_INLINE Span from_column(int64_t column, int64_t n) {
  return {column / Simd<double>::kWidth, vector_count<double>(n)};
}

HEADSCOPE_INLINE void add_multiple(double* to, double factor, double* from, Span span) {
  for (int64_t j = span.first; j < span.stop; ++j) vectors(to)[j] += factor * vectors(from)[j];
}

HEADSCOPE_INLINE double dot(double* x, double* y, Span span) {
  Simd<double>::Vector sums{};
  for (int64_t j = span.first; j < span.stop; ++j) sums += vectors(x)[j] * vectors(y)[j];
  double sum = 0;
  UNROLLED_FOR (int lane = 0; lane < Simd<double>::kWidth; ++lane) sum += sums[lane];
  return sum;
}

// to = v^T a, over the rows from `first` on.
HEADSCOPE_INLINE void combine_rows(Square a, const double* v, int64_t first, double* to, Span span) {
  for (int64_t j = span.first; j < span.stop; ++j) {
    Simd<double>::Vector even{}, odd{};
    int64_t i = first;
    for (; i + 1 < a.rows; i += 2) even += v[i] * vectors(row(a, i))[j], odd += v[i + 1] * vectors(row(a, i + 1))[j];
    vectors(to)[j] = i < a.rows ? even + odd + v[i] * vectors(row(a, i))[j] : even + odd;
  }
}

// a = Q T Q^T. Row k of a is left holding v_k, where Q = (I - v_0 v_0^T) (I - v_1 v_1^T) ...
void tridiagonalise(Square a, double* diagonal, double* beside, double* w) {
  for (int64_t k = 0; k < a.rows; ++k) {
    double* v = row(a, k);
    diagonal[k] = v[k];
    if (k + 1 == a.rows) break;
    const Span span = from_column(k + 1, a.rows);
    for (int64_t j = 0; j <= k; ++j) v[j] = 0;
    const double lead = v[k + 1], norm = __builtin_sqrt(dot(v, v, span));
    beside[k] = lead > 0 ? -norm : norm;
    v[k + 1] -= beside[k];
    const double scale = norm < 1e-100 ? 0 : 1 / __builtin_sqrt(norm * (norm + __builtin_fabs(lead)));
    for (int64_t j = span.first; j < span.stop; ++j) vectors(v)[j] *= scale;
    // With w = a v - (v^T a v / 2) v, the reflected matrix is a - v w^T - w v^T.
    combine_rows(a, v, k + 1, w, span);
    add_multiple(w, -0.5 * dot(v, w, span), v, span);
    for (int64_t i = k + 1; i < a.rows; ++i) {
      const double v_i = v[i], w_i = w[i];
      for (int64_t j = span.first; j < span.stop; ++j)
        vectors(row(a, i))[j] -= v_i * vectors(w)[j] + w_i * vectors(v)[j];
    }
  }
}

// q = Q^T, from the reflections that `tridiagonalise` left.
void multiply_out(Square reflections, Square q, double* w) {
  const int64_t n = q.rows;
  for (int64_t i = 0; i < n; ++i) {
    for (int64_t j = 0; j < vector_count<double>(n); ++j) vectors(row(q, i))[j] = Simd<double>::Vector{};
    row(q, i)[i] = 1;
  }
  for (int64_t k = n - 2; k >= 0; --k) {
    const Span span = from_column(k + 1, n);
    const double* v = row(reflections, k);
    combine_rows(q, v, k + 1, w, span);
    for (int64_t i = k + 1; i < n; ++i) add_multiple(row(q, i), -v[i], w, span);
  }
  for (int64_t i = 0; i < n; ++i)
    for (int64_t j = 0; j < i; ++j) {
      const double held = row(q, i)[j];
      row(q, i)[j] = row(q, j)[i], row(q, j)[i] = held;
    }
}

// One QR step with Wilkinson's shift on rows first..last: a bulge is chased down by rotations, which q follows.
HEADSCOPE_INLINE void chase(double* d, double* e, int64_t first, int64_t last, Square q) {
  const double half_gap = (d[last - 1] - d[last]) / 2, square = e[last - 1] * e[last - 1];
  const double root = __builtin_copysign(__builtin_sqrt(half_gap * half_gap + square), half_gap);
  double x = d[first] - (d[last] - square / (half_gap + root)), bulge = e[first], top = d[first], side = e[first];
  const int64_t across = q.data ? vector_count<double>(q.columns) : 0;
  for (int64_t k = first; k < last; ++k) {
    if (__builtin_expect(x * x + bulge * bulge < 1e-200, 0)) x = 1e-100, bulge = 0;
    const double squared = x * x + bulge * bulge, length = __builtin_sqrt(squared), inverse = 1 / squared;
    const double c = x * inverse * length, s = bulge * inverse * length;  // the root and the division overlap
    if (k > first) e[k - 1] = length;
    const double t = s * (d[k + 1] - top) + c * (2 * side);
    d[k] = top + s * t, top = d[k + 1] - s * t, x = c * t - side;
    if (k + 1 < last) bulge = s * e[k + 1], side = c * e[k + 1];
    for (int64_t j = 0; j < across; ++j) {
      const auto upper = vectors(row(q, k))[j], lower = vectors(row(q, k + 1))[j];
      vectors(row(q, k))[j] = c * upper + s * lower, vectors(row(q, k + 1))[j] = c * lower - s * upper;
    }
  }
  d[last] = top, e[last - 1] = x;
}

// Errors are a few roundings of the trace, which suits a Gram matrix.
bool eigen(Square a, double* values, Square q, Square work) {
  const int64_t n = a.rows;
  double trace = 0;
  for (int64_t i = 0; i < n; ++i) trace += row(a, i)[i];
  if (!(trace > 1e-290)) return false;
  for (int64_t i = 0; i < n; ++i)
    for (int64_t j = 0; j < vector_count<double>(n); ++j) vectors(row(a, i))[j] *= 1 / trace;
  double *beside = row(work, 0), *w = row(work, 1);
  tridiagonalise(a, values, beside, w);
  if (q.data) multiply_out(a, q, w);
  const double negligible = 0x1p-53 / n;  // the largest eigenvalue is at least 1 / n
  for (int64_t last = n - 1, steps = 0; last > 0;) {
    int64_t first = last;
    while (first > 0 && __builtin_fabs(beside[first - 1]) > negligible) --first;
    if (first == last)
      --last;
    else if (++steps > 30 * n)
      return false;
    else
      chase(values, beside, first, last, q);
  }
  for (int64_t i = 0; i < n; ++i) values[i] *= trace;
  return true;
}

}  // namespace
}  // namespace headscope::linalg
