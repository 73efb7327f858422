// Projections and principal angles.
#include <cmath>
#include <limits>

#include "launch.h"
#include "svd.h"
#include "tasks.h"

namespace headscope::linalg {
namespace {

// The basis in a layout that suits its products with `rows` vectors: dense columns, or dense rows that are long.
template <class T>
View<T> readable(Workspace& space, View<T> basis, int64_t rows) {
  if (basis.row_step == 1 || (basis.column_step == 1 && basis.columns >= 16 * rows)) return basis;
  return transposed(view(space.load(transposed(basis))));
}

// B^T B z = z for one irregular z. That costs a single row's work, and the whole of B^T B would cost r rows'.
template <class T>
void check_orthonormal(Workspace& space, View<T> basis) {
  const int64_t r = basis.columns;
  const auto probe = space.matrix<T>(1, r);
  for (int64_t j = 0; j < r; ++j) probe.data[j] = 1 + T(uint32_t(j * j * 2654435761u) * 0x1p-32);
  const auto back = space.times_unpacked(view(space.times_unpacked(view(probe), transposed(basis))), basis);
  for (int64_t j = 0; j < r; ++j)
    if (!(std::abs(back.data[j] - probe.data[j]) < 2e-3 * std::sqrt(r))) {
      space.load(basis);  // it refuses NaN and infinity in its own words
      require(false, "the columns of the basis must be orthonormal; torch.linalg.qr(basis).Q makes them so");
    }
}

template <class T>
void project_unpacked(Workspace& space, View<T> rows, View<T> basis, T* out, bool keep) {
  const int64_t d = rows.columns, step = std::max<int64_t>(4096 / d, kBlock / 4);
  for (int64_t first = 0; first < rows.rows; first += step) {
    Workspace inner(space.kernel);
    const View<T> block = inner.with_dense_rows(some_rows(rows, first, std::min(step, rows.rows - first)));
    const auto coordinates = inner.times_unpacked(block, basis);
    bool is_finite = true;  // NaN or infinity in a row reaches all its coordinates
    for (int64_t i = 0; i < block.rows; ++i) is_finite &= std::isfinite(*row(coordinates, i));
    if (!is_finite) inner.load(block);
    const Matrix<T> result{out + first * d, block.rows, d, d};
    inner.routines<T>().multiply_unpacked(view(coordinates), transposed(basis), keep ? View<T>{} : block, result,
                                          false);
  }
}

template <class T>
void project_packed(Workspace& space, View<T> rows, View<T> columns, T* out, bool keep) {
  const auto basis = space.load(columns), basis_rows = space.load(transposed(columns));
  for (int64_t first = 0; first < rows.rows; first += kBlock) {
    Workspace inner(space.kernel);
    const auto block = inner.load(some_rows(rows, first, std::min(kBlock, rows.rows - first)));
    const auto coordinates = inner.times(view(block), basis);
    inner.routines<T>().multiply(view(coordinates), basis_rows, block, keep ? Product::assign : Product::subtract);
    for (int64_t i = 0; i < block.rows; ++i)
      std::copy_n(row(block, i), block.columns, out + (first + i) * block.columns);
  }
}

// Bases as rows, one after the other.
template <class T>
struct Bases {
  View<T> rows;
  int64_t count, size;

