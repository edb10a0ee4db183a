// The kernels on matrices. Only this file is compiled with the instructions for bfloat16, and it
// uses them only for a task that asks for pairs.
#include "core/penalties.h"
#include "cpu/kernels/kernel_set.h"
#include "cpu/kernels/product_few_rows.h"
#include "cpu/kernels/product_tiles.h"
#include "cpu/kernels/quantize.h"
#include "cpu/kernels/scan.h"

namespace softlane::cpu::SOFTLANE_ISA {
namespace {

template <class Format>
void multiply_as(const ProductTask& task) {
  task.has_few_rows ? multiply_few_rows<Format>(task) : PackedProduct<Format>(task).run();
}

void multiply(const ProductTask& task) {
#ifdef SOFTLANE_WITH_PAIRS
  if (task.has_pairs) return multiply_as<Pairs>(task);
#endif
  const bool is_double = task.problem.a.precision == DType::kFloat64;
  is_double ? multiply_as<Widened<double>>(task) : multiply_as<Widened<float>>(task);
}

/// It is absent if its token is.
StridedMatrix row_of(const StridedMatrix& x, const core::RowMap& map, std::int64_t row) {
  const std::int64_t token = map.tokens != nullptr ? map.tokens[row] : row;
  if (x.data == nullptr || token < 0) return {};
  const std::int64_t offset = map.axis != nullptr ? map.axis->offset(token) : row * x.row_stride;
  return {x.data + offset, x.dtype, 1, x.columns, 0, x.column_stride};
}

/// Rows pass through a buffer in pieces, so that no reader is compiled with every writer.
template <class Real>
void copy_rows(const CopyTask& task) {
  using V = Vec<Real>;
  constexpr std::int64_t kPieceSize = 1024;
  const core::CopyProblem& problem = task.problem;
  const V factor(problem.factor == nullptr ? 1 : static_cast<Real>(*problem.factor));
  alignas(64) Real piece[kPieceSize];
  alignas(64) Real term[kPieceSize];
  for (std::int64_t row = task.first_row; row < task.end_row; ++row) {
    const StridedMatrix from = row_of(problem.from.values, problem.from_rows, row);
    const StridedMatrix to = row_of(problem.to, problem.to_rows, row);
    for (std::int64_t first = 0; to.data != nullptr && first < to.columns; first += kPieceSize) {
      const StridedMatrix out = to.with_columns(first, kPieceSize);
      const auto update = [&](auto f) SOFTLANE_INLINE_LAMBDA {
        for (std::int64_t i = 0; i < out.columns; i += V::kSize) store<Real>(piece + i, f(i));
      };
      if (from.data == nullptr) {
        update([](std::int64_t /*i*/) { return V(0); });
      } else {
        ProductOperand source = problem.from.with(from.with_columns(first, kPieceSize));
        pack_rows<Widened<Real>>(source, piece, 0);
        for (int added = 1; added < task.terms; ++added) {
          source.values.data += task.term_stride;
          pack_rows<Widened<Real>>(source, term, 0);
          update(
              [&](std::int64_t i) { return load<Real, V>(piece + i) + load<Real, V>(term + i); });
        }
      }
      if (problem.factor != nullptr) {
        update([&](std::int64_t i) {
          const V x = load<Real, V>(piece + i);
          return zero_where(equal(x, V(0)), x * factor);
        });
      }
      write_sums(piece, 0, {}, out);
    }
  }
}

void copy(const CopyTask& task) {
  const bool is_double = task.problem.to.dtype == DType::kFloat64;
  is_double ? copy_rows<double>(task) : copy_rows<float>(task);
}

template <class Real, class Rounding>
void take_steps_as(const StridedMatrix& row, const core::OutputSteps steps, bool is_bound) {
  using V = Vec<Real>;
  const auto round = [](const V& x) SOFTLANE_INLINE_LAMBDA { return rounded_to<Rounding>(x); };
  for_each_step<V::kSize>(row.columns, [&](std::int64_t i, int count) SOFTLANE_INLINE_LAMBDA {
    std::byte* const at = row.data + i * sizeof(Real);
    const V x = DenseReader<Real>{}(at, count);
    store_first<Real>(at, core::after_steps(x, steps, is_bound, round), count);
  });
}

void take_steps(const StridedMatrix& row, const core::OutputSteps& steps, bool is_bound) {
  const auto take = row.dtype == DType::kFloat64         ? take_steps_as<double, double>
                    : steps.rounding == DType::kBFloat16 ? take_steps_as<float, BFloat16>
                    : steps.rounding == DType::kFloat16  ? take_steps_as<float, Float16>
                                                         : take_steps_as<float, float>;
  take(row, steps, is_bound);
}

#ifdef SOFTLANE_WITH_PAIRS
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

}  // namespace

constinit const ProductKernels kProductKernels{
    kHasPairs, multiply, copy, {checksum_of, quantize_block, scan, take_steps}};

}  // namespace softlane::cpu::SOFTLANE_ISA
