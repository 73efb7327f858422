// A strided view of a caller's buffer.
#pragma once

#include <cstdint>

namespace headscope {

enum class Dtype { float32, float64, float16, bfloat16, int32, boolean, int64 };

constexpr int kMaxDims = 4;

// Plain data with no member functions: code for several instruction sets includes this header.
struct Array {
  char* data = nullptr;  // null: the argument was not given
  Dtype dtype = Dtype::float32;
  bool aligned = true;  // the address is a multiple of the element size
  int dims = 0;
  int64_t shape[kMaxDims] = {};
  int64_t stride[kMaxDims] = {};  // in bytes
};

template <class T>
static inline T& at(const Array& array, int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) {
  const int64_t* stride = array.stride;
  return *reinterpret_cast<T*>(array.data + i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3]);
}

}  // namespace headscope
