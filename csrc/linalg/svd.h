// The SVD of one matrix or product, in float64.
//
// Gram matrices are several times faster than LAPACK's way. Squaring a matrix squares its condition number, and for
// results that will be rounded to float32 (`single`), float64 has 9 digits to spare for that. Results in float64 take a
// second pass (CholeskyQR2), and dgesdd for the small core. Past those digits, Householder QR and dgesdd take over.
#pragma once

#include "lapack.h"

namespace headscope::linalg {

struct Wanted {
  int64_t rank;
  bool vectors, single;
};

// All three may overwrite their matrices.
// Of a, which has no more columns than rows.
Svd tall_svd(Workspace& space, Matrix<double> a, Wanted wanted);
// Of left right^T.
Svd product_svd(Workspace& space, Matrix<double> left, Matrix<double> right, Wanted wanted);
// The upper triangular R of a = Q R.
Matrix<double> r_factor(Workspace& space, Matrix<double> a, bool single);

template <class T>
Svd dense_svd(Workspace& space, View<T> a, Wanted wanted) {
  if (a.rows >= a.columns) return tall_svd(space, space.widen(a), wanted);
  const Svd svd = tall_svd(space, space.widen(transposed(a)), wanted);
  return {svd.v, svd.u, svd.values};
}

}  // namespace headscope::linalg
