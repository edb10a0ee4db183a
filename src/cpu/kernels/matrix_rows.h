// Reads and writes runs of a matrix's elements, in any dtype and at any stride, as vectors.
#pragma once

#include "core/product.h"
#include "cpu/simd/memory.h"

namespace softlane::cpu::SOFTLANE_ISA {

using core::ProductOperand;
using core::StridedMatrix;

SOFTLANE_INLINE std::int64_t least(std::int64_t a, std::int64_t b) { return a < b ? a : b; }

/// How many parts of `size` it takes to hold `count`.
SOFTLANE_INLINE std::int64_t parts(std::int64_t count, std::int64_t size) {
  return (count + size - 1) / size;
}

/// Calls `f(i)` for each i below kCount, with no loop, so that arrays can stay in registers.
template <int kCount, class F>
SOFTLANE_INLINE void unrolled(F&& f) {
  [&]<int... I>(std::integer_sequence<int, I...>) SOFTLANE_INLINE_LAMBDA { (f(I), ...); }
  (std::make_integer_sequence<int, kCount>());
}

SOFTLANE_INLINE std::ptrdiff_t element_bytes(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

/// Whether the elements of a row lie side by side.
SOFTLANE_INLINE bool has_dense_rows(const StridedMatrix& x) {
  return x.column_stride == element_bytes(x.dtype);
}

/// The nearest T, with ties to even as in a cast of PyTorch's.
template <class T, class Real>
SOFTLANE_INLINE Vec<Real> rounded_to(const Vec<Real>& x) {
  using V = Vec<Real>;
  if constexpr (std::is_same_v<T, BFloat16>) {
    const simd::U32 bits = V::to_bits(x.part[0]);
    const V rounded(V::from_bits((bits + 0x7fffU + ((bits >> 16U) & 1U)) & 0xffff'0000U));
    return select(equal(x, x), rounded, V(__builtin_nanf("")));
  } else if constexpr (std::is_same_v<T, Float16>) {
    const simd::Bytes halves = simd::narrow(x.part[0], x.part[0], T{});
    return load<T, V>(&halves);
  } else {
    return x;
  }
}

template <class T, class Real>
SOFTLANE_INLINE T rounded_scalar(Real x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return core::to_bfloat16_even(static_cast<float>(x));
  } else {
    return core::convert<T>(x);
  }
}

/// Reads adjacent elements of type T, and rounds them to Precision. A reader gives the first
/// `count` elements at `from`, and zeros in the other lanes. The count may be any number.
template <class T, class Precision = T>
struct DenseReader {
  using V = Vec<ComputeType<T>>;
  static constexpr bool kReadsBFloat16 = std::is_same_v<T, BFloat16>;

  SOFTLANE_INLINE static std::ptrdiff_t stride() { return sizeof(T); }

  SOFTLANE_INLINE V operator()(const std::byte* from, std::int64_t count) const {
    V x(0);
    if (count >= V::kSize) [[likely]] {
      x = load<T, V>(from);
    } else if (count > 0) {
      const V end(static_cast<typename V::Real>(count));
      x = select(less(V::iota(), end), load_first<T>(from, static_cast<int>(count)), x);
    }
    if constexpr (std::is_same_v<T, Precision>) return x;
    return rounded_to<Precision>(x);
  }
};

/// The reader of any other operand, which takes an element at a time.
template <class Real>
struct GatheringReader {
  using V = Vec<Real>;
  static constexpr bool kReadsBFloat16 = false;

  const ProductOperand& operand;

  SOFTLANE_INLINE std::ptrdiff_t stride() const { return operand.values.column_stride; }

  [[gnu::noinline]] V operator()(const std::byte* from, std::int64_t count) const {
    V x(0);
    core::with_floating(operand.values.dtype, [&]<class T>(std::type_identity<T> /*type*/) {
      for (int i = 0; i < least(count, V::kSize); ++i) {
        x.set_lane(i, core::convert<Real>(core::load_unaligned<T>(from + i * stride())));
      }
    });
    if constexpr (std::is_same_v<Real, float>) {
      if (operand.precision == DType::kBFloat16) return rounded_to<BFloat16>(x);
      if (operand.precision == DType::kFloat16) return rounded_to<Float16>(x);
    }
    return x;
  }
};

/// Calls `f` with the reader for the rows of `x`.
template <class Real, class F>
SOFTLANE_INLINE void with_reader(const ProductOperand& x, F&& f) {
  const DType dtype = x.values.dtype;
  if (has_dense_rows(x.values)) {
    if constexpr (std::is_same_v<Real, double>) {
      if (dtype == DType::kFloat64) return f(DenseReader<double>{});
    } else if (dtype == DType::kFloat32) {
      if (x.precision == DType::kBFloat16) return f(DenseReader<float, BFloat16>{});
      if (x.precision == DType::kFloat16) return f(DenseReader<float, Float16>{});
      return f(DenseReader<float>{});
    } else if (x.precision == dtype || x.precision == DType::kFloat32) {
      if (dtype == DType::kBFloat16) return f(DenseReader<BFloat16>{});
      if (dtype == DType::kFloat16) return f(DenseReader<Float16>{});
    }
  }
  f(GatheringReader<Real>{x});
}

template <class Real>
[[gnu::noinline]] void scatter(const StridedMatrix& matrix, std::byte* to, const Vec<Real>& x,
                               int count) {
  core::with_floating(matrix.dtype, [&]<class T>(std::type_identity<T> /*type*/) {
    for (int i = 0; i < count; ++i) {
      core::store_unaligned(to + i * matrix.column_stride, rounded_scalar<T>(x.lane(i)));
    }
  });
}

/// Calls `f` with `write(to, x, count)`, which writes 1 to kLanes elements of a row of `matrix`.
template <class Real, class F>
SOFTLANE_INLINE void with_writer(const StridedMatrix& matrix, F&& f) {
  const auto dense = [&]<class T>(T /*type*/) SOFTLANE_INLINE_LAMBDA {
    f([](std::byte* to, const Vec<Real>& x, int count) SOFTLANE_INLINE_LAMBDA {
      // The store's own rounding to bfloat16 would take ties away from zero.
      store_first<T>(to, std::is_same_v<T, BFloat16> ? rounded_to<T>(x) : x, count);
    });
  };
  if (has_dense_rows(matrix)) {
    if (matrix.dtype == dtype_of<Real>()) return dense(Real{});
    if constexpr (std::is_same_v<Real, float>) {
      if (matrix.dtype == DType::kBFloat16) return dense(BFloat16{});
      if (matrix.dtype == DType::kFloat16) return dense(Float16{});
    }
  }
  f([&](std::byte* to, const Vec<Real>& x, int count) { scatter(matrix, to, x, count); });
}

/// Calls `f(first, count)` for each kStep of `size` elements. The count of a whole step is a
/// constant there, which leaves readers and writers without a branch.
template <int kStep, class F>
SOFTLANE_INLINE void for_each_step(std::int64_t size, F&& f) {
  std::int64_t first = 0;
  for (; first + kStep <= size; first += kStep) f(first, kStep);
  if (first < size) f(first, static_cast<int>(size - first));
}

/// Calls `f.operator()<kRows>(first)` for tiles of a few rows, each of which has four registers of
/// sums.
template <class F>
SOFTLANE_INLINE void for_each_tile_of_rows(std::int64_t rows, F&& f) {
  constexpr int kMostRows = simd::kRegisters / 8;
  std::int64_t row = 0;
  for (; row + kMostRows <= rows; row += kMostRows) f.template operator()<kMostRows>(row);
  if (kMostRows > 2 && row + 2 <= rows) {
    f.template operator()<2>(row);
    row += 2;
  }
  if (row < rows) f.template operator()<1>(row);
}

/// out = sums + addend. The sums are in whole vectors, and their rows `pitch` elements apart.
template <class Real>
[[gnu::noinline]] void write_sums(const Real* sums, std::int64_t pitch, const StridedMatrix& addend,
                                  const StridedMatrix& out) {
  const ProductOperand added{addend, addend.dtype};
  const bool is_dense = has_dense_rows(addend);
  with_writer<Real>(out, [&](auto write) SOFTLANE_INLINE_LAMBDA {
    for (std::int64_t row = 0; row < out.rows; ++row) {
      const std::byte* const from = addend.at(row, 0);
      std::byte* const to = out.at(row, 0);
      const std::ptrdiff_t stride = out.column_stride;
      for_each_step<kLanes<Real>>(out.columns, [&](auto i, int count) SOFTLANE_INLINE_LAMBDA {
        auto x = load<Real, Vec<Real>>(sums + row * pitch + i);
        if (from != nullptr) {
          x = x + (is_dense ? DenseReader<Real>{}(from + i * sizeof(Real), count)
                            : GatheringReader<Real>{added}(addend.at(row, i), count));
        }
        write(to + i * stride, x, count);
      });
    }
  });
}

}  // namespace softlane::cpu::SOFTLANE_ISA
