// A product whose a has so few rows that memory bounds it. It reads b once, where it lies.
#pragma once

#include "cpu/kernels/product_packing.h"
#include "cpu/tuning.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// Lane i of the result is the sum of the lanes of x[i]. Each round halves the number of vectors,
/// and gives each sum half as many lanes, of which it has kWidth.
template <int kCount, int kWidth, class Real>
SOFTLANE_INLINE Vec<Real> sums_of_lanes(const Vec<Real> (&x)[kCount]) {
  if constexpr (kWidth == 1) {
    return x[0];
  } else {
    constexpr int kHalf = kWidth / 2;
    constexpr auto kLower = [](int i) { return i / kHalf * kWidth + i % kHalf; };
    constexpr auto kUpper = [](int i) { return i / kHalf * kWidth + i % kHalf + kHalf; };
    Vec<Real> next[(kCount + 1) / 2];
    unrolled<(kCount + 1) / 2>([&](int i) SOFTLANE_INLINE_LAMBDA {
      const Vec<Real>& a = x[2 * i];
      const Vec<Real>& b = x[kCount > 1 ? 2 * i + 1 : 0];
      next[i] = shuffle<kLower>(a, b) + shuffle<kUpper>(a, b);
    });
    return sums_of_lanes<(kCount + 1) / 2, kHalf>(next);
  }
}

/// The rows of a, packed and padded with zeros, and their sums.
template <class Real>
struct FewRows {
  std::int64_t rows;
  const Real* a;
  std::int64_t a_pitch;
  Real* sums;
  std::int64_t sums_pitch;
};

/// The rows of b whose dot products are taken together.
inline constexpr int kDotRows = 4;

/// Takes the dot products of kRows rows of a, from `row` on, with the rows of b from `first` on.
template <class Format, int kRows, class Reader>
SOFTLANE_INLINE void dot_tile(const FewRows<typename Format::Real>& few, std::int64_t row,
                              const StridedMatrix& b, std::int64_t first, std::ptrdiff_t ahead,
                              const Reader& read) {
  using Real = typename Format::Real;
  using V = Vec<Real>;
  constexpr int kSums = kRows * kDotRows;
  const std::byte* from[kDotRows];
  unrolled<kDotRows>(
      [&](int j) SOFTLANE_INLINE_LAMBDA { from[j] = b.at(least(first + j, b.rows - 1), 0); });
  V sums[kSums];
  unrolled<kSums>([&](int i) SOFTLANE_INLINE_LAMBDA { sums[i] = V(0); });
  const Real* a = few.a + row * few.a_pitch;
  for_each_step<V::kSize * Format::kDepth>(
      b.columns, [&](std::int64_t i, int count) SOFTLANE_INLINE_LAMBDA {
        V words[kRows];
        unrolled<kRows>(
            [&](int r) SOFTLANE_INLINE_LAMBDA { words[r] = load<Real, V>(a + r * few.a_pitch); });
        a += V::kSize;
        unrolled<kDotRows>([&](int j) SOFTLANE_INLINE_LAMBDA {
          if (ahead != 0)
            prefetch<V::kSize * Format::kDepth * 4>(from[j] + i * read.stride(), ahead);
          const V x = Format::along(read, from[j] + i * read.stride(), count);
          unrolled<kRows>([&](int r) SOFTLANE_INLINE_LAMBDA {
            sums[r * kDotRows + j] = Format::multiply_add(words[r], x, sums[r * kDotRows + j]);
          });
        });
      });

  constexpr int kAtOnce = kSums < V::kSize ? kSums : V::kSize;
  Real totals[kSums + V::kSize];
  unrolled<kSums / kAtOnce>([&](int part) SOFTLANE_INLINE_LAMBDA {
    V some[kAtOnce];
    unrolled<kAtOnce>([&](int i) SOFTLANE_INLINE_LAMBDA { some[i] = sums[part * kAtOnce + i]; });
    store<Real>(totals + part * kAtOnce, sums_of_lanes<kAtOnce, V::kSize>(some));
  });
  unrolled<kRows>([&](int r) SOFTLANE_INLINE_LAMBDA {
    __builtin_memcpy(few.sums + (row + r) * few.sums_pitch + first, totals + r * kDotRows,
                     kDotRows * sizeof(Real));
  });
}

