// DLPack is how torch describes a tensor's memory to code that is not linked with it. Its layout never changes.
#pragma once

#include "checks.h"

namespace headscope {

struct DlpackTensor {
  char* data;
  int32_t device_kind, device_index, dims;
  uint8_t number_kind, bits;
  uint16_t lanes;
  const int64_t *shape, *steps;  // steps count elements; a dense tensor may have none
  uint64_t byte_offset;
};

inline Dtype dtype_of(const DlpackTensor& tensor) {
  constexpr int kInteger = 0, kFloat = 2, kBfloat = 4, kBoolean = 6;
  constexpr struct {
    int kind, bits;
    Dtype dtype;
  } kKnown[] = {{kFloat, 32, Dtype::float32},   {kFloat, 64, Dtype::float64}, {kFloat, 16, Dtype::float16},
                {kBfloat, 16, Dtype::bfloat16}, {kInteger, 32, Dtype::int32}, {kInteger, 64, Dtype::int64},
                {kBoolean, 8, Dtype::boolean}};
  for (const auto& known : kKnown)
    if (known.kind == tensor.number_kind && known.bits == tensor.bits && tensor.lanes == 1) return known.dtype;
  throw std::invalid_argument("an array must be float32, float64, float16, bfloat16, int32, int64 or bool");
}

inline Array to_array(const DlpackTensor& tensor) {
  constexpr int kCpu = 1, kPinnedCpu = 3;
  require(tensor.device_kind == kCpu || tensor.device_kind == kPinnedCpu, "an array must be on the CPU");
  require(tensor.dims >= 1 && tensor.dims <= kMaxDims, "an array must have 1 to 4 dimensions");
  Array array;
  array.dtype = dtype_of(tensor);
  array.dims = tensor.dims;
  const int64_t size = tensor.bits / 8;
  int64_t elements = 1;
  for (int i = array.dims - 1; i >= 0; elements *= array.shape[i--]) {
    array.shape[i] = tensor.shape[i];
    const int64_t dense = i == array.dims - 1 ? size : array.stride[i + 1] * array.shape[i + 1];
    array.stride[i] =
        tensor.steps && array.shape[i] > 1 ? size * tensor.steps[i] : dense;  // a lone entry's is arbitrary
  }
  require(tensor.data || !elements, "a tensor must have memory of its own");
  alignas(8) static char nothing[8];  // an empty tensor may have no address, and null would mean that it was left out
  array.data = tensor.data ? tensor.data + tensor.byte_offset : nothing;
  array.aligned = reinterpret_cast<uintptr_t>(array.data) % size == 0;
  return array;
}

}  // namespace headscope
