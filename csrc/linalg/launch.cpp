#include "launch.h"

#include <climits>
#include <cmath>

#include "svd.h"

namespace headscope::linalg {
namespace {

constexpr int64_t kBlock = 48;   // rows that stay in cache from one step to the next
constexpr int kMaxThreads = 64;  // SciPy's OpenBLAS has buffers for this many callers

void check_batch(const char* name, const Array& a) {
  require(a.data, "a required array is missing");
  check_input(name, a, {Dtype::float32, Dtype::float64}, {kAny, kAny, kAny});
  require(a.shape[1] > 0 && a.shape[2] > 0, "a matrix must have rows and columns");
  require(a.shape[1] < INT_MAX / 16 && a.shape[2] < INT_MAX / 16, "a matrix can have at most 2^27 rows and columns");
}

void check_dense_output(const char* name, const Array& a, Dtype dtype, Shape shape) {
  require(a.data, "a required array is missing");
  check_output(name, a, {dtype}, shape);
  int64_t step = dtype == Dtype::float32 ? 4 : 8;
  for (int i = a.dims - 1; i >= 0; step *= a.shape[i--])
    require(a.shape[i] < 2 || a.stride[i] == step, "an output must be dense");
}

// Calls body(T{}) with the array's element type.
template <class Body>
void with_type(const Array& a, const Body& body) {
  a.dtype == Dtype::float32 ? body(float{}) : body(double{});
}

template <class T>
View<T> item(const Array& batch, int64_t i) {
  constexpr int64_t kBytes = sizeof(T);
  return {&at<T>(batch, i), batch.shape[1], batch.shape[2], batch.stride[1] / kBytes, batch.stride[2] / kBytes};
}

// Runs body(workspace, 0 .. count - 1).
template <class Body>
void for_each_task(int64_t count, const std::string& isa, Threads threads, const Body& body) {
  const Kernel& kernel = choose_kernel(isa);
  threads.count = std::clamp(threads.count, 1, kMaxThreads);
  const int64_t run =
      std::clamp<int64_t>(count / (64 * threads.count), 1, 16);  // tiny matrices are handed out together
  parallel_for(ceil_div(count, run), threads, [&](int64_t index) {
    for (int64_t task = index * run; task < std::min(count, (index + 1) * run); ++task) {
      Workspace space(kernel);
      body(space, task);
    }
  });
}

// The size of the pieces that give every thread some of `total`.
int64_t share(int64_t total, Threads threads, int64_t least, int64_t most) {
  return std::clamp(ceil_div(total, std::max(threads.count, 1)), least, std::max(least, most));
}

template <class T>
void store(Workspace& space, Columns columns, const double* signs, T* out) {
  if (!columns.mix.data) return space.routines<T>().store(columns.basis, signs, out);
  const View<double> basis = view(columns.basis);
  for (int64_t first = 0; first < basis.rows; first += kBlock) {
    Workspace inner(space.kernel);
    const auto block = inner.times(some_rows(basis, first, std::min(kBlock, basis.rows - first)), columns.mix);
    inner.routines<T>().store(block, signs, out + first * block.columns);
  }
}

// B^T B z = z for one irregular z. That costs a single row's work, and the whole of B^T B would cost r rows'.
template <class T>
void check_orthonormal(Workspace& space, Matrix<T> basis, Matrix<T> basis_rows) {
  const int64_t r = basis.columns;
  const auto probe = space.matrix<T>(1, r);
  for (int64_t j = 0; j < r; ++j) probe.data[j] = 1 + T(uint32_t(j * j * 2654435761u) * 0x1p-32);
  const auto back = space.times(view(space.times(view(probe), basis_rows)), basis);
  for (int64_t j = 0; j < r; ++j)
    require(std::abs(back.data[j] - probe.data[j]) < 2e-3 * std::sqrt(r),
            "the columns of the basis must be orthonormal; torch.linalg.qr(basis).Q makes them so");
}

template <class T>
void project(Workspace& space, View<T> rows, View<T> columns, T* out, bool keep) {
  const auto basis = space.load(columns), basis_rows = space.load(transposed(columns));
  check_orthonormal(space, basis, basis_rows);
  for (int64_t first = 0; first < rows.rows; first += kBlock) {
    Workspace inner(space.kernel);
    const auto block = inner.load(some_rows(rows, first, std::min(kBlock, rows.rows - first)));
    const auto coordinates = inner.times(view(block), basis);
    inner.routines<T>().multiply(view(coordinates), basis_rows, block, keep ? Product::assign : Product::subtract);
    for (int64_t i = 0; i < block.rows; ++i)
      std::copy_n(row(block, i), block.columns, out + (first + i) * block.columns);
  }
}

// `overlap` is a b^T.
template <class T>
void principal(Workspace& space, View<T> a, View<T> b, View<T> overlap, T* out, bool angles) {
  const Wanted wanted{std::min(a.rows, b.rows), false, std::is_same_v<T, float>};
  const double *cosines = dense_svd(space, overlap, wanted).values, *sines = nullptr;
  if (angles && cosines[0] > 0.7) {  // cosines lose small angles; sines are what b has outside a
    const auto outside = space.load(b);
    space.routines<T>().multiply(transposed(overlap), space.load(a), outside, Product::subtract);
    sines = dense_svd(space, view(outside), wanted).values;
  }
  for (int64_t k = 0; k < wanted.rank; ++k) {
    const double cosine = std::min(cosines[k], 1.0);
    out[k] = !angles ? cosine : sines ? std::atan2(sines[wanted.rank - 1 - k], cosine) : std::acos(cosine);
  }
}

}  // namespace

void run_svd(Array left, Array right, Array u, Array s, Array v, const std::string& isa, Threads threads) {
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
    for_each_task(B, isa, threads, [&](Workspace& space, int64_t i) {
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

void run_project(Array rows, Array basis, Array out, bool keep, const std::string& isa, Threads threads) {
  check_batch("rows", rows), check_batch("basis", basis);
  const int64_t B = rows.shape[0], n = rows.shape[1], d = rows.shape[2];
  check_input("basis", basis, {rows.dtype}, {B, d, kAny});
  check_dense_output("out", out, rows.dtype, {B, n, d});
  // Each task copies its basis, so tasks are large.
  const int64_t height = share(B * n, threads, 24, 768), down = ceil_div(n, height);
  with_type(rows, [&](auto zero) {
    using T = decltype(zero);
    for_each_task(B * down, isa, threads, [&](Workspace& space, int64_t task) {
      const int64_t i = task / down, first = task % down * height;
      const View<T> part = some_rows(item<T>(rows, i), first, std::min(height, n - first));
      project(space, part, item<T>(basis, i), &at<T>(out, i, first), keep);
    });
  });
}

void run_principal(Array first, Array second, Array out, bool angles, const std::string& isa, Threads threads) {
  check_batch("first", first), check_batch("second", second);
  const int64_t M = first.shape[0], r = first.shape[1], d = first.shape[2], N = second.shape[0], s = second.shape[1];
  check_input("second", second, {first.dtype}, {kAny, kAny, d});
  require(std::max(r, s) <= d && (!angles || r >= s), "a basis has at most d rows, and for angles the first has more");
  require(N < 2 || second.stride[0] == s * second.stride[1], "the rows of second must be evenly spaced");
  check_dense_output("out", out, first.dtype, {M, N, std::min(r, s)});
  // A task lays a few of the second bases side by side, and multiplies many of the first by them.
  const int64_t width = share(N, threads, 1, 128 / s), across = ceil_div(N, width);
  const int64_t height = share(M * across, threads, 1, 64), down = ceil_div(M, height);
  with_type(first, [&](auto zero) {
    using T = decltype(zero);
    for_each_task(down * across, isa, threads, [&](Workspace& space, int64_t task) {
      const int64_t top = task / across * height, left = task % across * width, count = std::min(width, N - left);
      const auto columns = space.load(transposed(some_rows(item<T>(second, left), 0, count * s)));
      for (int64_t i = top; i < std::min(top + height, M); ++i) {
        Workspace for_row(space.kernel);
        const auto overlaps = for_row.times(item<T>(first, i), columns);
        for (int64_t j = 0; j < count; ++j) {
          Workspace for_pair(space.kernel);
          const View<T> overlap{overlaps.data + j * s, r, s, overlaps.step, 1};
          principal(for_pair, item<T>(first, i), item<T>(second, left + j), overlap, &at<T>(out, i, left + j), angles);
        }
      }
    });
  });
}

}  // namespace headscope::linalg
