#include "svd.h"

#include <cmath>
#include <numeric>
#include <optional>

namespace headscope::linalg {
namespace {

constexpr double kMaxSquaredCondition = 1e9;  // times float64's rounding, this is float32's
constexpr int kMaxSmallEigen = 256;           // above this size LAPACK's divide and conquer is faster

// a^T a.
Matrix<double> gram(Workspace& space, Matrix<double> a) {
  const auto product = space.times(transposed(view(a)), a, Product::upper);
  for (int64_t i = 0; i < product.rows; ++i)
    for (int64_t j = 0; j < i; ++j) row(product, i)[j] = row(product, j)[i];
  return product;
}

// With a^T a = V S^2 V^T, U is a V / S.
std::optional<Svd> gram_svd(Workspace& space, Matrix<double> a, Wanted wanted) {
  const int64_t n = a.columns, rank = wanted.rank;
  const auto square = gram(space, a);
  const auto rows = n > kMaxSmallEigen ? square : wanted.vectors ? space.matrix(n, n) : Matrix<double>{};
  double* squares = space.vector(n);
  const bool converged = n > kMaxSmallEigen ? lapack_eigen(space, square, squares, wanted.vectors)
                                            : space.kernel.eigen(square, squares, rows, space.matrix(2, n));
  if (!converged) return {};
  int* order = space.vector<int>(n);
  std::iota(order, order + n, 0);
  std::sort(order, order + n, [&](int i, int j) { return squares[i] > squares[j]; });
  if (!(squares[order[rank - 1]] * kMaxSquaredCondition > squares[order[0]])) return {};

  double* values = space.vector(rank);
  for (int64_t j = 0; j < rank; ++j) values[j] = std::sqrt(squares[order[j]]);
  if (!wanted.vectors) return Svd{{}, {}, values};
  const auto sorted = space.matrix(rank, n);
  for (int64_t j = 0; j < rank; ++j) std::copy_n(row(rows, order[j]), n, row(sorted, j));
  const auto v = space.load(transposed(view(sorted)));
  for (int64_t j = 0; j < rank; ++j)
    std::for_each(row(sorted, j), row(sorted, j) + n, [inverse = 1 / values[j]](double& entry) { entry *= inverse; });
  return Svd{{a, space.load(transposed(view(sorted)))}, {v}, values};
}

// a = Q r, where Q has orthonormal columns.
struct Reduced {
  Columns q;
  Matrix<double> r;
};

double squared_norm(Matrix<double> triangle) {
  double sum = 0;
  for (int64_t i = 0; i < triangle.rows; ++i)
    for (int64_t j = i; j < triangle.columns; ++j) sum += row(triangle, i)[j] * row(triangle, i)[j];
  return sum;
}

// With a^T a = r^T r, Q is a r^-1.
std::optional<Reduced> gram_reduce(Workspace& space, Matrix<double> a) {
  if (a.rows < a.columns) return {};
  const auto r = space.times(transposed(view(a)), a, Product::upper);
  double trace = 0;
  for (int64_t i = 0; i < r.rows; ++i) std::fill_n(row(r, i), i, 0.0), trace += row(r, i)[i];
  if (!(trace > 1e-250 && trace < 1e250 && lapack_cholesky(r))) return {};
  const auto inverse = space.load(view(r));
  // This product of norms bounds the squared condition number from above.
  if (!(lapack_invert_triangle(inverse) && trace * squared_norm(inverse) < kMaxSquaredCondition)) return {};
  return Reduced{{a, inverse}, r};
}

Reduced reduce(Workspace& space, Matrix<double> a, bool single, bool with_q) {
  const auto first = gram_reduce(space, a);
  if (!first) {
    const Qr qr = lapack_qr(space, a, with_q);
    return {{qr.q}, qr.r};
  }
  if (single) return *first;
  lapack_divide(a, first->r);  // now orthonormal to 7 digits, so the next pass loses none
  const Reduced second = reduce(space, a, true, with_q);
  return {second.q, space.times(view(second.r), first->r)};
}

Matrix<double> multiplied(Workspace& space, Columns x) {
  return x.mix.data ? space.times(view(x.basis), x.mix) : x.basis;
}

// q x.
Columns expand(Workspace& space, Columns q, Columns x) {
  const auto small = multiplied(space, x);
  return {q.basis, q.mix.data ? space.times(view(q.mix), small) : small};
}

}  // namespace

Svd tall_svd(Workspace& space, Matrix<double> a, Wanted wanted) {
  if (wanted.single)
    if (const auto svd = gram_svd(space, a, wanted)) return *svd;
  if (a.rows >= 2 * a.columns) {
    const Reduced reduced = reduce(space, a, false, wanted.vectors);
    const Svd core = tall_svd(space, reduced.r, {wanted.rank, wanted.vectors, false});
    return wanted.vectors ? Svd{expand(space, reduced.q, core.u), core.v, core.values} : core;
  }
  Svd svd = lapack_svd(space, a, wanted.vectors);
  svd.u.basis.columns = svd.v.basis.columns = wanted.rank;
  return svd;
}

Svd product_svd(Workspace& space, Matrix<double> left, Matrix<double> right, Wanted wanted) {
  const Reduced a = reduce(space, left, wanted.single, wanted.vectors);
  const Reduced b = reduce(space, right, wanted.single, wanted.vectors);
  const Svd core = dense_svd(space, view(space.times(view(a.r), space.load(transposed(view(b.r))))), wanted);
  return wanted.vectors ? Svd{expand(space, a.q, core.u), expand(space, b.q, core.v), core.values} : core;
}

Matrix<double> r_factor(Workspace& space, Matrix<double> a, bool single) { return reduce(space, a, single, false).r; }

}  // namespace headscope::linalg
