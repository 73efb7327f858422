#include "launch.h"

#include "svd.h"
#include "tasks.h"

namespace headscope::linalg {
namespace {

template <class T>
void store(Workspace& space, Columns columns, const double* signs, T* out) {
  if (!columns.mix.data) return space.routines<T>().store(columns.basis, signs, out);
  const View<double> basis = columns.basis;
  for (int64_t first = 0; first < basis.rows; first += kBlock) {
    Workspace inner(space.kernel);
    const auto block = inner.times(some_rows(basis, first, std::min(kBlock, basis.rows - first)), columns.mix);
    inner.routines<T>().store(view(block), signs, out + first * block.columns);
  }
}

}  // namespace

void run_svd(Array left, Array right, Array u, Array s, Array vh, const std::string& isa, Threads threads) {
  left = with_dims(left, 3), right = with_dims(right, 3), s = with_dims(s, 2);
  u = with_dims(u, 3);
  Array v = with_dims(vh, 3);
  std::swap(v.shape[1], v.shape[2]), std::swap(v.stride[1], v.stride[2]);
  check_batch("left", left);
  if (right.data) check_batch("right", right);
  const int64_t B = left.shape[0], m = left.shape[1], k = left.shape[2], n = right.data ? right.shape[2] : k;
  const int64_t rank = s.shape[1];
  check_input("right", right, {left.dtype}, {B, k, kAny});
  check_dense_output("s", s, left.dtype, {B, kAny});
  require(rank >= 1 && rank <= std::min({m, k, n}), "the rank must be 1 to the smallest dimension");
  const Wanted wanted{rank, u.data || v.data, left.dtype == Dtype::float32};
  if (wanted.vectors)
    check_dense_output("u", u, left.dtype, {B, m, rank}), check_dense_output("v", v, left.dtype, {B, n, rank});
  with_type(left, [&](auto zero) {
    using T = decltype(zero);
    for_each_task(B, isa, for_work(30.0 * B * (m + n + 8) * k, threads), [&](Workspace& space, int64_t i) {
      const View<T> a = item<T>(left, i);
      const Svd svd = right.data
                          ? product_svd(space, space.widen(a), space.widen(transposed(item<T>(right, i))), wanted)
                          : dense_svd(space, a, wanted);
      std::copy_n(svd.values, rank, &at<T>(s, i));
      if (!wanted.vectors) return;
      double* signs = space.vector(rank);
      std::fill_n(signs, rank, 1.0);
      store(space, svd.u, signs, &at<T>(u, i));
      space.routines<T>().fix_signs(&at<T>(u, i), m, rank, signs, space.vector<T>(2 * rank));
      store(space, svd.v, signs, &at<T>(v, i));
    });
  });
}

void run_r_factor(Array a, Array r, const std::string& isa, Threads threads) {
  check_batch("a", a);
  check_dense_output("r", r, a.dtype, {a.shape[0], std::min(a.shape[1], a.shape[2]), a.shape[2]});
  with_type(a, [&](auto zero) {
    using T = decltype(zero);
    for_each_task(a.shape[0], isa, threads, [&](Workspace& space, int64_t i) {
      const auto factor = r_factor(space, space.widen(item<T>(a, i)), a.dtype == Dtype::float32);
      for (int64_t j = 0; j < factor.rows; ++j) std::copy_n(row(factor, j), factor.columns, &at<T>(r, i, j));
    });
  });
}

}  // namespace headscope::linalg
