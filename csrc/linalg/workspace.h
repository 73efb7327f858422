// One task's working matrices, and the routines of the chosen instruction set that fill them.
#pragma once

#include <algorithm>
#include <memory>
#include <type_traits>
#include <vector>

#include "attention/launch.h"
#include "checks.h"
#include "matrix.h"

namespace headscope::linalg {

inline const Kernel& choose_kernel(const std::string& isa) {
  attention::check_instruction_set(isa);
#if defined(__x86_64__)
  if (isa != "baseline") return isa == "avx2" ? avx2_kernel : avx512_kernel;
#endif
  return baseline_kernel;
}

// Matrices last as long as the workspace that made them. Workspaces of one thread nest.
class Workspace {
 public:
  explicit Workspace(const Kernel& kernel) : kernel(kernel), pool_(thread_pool()), first_(pool_.used) {}
  Workspace(const Workspace&) = delete;
  ~Workspace() {
    for (; pool_.used > first_; --pool_.used)
      if (Buffer& buffer = pool_.buffers[pool_.used - 1]; buffer.lines * sizeof(Line) > kKeptBytes) buffer = {};
  }

  const Kernel& kernel;

  template <class T>
  const Routines<T>& routines() const {
    if constexpr (std::is_same_v<T, float>)
      return kernel.floats;
    else
      return kernel.doubles;
  }

  // Uninitialised.
  template <class T = double>
  Matrix<T> matrix(int64_t rows, int64_t columns) {
    // An odd number of cache lines to a row spreads a column over the whole cache.
    const int64_t lines = (columns * sizeof(T) + kRowBytes - 1) / kRowBytes | 1;
    if (pool_.used == pool_.buffers.size()) pool_.buffers.emplace_back();
    Buffer& buffer = pool_.buffers[pool_.used++];
    if (const size_t needed = std::max<int64_t>(rows, 1) * lines; buffer.lines < needed)
      buffer = {std::unique_ptr<Line[]>(new Line[needed]), needed};
    return {reinterpret_cast<T*>(buffer.data.get()), rows, columns, lines * int64_t(kRowBytes / sizeof(T))};
  }

  template <class T = double>
  T* vector(int64_t size) {
    return matrix<T>(1, size).data;
  }

  template <class T>
  Matrix<T> load(View<T> from) {
    return filled<T>(from, routines<T>().load);
  }

  template <class T>
  Matrix<double> widen(View<T> from) {
    return filled<double>(from, routines<T>().widen);
  }

  template <class T>
  Matrix<T> times(View<T> a, Matrix<T> b, Product product = Product::assign) {
    const Matrix<T> c = matrix<T>(a.rows, b.columns);
    routines<T>().multiply(a, b, c, product);
    return c;
  }

  // As `times`, for a with dense rows, and b with dense rows or columns.
  template <class T>
  Matrix<T> times_unpacked(View<T> a, View<T> b, Product product = Product::assign) {
    const Matrix<T> c = matrix<T>(a.rows, b.columns);
    routines<T>().multiply_unpacked(a, b, {}, c, product == Product::upper);
    return c;
  }

  // `a` itself if its rows are dense, and otherwise a copy.
  template <class T>
  View<T> with_dense_rows(View<T> a) {
    return a.column_step == 1 ? a : view(load(a));
  }

 private:
  // Buffers are kept between calls, since fresh pages would cost more than a small matrix does.
  static constexpr size_t kKeptBytes = 8 << 20;
  struct alignas(kRowBytes) Line {
    char bytes[kRowBytes];
  };
  struct Buffer {
    std::unique_ptr<Line[]> data;
    size_t lines = 0;
  };
  struct Pool {
    std::vector<Buffer> buffers;
    size_t used = 0;
  };

  static Pool& thread_pool() {
    thread_local Pool pool;
    return pool;
  }

  template <class To, class From>
  Matrix<To> filled(View<From> from, bool (*copy)(View<From>, Matrix<To>)) {
    const Matrix<To> to = matrix<To>(from.rows, from.columns);
    require(copy(from, to), "the input holds NaN or infinity; every value must be finite");
    return to;
  }

  Pool& pool_;
  const size_t first_;
};

}  // namespace headscope::linalg
