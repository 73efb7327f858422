// What the entry points share: checks of a batch, its matrices, and the loop over tasks.
#pragma once

#include <climits>

#include "parallel.h"
#include "workspace.h"

namespace headscope::linalg {

constexpr int64_t kBlock = 48;   // rows that stay in cache from one step to the next
constexpr int kMaxThreads = 64;  // SciPy's OpenBLAS has buffers for this many callers

// Adds leading axes of size 1, up to `dims` in all.
inline Array with_dims(Array a, int dims) {
  for (; a.data && a.dims < dims; ++a.dims) {
    for (int i = a.dims; i > 0; --i) a.shape[i] = a.shape[i - 1], a.stride[i] = a.stride[i - 1];
    a.shape[0] = 1, a.stride[0] = 0;
  }
  return a;
}

inline void check_batch(const char* name, const Array& a) {
  require(a.data, "a required array is missing");
  check_input(name, a, {Dtype::float32, Dtype::float64}, {kAny, kAny, kAny});
  require(a.shape[1] > 0 && a.shape[2] > 0, "a matrix must have rows and columns");
  require(a.shape[1] < INT_MAX / 16 && a.shape[2] < INT_MAX / 16, "a matrix can have at most 2^27 rows and columns");
}

inline bool is_dense(const Array& a) {
  int64_t step = a.dtype == Dtype::float32 ? 4 : 8;
  for (int i = a.dims - 1; i >= 0; step *= a.shape[i--])
    if (a.shape[i] > 1 && a.stride[i] != step) return false;
  return true;
}

inline void check_dense_output(const char* name, const Array& a, Dtype dtype, Shape shape) {
  require(a.data, "a required array is missing");
  check_output(name, a, {dtype}, shape);
  require(is_dense(a), "an output must be dense");
}

// Calls body(T{}) with the array's element type.
template <class Body>
void with_type(const Array& a, const Body& body) {
  a.dtype == Dtype::float32 ? body(float{}) : body(double{});
}

template <class T>
View<T> item(const Array& batch, int64_t i) {
  constexpr int64_t kBytes = sizeof(T);
  const int64_t rows = batch.shape[1], columns = batch.shape[2];
  const int64_t row_step = batch.stride[1] / kBytes, column_step = batch.stride[2] / kBytes;
  return {&at<T>(batch, i), rows, columns, rows > 1 ? row_step : 1, columns > 1 ? column_step : 1};
}

// Waking the other threads takes a few microseconds, so less work than that stays on this one.
inline Threads for_work(double multiplications, Threads threads) {
  return multiplications < 3e4 ? Threads{1, threads.poll} : threads;
}

// Runs body(workspace, 0 .. count - 1).
template <class Body>
void for_each_task(int64_t count, const std::string& isa, Threads threads, const Body& body) {
  const Kernel& kernel = choose_kernel(isa);
  threads.count = std::clamp(threads.count, 1, kMaxThreads);
  const int64_t most = std::clamp<int64_t>(count / (64 * threads.count), 1, 16);  // tiny matrices go together
  parallel_for_runs(count, most, threads, [&](int64_t task) {
    Workspace space(kernel);
    body(space, task);
  });
}

// The size of the pieces that give every thread some of `total`.
inline int64_t share(int64_t total, Threads threads, int64_t least, int64_t most) {
  return std::clamp(ceil_div(total, std::max(threads.count, 1)), least, std::max(least, most));
}

}  // namespace headscope::linalg
