// The LAPACK routines in use. They are SciPy's, handed over at run time, so the extension links to no library.
#pragma once

#include <functional>

#include "workspace.h"

namespace headscope::linalg {

// `find` gives the address of a routine such as "dgesdd".
void use_lapack(const std::function<void*(const char*)>& find);

// Columns, as `basis` times `mix` or, where that has no data, as `basis` alone. Tall ones are only multiplied out
// on their way to the caller's buffer.
struct Columns {
  View<double> basis;
  Matrix<double> mix = {};
};

// A = U diag(values) V^T. U and V have a column for each value, and no data where vectors were not asked for.
struct Svd {
  Columns u, v;
  double* values;
};

// A = Q R.
struct Qr {
  Matrix<double> q, r;
};

// Of a matrix with no more columns than rows.
Svd lapack_svd(Workspace& space, Matrix<double> a, bool vectors);
Qr lapack_qr(Workspace& space, Matrix<double> a, bool with_q);
// As Kernel::eigen, but the eigenvectors replace `a`.
bool lapack_eigen(Workspace& space, Matrix<double> a, double* values, bool vectors);
// These two work in place on the upper triangle. False if the matrix is singular.
bool lapack_cholesky(Matrix<double> a);
bool lapack_invert_triangle(Matrix<double> a);
// a = a r^-1, for an upper triangular r that is not singular.
void lapack_divide(Matrix<double> a, Matrix<double> r);

}  // namespace headscope::linalg
