// LAPACK stores columns, so it sees the transpose of a Matrix.
#include "lapack.h"

#include <climits>

namespace headscope::linalg {
namespace {

// Fortran takes every argument by reference.
using Flag = const char*;
using Int = const int&;

struct {
  void (*gesdd)(Flag, Int m, Int n, double* a, Int, double* s, double* u, Int, double* vt, Int, double* work, Int, int*,
                int& info);
  void (*syevd)(Flag, Flag, Int n, double* a, Int, double* values, double* work, Int, int* int_work, Int, int& info);
  void (*geqrf)(Int m, Int n, double* a, Int, double* tau, double* work, Int, int& info);
  void (*orgqr)(Int m, Int n, Int k, double* a, Int, double* tau, double* work, Int, int& info);
  void (*potrf)(Flag, Int n, double* a, Int, int& info);
  void (*trtrs)(Flag, Flag, Flag, Int n, Int count, double* a, Int, double* b, Int, int& info);
  void (*trtri)(Flag, Flag, Int n, double* a, Int, int& info);
} routines;

const auto& lapack() {
  require(routines.trtri, "LAPACK has not been loaded; call use_lapack first");
  return routines;
}

// Calls `routine(work, size)` to learn the size of work that it wants, and then with that.
template <class Routine>
void with_work(Workspace& space, const Routine& routine) {
  double size = 0;
  routine(&size, -1);
  require(size >= 1 && size < INT_MAX, "the matrix is too large for LAPACK's 32-bit sizes");
  routine(space.vector(size), size);
}

}  // namespace

void use_lapack(const std::function<void*(const char*)>& find) {
  const auto bind = [&](auto& routine, const char* name) {
    routine = reinterpret_cast<std::remove_reference_t<decltype(routine)>>(find(name));
  };
  bind(routines.gesdd, "dgesdd"), bind(routines.syevd, "dsyevd"), bind(routines.geqrf, "dgeqrf");
  bind(routines.orgqr, "dorgqr"), bind(routines.potrf, "dpotrf"), bind(routines.trtrs, "dtrtrs");
  bind(routines.trtri, "dtrtri");
}

Svd lapack_svd(Workspace& space, Matrix<double> a, bool vectors) {
  const int m = a.rows, n = a.columns;
  const auto columns = space.load(transposed(view(a))), u = space.matrix(vectors ? n : 0, m);
  const auto v = space.matrix(vectors ? n : 0, n);
  double* values = space.vector(n);
  int *int_work = space.vector<int>(8 * n), info = 0;
  with_work(space, [&](double* work, int size) {
    lapack().gesdd(vectors ? "S" : "N", m, n, columns.data, columns.step, values, u.data, u.step, v.data, v.step, work,
                   size, int_work, info);
  });
  require(info == 0, "the SVD did not converge");
  if (!vectors) return {{}, {}, values};
  return {{view(space.load(transposed(view(u))))}, {view(v)}, values};
}

Qr lapack_qr(Workspace& space, Matrix<double> a, bool with_q) {
  const int m = a.rows, n = a.columns, k = std::min(m, n);
  const auto columns = space.load(transposed(view(a)));
  double* tau = space.vector(k);
  int info = 0;
  with_work(space,
            [&](double* work, int size) { lapack().geqrf(m, n, columns.data, columns.step, tau, work, size, info); });
  const auto r = space.load(some_rows(transposed(view(columns)), 0, k));
  for (int i = 0; i < k; ++i) std::fill_n(row(r, i), i, 0.0);
  if (!with_q) return {{}, r};
  with_work(space, [&](double* work, int size) {
    lapack().orgqr(m, k, k, columns.data, columns.step, tau, work, size, info);
  });
  return {space.load(transposed(some_rows(view(columns), 0, k))), r};
}

bool lapack_eigen(Workspace& space, Matrix<double> a, double* values, bool vectors) {
  const int n = a.rows, int_size = 3 + 5 * n;
  int *int_work = space.vector<int>(int_size), info = 0;
  with_work(space, [&](double* work, int size) {
    lapack().syevd(vectors ? "V" : "N", "L", n, a.data, a.step, values, work, size, int_work, int_size, info);
  });
  return info == 0;
}

bool lapack_cholesky(Matrix<double> a) {
  int info = 0;
  lapack().potrf("L", a.rows, a.data, a.step, info);
  return info == 0;
}

void lapack_divide(Matrix<double> a, Matrix<double> r) {
  int info = 0;
  lapack().trtrs("L", "N", "N", r.rows, a.rows, r.data, r.step, a.data, a.step, info);
}

bool lapack_invert_triangle(Matrix<double> a) {
  int info = 0;
  lapack().trtri("L", "N", a.rows, a.data, a.step, info);
  return info == 0;
}

}  // namespace headscope::linalg
