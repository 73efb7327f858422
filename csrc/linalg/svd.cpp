#include "svd.h"

#include <cmath>
#include <numeric>

namespace headscope::linalg {
namespace {

constexpr double kMaxSquaredCondition = 1e9;  // times float64's rounding, this is float32's
constexpr int kMaxSmallEigen = 256;           // above this size LAPACK's divide and conquer is faster
constexpr int kMaxSmallSvd = 160;             // likewise
constexpr int kMaxUnreduced = 2048;           // with no more entries than this, a QR first saves nothing

int* largest_first(Workspace& space, const double* values, int64_t n) {
  int* order = space.vector<int>(n);
  std::iota(order, order + n, 0);
  std::sort(order, order + n, [&](int i, int j) { return values[i] > values[j]; });
  return order;
}

Matrix<double> chosen_rows(Workspace& space, Matrix<double> a, const int* order, int64_t count) {
  const auto chosen = space.matrix(count, a.columns);
  for (int64_t j = 0; j < count; ++j) std::copy_n(row(a, order[j]), a.columns, row(chosen, j));
  return chosen;
}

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
  const int* order = largest_first(space, squares, n);
  if (!(squares[order[rank - 1]] * kMaxSquaredCondition > squares[order[0]])) return {};

  double* values = space.vector(rank);
  for (int64_t j = 0; j < rank; ++j) values[j] = std::sqrt(squares[order[j]]);
  if (!wanted.vectors) return Svd{{}, {}, values};
  const auto sorted = chosen_rows(space, rows, order, rank);
  const auto v = space.load(transposed(view(sorted)));
  for (int64_t j = 0; j < rank; ++j)
    std::for_each(row(sorted, j), row(sorted, j) + n, [inverse = 1 / values[j]](double& entry) { entry *= inverse; });
  return Svd{{view(a), space.load(transposed(view(sorted)))}, {view(v)}, values};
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

struct Cholesky {
  Matrix<double> r, inverse;
  double squared_condition;  // of r, bounded from above by a product of norms
};

// The upper triangle of `gram` becomes r, where gram = r^T r.
std::optional<Cholesky> cholesky(Workspace& space, Matrix<double> gram) {
  double trace = 0;
  for (int64_t i = 0; i < gram.rows; ++i) std::fill_n(row(gram, i), i, 0.0), trace += row(gram, i)[i];
  if (!(trace > 1e-250 && trace < 1e250 && lapack_cholesky(gram))) return {};
  const auto inverse = space.load(view(gram));
  if (!lapack_invert_triangle(inverse)) return {};
  const double bound = trace * squared_norm(inverse);
  if (!(bound < kMaxSquaredCondition)) return {};
  return Cholesky{gram, inverse, bound};
}

// With a^T a = r^T r, Q is a r^-1.
Reduced reduce(Workspace& space, Matrix<double> a, bool single, bool with_q) {
  const auto first =
      a.rows < a.columns ? std::nullopt : cholesky(space, space.times(transposed(view(a)), a, Product::upper));
  if (!first) {
    const Qr qr = lapack_qr(space, a, with_q);
    return {{view(qr.q)}, qr.r};
  }
  if (single) return {{view(a), first->inverse}, first->r};
  lapack_divide(a, first->r);  // now orthonormal to 7 digits, so the next pass loses none
  const Reduced second = reduce(space, a, true, with_q);
  return {second.q, space.times(view(second.r), first->r)};
}

Matrix<double> multiplied(Workspace& space, Columns x) {
  return x.mix.data ? space.times(x.basis, x.mix) : space.load(x.basis);
}

// c = a b, for a lower triangular a.
void multiply_lower(Workspace& space, View<double> a, Matrix<double> b, Matrix<double> c) {
  constexpr int64_t kBand = 48;
  for (int64_t top = 0; top < a.rows; top += kBand) {
    View<double> band = some_rows(a, top, std::min(kBand, a.rows - top));
    band.columns = top + band.rows;
    space.kernel.doubles.multiply(band, b, {row(c, top), band.rows, c.columns, c.step}, Product::assign);
  }
}

// q x.
Columns expand(Workspace& space, Columns q, Columns x) {
  const auto small = multiplied(space, x);
  return {q.basis, q.mix.data ? space.times(view(q.mix), small) : small};
}

}  // namespace

std::optional<Svd> small_svd(Workspace& space, Matrix<double> t, Wanted wanted) {
  const int64_t n = t.rows, rank = wanted.rank;
  const auto u = wanted.vectors ? space.matrix(n, t.columns) : Matrix<double>{};
  const auto v = wanted.vectors ? space.matrix(n, n) : Matrix<double>{};
  double* values = space.vector(n);
  if (!space.kernel.small_svd(t, values, u, v, space.matrix(n + 2, t.columns))) return {};
  Svd svd{{}, {}, values};
  if (wanted.vectors) {
    const int* order = largest_first(space, values, n);
    svd.u.basis = transposed(view(chosen_rows(space, u, order, rank)));
    svd.v.basis = transposed(view(chosen_rows(space, v, order, rank)));
  }
  std::sort(values, values + n, std::greater());
  return svd;
}

Svd tall_svd(Workspace& space, Matrix<double> a, Wanted wanted) {
  if (wanted.single)
    if (const auto svd = gram_svd(space, a, wanted)) return *svd;
  if (a.rows >= 2 * a.columns && a.rows * a.columns > kMaxUnreduced) {
    const Reduced reduced = reduce(space, a, false, wanted.vectors);
    const Svd core = tall_svd(space, reduced.r, {wanted.rank, wanted.vectors, false});
    return wanted.vectors ? Svd{expand(space, reduced.q, core.u), core.v, core.values} : core;
  }
  if (a.columns <= kMaxSmallSvd)
    if (const auto svd = small_svd(space, space.load(transposed(view(a))), wanted)) return *svd;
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

// With t t^T = r^T r, the basis is r^-T t. It is orthonormal but for the squared condition times float64's rounding,
// and a second pass mends that. Angles need more digits of their cosines than they have themselves.
bool orthonormalise(Workspace& space, Matrix<double> t, bool single, double rounding, Matrix<double> out) {
  constexpr double kForOnePass = 1e6;
  const auto factor = [&](Matrix<double> rows) {
    return cholesky(space, space.times_unpacked(view(rows), transposed(view(rows)), Product::upper));
  };
  auto found = factor(t);
  if (found && !(single && found->squared_condition < kForOnePass)) {
    const auto nearly = space.matrix(t.rows, t.columns);
    multiply_lower(space, transposed(view(found->inverse)), t, nearly);
    t = nearly;
    found = factor(t);
  }
  if (found) {
    multiply_lower(space, transposed(view(found->inverse)), t, out);
    return true;
  }
  const Svd svd = dense_svd(space, transposed(view(t)), {t.rows, true, false});
  space.kernel.doubles.load(transposed(view(multiplied(space, svd.u))), out);
  return svd.values[t.rows - 1] > rounding * svd.values[0];
}

}  // namespace headscope::linalg
