// A product whose a has so few rows that memory bounds it. It reads b once, where it lies.
#pragma once

#include "cpu/kernels/product_packing.h"
#include "cpu/tuning.h"

namespace softlane::cpu::SOFTLANE_ISA {

template <int kWidth, class Real>
SOFTLANE_INLINE Real sum_of_lanes(const Vec<Real>& x) {
  if constexpr (kWidth == 1) {
    return first_lane(x);
  } else {
    constexpr auto kOtherHalf = [](int i) { return i ^ (kWidth / 2); };
    return sum_of_lanes<kWidth / 2>(x + shuffle<kOtherHalf>(x, x));
  }
}

/// The rows of a, widened and padded with zeros, and their sums.
template <class Real>
struct FewRows {
  const Real* a;
  std::int64_t a_pitch;
  Real* sums;
  std::int64_t sums_pitch;
};

/// Takes dot products with the rows of b, a few at a time.
template <int kRows, class Real, class Reader>
[[gnu::noinline]] void dot_rows(const FewRows<Real> few, const StridedMatrix b, const Reader read) {
  using V = Vec<Real>;
  constexpr int kTogether = kRows * 8 <= simd::kRegisters ? 4 : 2;
  const std::ptrdiff_t ahead =
      kTogether * b.row_stride * parts(tuning::kPrefetchBytes, kTogether * b.columns * sizeof(Real) / 2);
  for (std::int64_t first = 0; first < b.rows; first += kTogether) {
    const std::byte* from[kTogether];
    V sums[kTogether][kRows];
    unrolled<kTogether>([&](int j) SOFTLANE_INLINE_LAMBDA {
      from[j] = b.at(least(first + j, b.rows - 1), 0);
      unrolled<kRows>([&](int row) SOFTLANE_INLINE_LAMBDA { sums[j][row] = V(0); });
    });
    for_each_step<V::kSize>(b.columns, [&](std::int64_t i, int count) SOFTLANE_INLINE_LAMBDA {
      unrolled<kTogether>([&](int j) SOFTLANE_INLINE_LAMBDA {
        prefetch<64>(from[j] + i * read.stride(), ahead);
        const V x = read(from[j] + i * read.stride(), count);
        unrolled<kRows>([&](int row) SOFTLANE_INLINE_LAMBDA {
          sums[j][row] = mul_add(load<Real, V>(few.a + row * few.a_pitch + i), x, sums[j][row]);
        });
      });
    });
    unrolled<kTogether>([&](int j) SOFTLANE_INLINE_LAMBDA {
      unrolled<kRows>([&](int row) SOFTLANE_INLINE_LAMBDA {
        few.sums[row * few.sums_pitch + first + j] = sum_of_lanes<V::kSize>(sums[j][row]);
      });
    });
  }
}

/// Adds up multiples of the columns of a column-major b. A few columns are added to each other
/// first, which saves loads and stores of the sums, and most of their roundings.
template <int kRows, class Real, class Reader>
[[gnu::noinline]] void add_columns(const FewRows<Real> few, const StridedMatrix b, const Reader read) {
  using V = Vec<Real>;
  constexpr int kTogether = 8;
  for (std::int64_t first = 0; first < b.columns; first += kTogether) {
    const std::byte* const from = b.at(0, first);
    const std::int64_t columns = least(kTogether, b.columns - first);
    for_each_step<V::kSize>(b.rows, [&](std::int64_t i, int count) SOFTLANE_INLINE_LAMBDA {
      V sums[kRows];
      unrolled<kRows>([&](int row) SOFTLANE_INLINE_LAMBDA { sums[row] = V(0); });
      const std::byte* next = from + i * read.stride();
#pragma GCC unroll 2
      for (int j = 0; j < columns; ++j, next += b.column_stride) {
        prefetch<64>(next, kTogether * b.column_stride);
        const V x = read(next, count);
        unrolled<kRows>([&](int row) SOFTLANE_INLINE_LAMBDA {
          sums[row] = mul_add(repeated(few.a + row * few.a_pitch + first + j), x, sums[row]);
        });
      }
      unrolled<kRows>([&](int row) SOFTLANE_INLINE_LAMBDA {
        Real* const to = few.sums + row * few.sums_pitch + i;
        store<Real>(to, first == 0 ? sums[row] : sums[row] + load<Real, V>(to));
      });
    });
  }
}

template <class Real>
void multiply_few_rows(const ProductTask& task) {
  const core::ProductProblem& problem = task.problem;
  const StridedMatrix& b = problem.b.values;
  const std::int64_t rows = problem.out.rows;
  auto* const a = reinterpret_cast<Real*>(task.packed_a);
  const FewRows<Real> few{a, padded_length(b.columns), reinterpret_cast<Real*>(task.waiting),
                          padded_length(b.rows)};
  pack_rows<Widened<Real>>(problem.a, a, few.a_pitch);
  const bool by_columns = is_column_major(b);
  const ProductOperand runs = by_columns ? problem.b.transposed() : problem.b;
  with_reader<Real>(runs, [&](auto read) {
    static_assert(kFewRows == 4);
    // A fourth row beside three holds anything, and its sums are never written.
    if (rows == 1) return by_columns ? add_columns<1>(few, b, read) : dot_rows<1>(few, b, read);
    if (rows == 2) return by_columns ? add_columns<2>(few, b, read) : dot_rows<2>(few, b, read);
    return by_columns ? add_columns<4>(few, b, read) : dot_rows<4>(few, b, read);
  });
  write_sums(few.sums, few.sums_pitch, problem.addend, problem.out);
}

}  // namespace softlane::cpu::SOFTLANE_ISA
