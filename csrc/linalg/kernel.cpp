// The inner loops of the linear algebra, compiled once per instruction set. No standard library code is used here.
#include "doubles.h"
#include "eigen.h"
#include "few_rows.h"
#include "linear.h"

namespace headscope::linalg {
namespace {

// Copies the squares of kLanes that fit into a matrix whose columns are dense, a band of rows at a time.
template <class To>
void copy_squares(View<float> from, Matrix<To> to, int64_t rows, int64_t columns) {
  constexpr int64_t kBand = 256;
  for (int64_t top = 0; top < rows; top += kBand)
    for (int64_t j = 0; j < columns; j += kLanes)
      for (int64_t i = top; i < min(rows, top + kBand); i += kLanes) {
        Floats square[kLanes];
        UNROLLED_FOR (int k = 0; k < kLanes; ++k)
          __builtin_memcpy(&square[k], from.data + i + (j + k) * from.column_step, sizeof(Floats));
        if (j + kLanes < columns)  // the hardware does not follow this many streams
          UNROLLED_FOR (int k = 0; k < kLanes; ++k)
            __builtin_prefetch(from.data + i + (j + kLanes + k) * from.column_step, 0, 2);
        transpose(square, 1, square, 1);
        UNROLLED_FOR (int k = 0; k < kLanes; ++k) {
          if constexpr (sizeof(To) == sizeof(float))
            *reinterpret_cast<Floats*>(row(to, i + k) + j) = square[k];
          else
            *reinterpret_cast<Doubles*>(row(to, i + k) + j) = widen(square[k]);
        }
      }
}

template <class From, class To>
bool load(View<From> from, Matrix<To> to) {
  int64_t square_rows = 0, square_columns = 0;
  if constexpr (sizeof(From) == sizeof(float))
    if (from.row_step == 1 && from.column_step != 1) {
      square_rows = to.rows / kLanes * kLanes, square_columns = to.columns / kLanes * kLanes;
      copy_squares(from, to, square_rows, square_columns);
    }
  constexpr int kPadded = kRowBytes / sizeof(To), kWidth = Simd<To>::kWidth;
  const int64_t across = (to.columns + kPadded - 1) / kPadded * (kPadded / kWidth);
  decltype(*vectors(to.data) != 0) failed{};
  for (int64_t i = 0; i < to.rows; ++i) {
    const From* __restrict source = from.data + i * from.row_step;
    To* target = row(to, i);
    int64_t j = i < square_rows ? square_columns : 0;
    if (from.column_step == 1)
      for (; j + kWidth <= to.columns; j += kWidth) {
        typedef From Part __attribute__((vector_size(kWidth * sizeof(From)), aligned(sizeof(From))));
        *vectors(target + j) =
            __builtin_convertvector(*reinterpret_cast<const Part*>(source + j), typename Simd<To>::Vector);
      }
    for (int64_t rest = j / kWidth; rest < across; ++rest) vectors(target)[rest] = typename Simd<To>::Vector{};
    for (; j < to.columns; ++j) target[j] = source[j * from.column_step];
  }
  for (int64_t i = 0; i < to.rows; ++i)
    for (int64_t j = 0; j < across; ++j) failed |= vectors(row(to, i))[j] * 0 != 0;  // NaN for NaN and infinity
  for (int lane = 0; lane < kWidth; ++lane)
    if (failed[lane]) return false;
  return true;
}

template <class T>
void fix_signs(T* __restrict a, int64_t rows, int64_t columns, double* signs, T* __restrict work) {
  T *largest = work, *sign = work + columns;
  for (int64_t j = 0; j < columns; ++j) largest[j] = 0;
  for (int64_t i = 0; i < rows; ++i)
    for (int64_t j = 0; j < columns; ++j) {
      const T entry = a[i * columns + j], held = largest[j];
      largest[j] = max(entry, -entry) > max(held, -held) ? entry : held;
    }
  for (int64_t j = 0; j < columns; ++j) signs[j] = sign[j] = largest[j] < 0 ? -1 : 1;
  for (int64_t i = 0; i < rows; ++i)
    for (int64_t j = 0; j < columns; ++j) a[i * columns + j] *= sign[j];
}

template <class T>
void store(Matrix<double> from, const double* __restrict signs, T* __restrict to) {
  for (int64_t i = 0; i < from.rows; ++i)
    for (int64_t j = 0; j < from.columns; ++j) to[i * from.columns + j] = T(row(from, i)[j] * signs[j]);
}

template <class T>
constexpr Routines<T> kRoutines{load<T, T>, load<T, double>, multiply<T>, store<T>, fix_signs<T>};

}  // namespace

const Kernel HEADSCOPE_KERNEL{kRoutines<float>, kRoutines<double>, eigen,   linear,
                              stream_outputs,   stream_inputs,     add_sums};

}  // namespace headscope::linalg