  View<T> some(int64_t first, int64_t number = 1) const { return some_rows(rows, first * size, number * size); }
};

// body(workspace, first[i], second[j], their product a b^T, the pair's number), for all pairs.
template <class T, class Body>
void for_each_pair(Bases<T> first, Bases<T> second, const std::string& isa, Threads threads, const Body& body) {
  const int64_t M = first.count, r = first.size, N = second.count, s = second.size;
  threads = for_work(1.0 * M * N * (r * s * first.rows.columns + 1000 * std::min(r, s)), threads);
  // A task multiplies a few of the first bases by a few of the second.
  const int64_t width = share(N, threads, 1, 64 / s), across = ceil_div(N, width);
  const int64_t height = share(M * across, threads, 1, 64 / r);
  for_each_task(ceil_div(M, height) * across, isa, threads, [&](Workspace& space, int64_t task) {
    const int64_t top = task / across * height, left = task % across * width;
    const int64_t down = std::min(height, M - top), along = std::min(width, N - left);
    const auto overlaps = space.times_unpacked(first.some(top, down), transposed(second.some(left, along)));
    for (int64_t i = 0; i < down; ++i)
      for (int64_t j = 0; j < along; ++j) {
        Workspace inner(space.kernel);
        const View<T> overlap{row(overlaps, i * r) + j * s, r, s, overlaps.step, 1};
        body(inner, first.some(top + i), second.some(left + j), overlap, (top + i) * N + left + j);
      }
  });
}

// Between the orthonormal rows of a and of b. `overlap` is a b^T.
template <class T>
void find_angles(Workspace& space, View<double> a, View<double> b, View<double> overlap, T* out) {
  if (a.rows < b.rows) return find_angles(space, b, a, transposed(overlap), out);
  const Wanted wanted{b.rows, false, std::is_same_v<T, float>};
  const int64_t shared = std::max<int64_t>(a.rows + b.rows - a.columns, 0);  // the subspaces must meet in so many
  std::fill_n(out, shared, T(0));
  if (shared == wanted.rank) return;
  const double *cosines = dense_svd(space, overlap, wanted).values, *sines = nullptr;
  if (cosines[shared] > (wanted.single ? 0.999 : 0.7)) {  // cosines lose small angles; sines are what b has outside a
    const auto outside = space.load(b);
    space.routines<double>().multiply(transposed(overlap), space.load(a), outside, Product::subtract);
    sines = dense_svd(space, view(outside), {wanted.rank - shared, false, wanted.single}).values;
  }
  for (int64_t k = shared; k < wanted.rank; ++k)
    out[k] = sines ? std::atan2(sines[wanted.rank - 1 - k], cosines[k]) : std::acos(cosines[k]);
}

void require_independent(bool holds, const char* name) {
  if (holds) return;
  throw std::invalid_argument("the columns of " + std::string(name) +
                              " are not independent; keep fewer, such as the top ones of batched_svd");
}

}  // namespace

void run_project(Array rows, Array basis, Array out, bool keep, const std::string& isa, Threads threads) {
  rows = with_dims(rows, 3), basis = with_dims(basis, 3), out = with_dims(out, 3);
  check_batch("rows", rows), check_batch("basis", basis);
  const int64_t B = rows.shape[0], n = rows.shape[1], d = rows.shape[2], r = basis.shape[2];
  check_input("basis", basis, {rows.dtype}, {B, d, kAny});
  check_dense_output("out", out, rows.dtype, {B, n, d});
  // Only the shape chooses the route. A task may copy its basis, so tasks are large; the last one checks the basis.
  const bool packs = n >= 128 && r >= 24;
  threads = for_work(0.5 * B * (n + 4) * (d + 64) * (r + 4), threads);
  const int64_t height = share(B * n, threads, packs ? 24 : 4, std::max<int64_t>(768, (1 << 16) / d));
  const int64_t tasks = ceil_div(n, height) + 1;
  with_type(rows, [&](auto zero) {
    using T = decltype(zero);
    for_each_task(B * tasks, isa, threads, [&](Workspace& space, int64_t task) {
      const int64_t i = task / tasks, first = task % tasks * height;
      const View<T> columns = item<T>(basis, i);
      if (first >= n) return check_orthonormal(space, readable(space, columns, 1));
      const View<T> part = some_rows(item<T>(rows, i), first, std::min(height, n - first));
      if (packs) return project_packed(space, part, columns, &at<T>(out, i, first), keep);
      project_unpacked(space, part, readable(space, columns, n), &at<T>(out, i, first), keep);
    });
  });
}

void run_cosines(Array first, Array second, Array out, const std::string& isa, Threads threads) {
  check_batch("first", first), check_batch("second", second);
  const int64_t M = first.shape[0], r = first.shape[1], d = first.shape[2], N = second.shape[0], s = second.shape[1];
  const int64_t rank = std::min(r, s);
  check_input("second", second, {first.dtype}, {kAny, kAny, d});
  require(std::max(r, s) <= d, "a basis has at most d rows");
  require(is_dense(first) && is_dense(second), "the bases must be dense");
  check_dense_output("out", out, first.dtype, {M, N, rank});
  with_type(first, [&](auto zero) {
    using T = decltype(zero);
    const Bases<T> a{{&at<T>(first, 0), M * r, d, d, 1}, M, r}, b{{&at<T>(second, 0), N * s, d, d, 1}, N, s};
    for_each_pair(a, b, isa, threads, [&](Workspace& space, View<T>, View<T>, View<T> overlap, int64_t pair) {
      const double* cosines = dense_svd(space, overlap, {rank, false, std::is_same_v<T, float>}).values;
      for (int64_t k = 0; k < rank; ++k) (&at<T>(out, 0))[pair * rank + k] = std::min(cosines[k], 1.0);
    });
  });
}

void run_angles(Array first, Array second, Array out, const std::string& isa, Threads threads) {
  first = with_dims(first, 3), second = with_dims(second, 3), out = with_dims(out, 3);
  check_batch("first", first), check_batch("second", second);
  const int64_t M = first.shape[0], d = first.shape[1], r = first.shape[2], N = second.shape[0], s = second.shape[2];
  const int64_t rank = std::min(r, s);
  check_input("second", second, {first.dtype}, {kAny, d, kAny});
  check_dense_output("out", out, first.dtype, {kAny, kAny, rank});
  require(out.shape[0] * out.shape[1] == M * N, "out must have a row for each pair");
  Workspace space(choose_kernel(isa));
  require_independent(r <= d, "first"), require_independent(s <= d, "second");
  const auto rows = space.matrix(M * r + N * s, d);
  with_type(first, [&](auto zero) {
    using T = decltype(zero);
    std::atomic<bool> failed[2] = {false, false};
    const double work = 2.0 * (M * r * (r + 8) + N * s * (s + 8)) * (d + 64);
    for_each_task(M + N, isa, for_work(work, threads), [&](Workspace& own, int64_t i) {
      const auto given = own.widen(transposed(i < M ? item<T>(first, i) : item<T>(second, i - M)));
      const Matrix<double> basis{row(rows, i < M ? i * r : M * r + (i - M) * s), given.rows, d, rows.step};
      if (!orthonormalise(own, given, std::is_same_v<T, float>, 4 * std::numeric_limits<T>::epsilon(), basis))
        failed[i >= M] = true;
    });
    require_independent(!failed[0], "first"), require_independent(!failed[1], "second");
    const Bases<double> a{view(rows), M, r}, b{some_rows(view(rows), M * r, N * s), N, s};
    for_each_pair(a, b, isa, threads, [&](Workspace& own, auto left, auto right, auto overlap, int64_t pair) {
      find_angles(own, left, right, overlap, &at<T>(out, 0) + pair * rank);
    });
  });
}

}  // namespace headscope::linalg
