// The inner loops of the linear algebra, compiled once per instruction set. No standard library code is used here.
#include "bidiagonal.h"
#include "doubles.h"
#include "unpacked.h"

namespace headscope::linalg {
namespace {

// a[First], b[First], a[First + 1], b[First + 1], ..., where an element is two lanes.
template <int First, size_t... I>
HEADSCOPE_INLINE Floats interleave_doubles(Floats a, Floats b, std::index_sequence<I...>) {
  return shuffle<(2 * (First + I / 4) + I % 2 + I / 2 % 2 * kLanes)...>(a, b);
}

HEADSCOPE_INLINE void transpose_doubles(Floats (&rows)[kLanes / 2]) {
  constexpr int kSide = kLanes / 2, kHalf = kSide / 2;
  constexpr auto kEach = std::make_index_sequence<kLanes>();
  UNROLLED_FOR (int round = 0; round < __builtin_ctz(kSide); ++round) {
    Floats mixed[kSide];
    UNROLLED_FOR (int i = 0; i < kHalf; ++i) {
      mixed[2 * i] = interleave_doubles<0>(rows[i], rows[i + kHalf], kEach);
      mixed[2 * i + 1] = interleave_doubles<kHalf>(rows[i], rows[i + kHalf], kEach);
    }
    UNROLLED_FOR (int i = 0; i < kSide; ++i) rows[i] = mixed[i];
  }
}

// Copies the squares of one vector to a side that fit into a matrix whose columns are dense, a band of rows at a time.
template <class From, class To>
void copy_squares(View<From> from, Matrix<To> to, int64_t rows, int64_t columns) {
  constexpr int64_t kBand = 256, kSide = Simd<From>::kWidth;
  for (int64_t top = 0; top < rows; top += kBand)
    for (int64_t j = 0; j < columns; j += kSide)
      for (int64_t i = top; i < min(rows, top + kBand); i += kSide) {
        Floats square[kSide];
        UNROLLED_FOR (int k = 0; k < kSide; ++k)
          __builtin_memcpy(&square[k], from.data + i + (j + k) * from.column_step, sizeof(Floats));
        if (j + kSide < columns)  // the hardware does not follow this many streams
          UNROLLED_FOR (int k = 0; k < kSide; ++k)
            __builtin_prefetch(from.data + i + (j + kSide + k) * from.column_step, 0, 2);
        if constexpr (sizeof(From) == sizeof(float))
          transpose(square, 1, square, 1);
        else
          transpose_doubles(square);
        UNROLLED_FOR (int k = 0; k < kSide; ++k) {
          if constexpr (sizeof(To) == sizeof(From))
            *reinterpret_cast<Floats*>(row(to, i + k) + j) = square[k];
          else
            *reinterpret_cast<Doubles*>(row(to, i + k) + j) = widen(square[k]);
        }
      }
}

template <class From, class To>
bool load(View<From> from, Matrix<To> to) {
  int64_t square_rows = 0, square_columns = 0;
  if (from.row_step == 1 && from.column_step != 1) {
    constexpr int kSide = Simd<From>::kWidth;
    square_rows = to.rows / kSide * kSide, square_columns = to.columns / kSide * kSide;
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

constexpr int64_t kNarrow = 8;  // with fewer columns, loops run down them, since a loop along a row would be too short

// The first entry of largest magnitude in a column.
template <class T>
T largest_entry(const T* column, int64_t rows, int64_t step) {
  T largest = 0, magnitude = 0;
  for (int64_t i = 0; i < rows; ++i)
    if (const T entry = column[i * step]; __builtin_expect_with_probability(max(entry, -entry) > magnitude, 0, 1.0))
      largest = entry, magnitude = max(entry, -entry);
  return largest;
}

template <class T>
void fix_signs(T* __restrict a, int64_t rows, int64_t columns, double* signs, T* __restrict work) {
  if (columns < kNarrow) {
    for (int64_t j = 0; j < columns; ++j) {
      signs[j] = largest_entry(a + j, rows, columns) < 0 ? -1 : 1;
      if (signs[j] < 0)
        for (int64_t i = 0; i < rows; ++i) a[i * columns + j] *= -1;
    }
    return;
  }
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
void store(View<double> from, const double* __restrict signs, T* __restrict to) {
  const auto copy = [=](int64_t i, int64_t j) INLINED {
    to[i * from.columns + j] = T(from.data[i * from.row_step + j * from.column_step] * signs[j]);
  };
  if (from.columns < kNarrow)
    for (int64_t j = 0; j < from.columns; ++j)
      for (int64_t i = 0; i < from.rows; ++i) copy(i, j);
  else
    for (int64_t i = 0; i < from.rows; ++i)
      for (int64_t j = 0; j < from.columns; ++j) copy(i, j);
}

template <class T>
constexpr Routines<T> kRoutines{load<T, T>, load<T, double>, multiply<T>, multiply_unpacked<T>, store<T>, fix_signs<T>};

}  // namespace

const Kernel HEADSCOPE_KERNEL{kRoutines<float>, kRoutines<double>, eigen, small_svd};

}  // namespace headscope::linalg