/// A few rows of b come from memory, and then meet every row of a.
template <class Format, class Reader>
[[gnu::noinline]] void dot_rows(const FewRows<typename Format::Real> few, const StridedMatrix b,
                                const Reader read) {
  const std::ptrdiff_t ahead =
      kDotRows * b.row_stride *
      parts(tuning::kPrefetchBytes, kDotRows * b.columns * element_bytes(b.dtype));
  for (std::int64_t first = 0; first < b.rows; first += kDotRows) {
    for_each_tile_of_rows(few.rows, [&]<int kRows>(std::int64_t row) SOFTLANE_INLINE_LAMBDA {
      dot_tile<Format, kRows>(few, row, b, first, row == 0 ? ahead : 0, read);
    });
  }
}

/// Adds up multiples of the columns of a column-major b. A few columns are added to each other
/// first, which saves loads and stores of the sums, and most of their roundings.
template <class Real, class Reader>
[[gnu::noinline]] void add_columns(const FewRows<Real> few, const StridedMatrix b,
                                   const Reader read) {
  using V = Vec<Real>;
  constexpr int kTogether = 8;
  constexpr int kVectors = simd::kRegisters / 16;
  for (std::int64_t first = 0; first < b.columns; first += kTogether) {
    const std::byte* const from = b.at(0, first);
    const auto add = [&](std::int64_t columns) SOFTLANE_INLINE_LAMBDA {
      for_each_step<kVectors * V::kSize>(
          b.rows, [&](std::int64_t i, int count) SOFTLANE_INLINE_LAMBDA {
            V x[kTogether][kVectors];
            unrolled<kTogether * kVectors>([&](int n) SOFTLANE_INLINE_LAMBDA {
              const int j = n / kVectors;
              const int lane = n % kVectors * V::kSize;
              const std::byte* const next =
                  from + least(j, columns - 1) * b.column_stride + (i + lane) * read.stride();
              prefetch<64>(next, kTogether * b.column_stride);
              x[j][n % kVectors] = read(next, j < columns ? count - lane : 0);
            });
            for (std::int64_t row = 0; row < few.rows; ++row) {
              const Real* const factors = few.a + row * few.a_pitch + first;
              unrolled<kVectors>([&](int v) SOFTLANE_INLINE_LAMBDA {
                V sum(0);
                unrolled<kTogether>([&](int j) SOFTLANE_INLINE_LAMBDA {
                  sum = mul_add(repeated(factors + j), x[j][v], sum);
                });
                Real* const to = few.sums + row * few.sums_pitch + i + v * V::kSize;
                store<Real>(to, first == 0 ? sum : sum + load<Real, V>(to));
              });
            }
          });
    };
    first + kTogether <= b.columns ? add(kTogether) : add(b.columns - first);
  }
}

template <class Format>
void multiply_few_rows(const ProductTask& task) {
  using Real = typename Format::Real;
  const core::ProductProblem& problem = task.problem;
  const StridedMatrix& b = problem.b.values;
  auto* const a = reinterpret_cast<Real*>(task.packed_a);
  const FewRows<Real> few{problem.out.rows, a, padded_length(b.columns),
                          reinterpret_cast<Real*>(task.waiting), padded_length(b.rows)};
  // With narrow vectors, the packing may stop short of the last few factors that are read.
  for (std::int64_t row = 0; row < few.rows; ++row) {
    __builtin_memset(a + row * few.a_pitch + b.columns / 8 * 8, 0, 8 * sizeof(Real));
  }
  pack_rows<Format>(problem.a, a, few.a_pitch);
  if (!is_column_major(b)) {
    with_reader<Real>(problem.b, [&](auto read) { dot_rows<Format>(few, b, read); });
  } else if constexpr (Format::kDepth == 1) {
    with_reader<Real>(problem.b.transposed(), [&](auto read) { add_columns(few, b, read); });
  }
  write_sums(few.sums, few.sums_pitch, problem.addend, problem.out);
}

}  // namespace softlane::cpu::SOFTLANE_ISA
