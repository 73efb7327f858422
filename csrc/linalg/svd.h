// The SVD of one matrix or product, in float64.
//
// Gram matrices are several times faster than LAPACK's way. Squaring a matrix squares its condition number, and for
// results that will be rounded to float32 (`single`), float64 has 9 digits to spare for that. Results in float64 take a
// second pass (CholeskyQR2), and bidiagonal.h or dgesdd for the core. Past those digits, Householder QR and dgesdd
// take over.
#pragma once

#include <optional>

#include "lapack.h"

namespace headscope::linalg {

struct Wanted {
  int64_t rank;
  bool vectors, single;
};

// All of these may overwrite their matrices.
// Of the transpose of t, which has no more rows than columns; nothing if it is close to singular.
std::optional<Svd> small_svd(Workspace& space, Matrix<double> t, Wanted wanted);
// Of a, which has no more columns than rows.
Svd tall_svd(Workspace& space, Matrix<double> a, Wanted wanted);
// Of left right^T.
Svd product_svd(Workspace& space, Matrix<double> left, Matrix<double> right, Wanted wanted);
// The upper triangular R of a = Q R.
Matrix<double> r_factor(Workspace& space, Matrix<double> a, bool single);

// Writes an orthonormal basis for the rows of t to `out`. False if a singular value is under `rounding` times the
// first.
bool orthonormalise(Workspace& space, Matrix<double> t, bool single, double rounding, Matrix<double> out);

template <class T>
Svd dense_svd(Workspace& space, View<T> a, Wanted wanted) {
  if (a.rows < a.columns) {
    const Svd svd = dense_svd(space, transposed(a), wanted);
    return {svd.v, svd.u, svd.values};
  }
  constexpr int64_t kThin = 4;  // rows this short would leave most of a vector empty
  if (a.columns <= kThin)
    if (const auto svd = small_svd(space, space.widen(transposed(a)), wanted)) return *svd;
  return tall_svd(space, space.widen(a), wanted);
}

}  // namespace headscope::linalg
