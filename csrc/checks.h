// Argument checks. A failure reaches Python as a ValueError.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "array.h"

namespace headscope {

constexpr int64_t kAny = -1;  // in an expected shape: any size

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

inline std::string shape_text(const int64_t* sizes, size_t dims) {
  std::string text;
  for (size_t i = 0; i < dims; ++i) text += (i ? ", " : "") + (sizes[i] == kAny ? "any" : std::to_string(sizes[i]));
  return "[" + text + "]";
}

using Shape = std::initializer_list<int64_t>;
using Dtypes = std::initializer_list<Dtype>;

// An array that was not given passes.
inline void check_input(const char* name, const Array& array, Dtypes dtypes, Shape shape) {
  if (!array.data) return;
  require(array.aligned, "an array's address must be a multiple of its element size");
  if (std::find(dtypes.begin(), dtypes.end(), array.dtype) == dtypes.end())
    throw std::invalid_argument(std::string(name) + " has the wrong dtype");
  const auto fits = [](int64_t expected, int64_t size) { return expected == kAny || expected == size; };
  if (!std::equal(shape.begin(), shape.end(), array.shape, array.shape + array.dims, fits))
    throw std::invalid_argument(std::string(name) + " has shape " + shape_text(array.shape, array.dims) +
                                ", expected " + shape_text(shape.begin(), shape.size()));
}

inline void check_output(const char* name, const Array& array, Dtypes dtypes, Shape shape) {
  check_input(name, array, dtypes, shape);
  if (!array.data) return;
  bool repeats = false;
  for (int i = 0; i < array.dims; ++i) repeats |= array.shape[i] > 1 && array.stride[i] == 0;
  const bool empty = std::count(array.shape, array.shape + array.dims, 0) > 0;
  if (repeats && !empty) throw std::invalid_argument(std::string(name) + " must not be broadcast");
}

}  // namespace headscope
