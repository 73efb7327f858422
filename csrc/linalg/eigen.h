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
  return sum_of_lanes<double>(sums);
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

// Turns x, the entries of v from `lead` on, into the v whose I - v v^T takes x to axis `lead`. Returns where on it.
HEADSCOPE_INLINE double make_reflection(double* v, int64_t lead, int64_t size) {
  const Span span = from_column(lead, size);
  for (int64_t j = span.first * Simd<double>::kWidth; j < lead; ++j) v[j] = 0;
  const double first = v[lead], norm = __builtin_sqrt(dot(v, v, span)), image = first > 0 ? -norm : norm;
  v[lead] -= image;
  const double scale = norm < 1e-100 ? 0 : 1 / __builtin_sqrt(norm * (norm + __builtin_fabs(first)));
  for (int64_t j = span.first; j < span.stop; ++j) vectors(v)[j] *= scale;
  return image;
}

// a = Q T Q^T. Row k of a is left holding v_k, where Q = (I - v_0 v_0^T) (I - v_1 v_1^T) ...
void tridiagonalise(Square a, double* diagonal, double* beside, double* w) {
  for (int64_t k = 0; k < a.rows; ++k) {
    double* v = row(a, k);
    diagonal[k] = v[k];
    if (k + 1 == a.rows) break;
    const Span span = from_column(k + 1, a.rows);
    beside[k] = make_reflection(v, k + 1, a.rows);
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

void set_identity(Matrix<double> q) {
  for (int64_t i = 0; i < q.rows; ++i) {
    for (int64_t j = 0; j < vector_count<double>(q.columns); ++j) vectors(row(q, i))[j] = Simd<double>::Vector{};
    row(q, i)[i] = 1;
  }
}

// q = Q^T, from reflections as `tridiagonalise` leaves them.
void multiply_out(Square reflections, Square q, double* w) {
  const int64_t n = q.rows;
  set_identity(q);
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

struct Rotation {
  double c, s, length;
};

// The one that takes (x, y) to (length, 0).
HEADSCOPE_INLINE Rotation rotation(double x, double y) {
  if (__builtin_expect(x * x + y * y < 1e-200, 0)) x = 1e-100, y = 0;
  const double squared = x * x + y * y, length = __builtin_sqrt(squared), inverse = 1 / squared;
  return {x * inverse * length, y * inverse * length, length};  // the root and the division overlap
}

// Rows k and k + 1, if q has data.
HEADSCOPE_INLINE void rotate_rows(Matrix<double> q, int64_t k, Rotation by) {
  for (int64_t j = 0; q.data && j < vector_count<double>(q.columns); ++j) {
    const auto upper = vectors(row(q, k))[j], lower = vectors(row(q, k + 1))[j];
    vectors(row(q, k))[j] = by.c * upper + by.s * lower, vectors(row(q, k + 1))[j] = by.c * lower - by.s * upper;
  }
}

// The eigenvalue of [[top, side], [side, corner]] that is nearer to `corner`.
HEADSCOPE_INLINE double wilkinson_shift(double top, double side, double corner) {
  const double half_gap = (top - corner) / 2, square = side * side;
  return corner - square / (half_gap + __builtin_copysign(__builtin_sqrt(half_gap * half_gap + square), half_gap));
}

// One QR step with Wilkinson's shift on rows first..last: a bulge is chased down by rotations, which q follows.
HEADSCOPE_INLINE void chase(double* d, double* e, int64_t first, int64_t last, Square q) {
  double top = d[first], side = e[first], x = top - wilkinson_shift(d[last - 1], e[last - 1], d[last]), bulge = side;
  for (int64_t k = first; k < last; ++k) {
    const auto [c, s, length] = rotation(x, bulge);
    if (k > first) e[k - 1] = length;
    const double t = s * (d[k + 1] - top) + c * (2 * side);
    d[k] = top + s * t, top = d[k + 1] - s * t, x = c * t - side;
    if (k + 1 < last) bulge = s * e[k + 1], side = c * e[k + 1];
    rotate_rows(q, k, {c, s, length});
  }
  d[last] = top, e[last - 1] = x;
}

// Calls step(first, last) on the last rows that are still joined, until all n - 1 entries beside the diagonal are
// negligible. False if they do not get there.
template <class IsNegligible, class Step>
HEADSCOPE_INLINE bool diagonalise(int64_t n, IsNegligible is_negligible, Step step) {
  for (int64_t last = n - 1, steps = 0; last > 0;) {
    int64_t first = last;
    while (first > 0 && !is_negligible(first - 1)) --first;
    if (first == last)
      --last;
    else if (++steps > 30 * n)
      return false;
    else
      step(first, last);
  }
  return true;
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
  const auto is_negligible = [&](int64_t k) { return !(__builtin_fabs(beside[k]) > negligible); };
  if (!diagonalise(n, is_negligible, [&](int64_t first, int64_t last) { chase(values, beside, first, last, q); }))
    return false;
  for (int64_t i = 0; i < n; ++i) values[i] *= trace;
  return true;
}

}  // namespace
}  // namespace headscope::linalg
