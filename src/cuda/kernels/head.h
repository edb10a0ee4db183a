// The head's kernels around its products and its loss: copies of matrices, and the steps for single
// tokens.
#pragma once

#include "cuda/kernels/labels.h"
#include "cuda/kernels/team.h"

namespace softlane::cuda {

struct Copy {
  using Arguments = CopyArguments;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kCount = Arguments::kElementsPerThread;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    a.to.rows.first.dtype == DType::kFloat64 ? copy<double>(a) : copy<float>(a);
  }

 private:
  /// Null if the row is absent.
  SOFTLANE_INLINE static std::byte* row_of(const CopySide& side, std::int64_t row) {
    const auto token =
        side.tokens != nullptr ? device::load_global<std::int64_t>(side.tokens + row) : row;
    return side.rows.first.data == nullptr || token < 0 ? nullptr : start_of(side.rows, token);
  }

  template <class Real>
  SOFTLANE_INLINE static void copy(const Arguments& a) {
    const auto factor =
        static_cast<Real>(a.factor != nullptr ? device::load_global<double>(a.factor) : 1);
    const std::int64_t pieces = (a.columns + Arguments::kPieceSize - 1) / Arguments::kPieceSize;
    const std::int64_t warps = device::block_threads() / kWarpSize;
    SOFTLANE_NO_UNROLL
    for (std::int64_t piece = device::block_index() * warps + device::thread_index() / kWarpSize;
         piece < a.rows * pieces; piece += device::grid_blocks() * warps) {
      const std::int64_t row = piece / pieces;
      const std::int64_t first =
          (piece - row * pieces) * Arguments::kPieceSize + device::thread_index() % kWarpSize;
      std::byte* const to = row_of(a.to, row);
      if (to == nullptr) continue;
      Real x[kCount] = {};
      if (const std::byte* const from = row_of(a.from, row)) load(a, from, first, x);
      SOFTLANE_UNROLL
      for (Real& value : x) {
        if (a.precision == DType::kBFloat16) value = to_real<Real>(to_element<BFloat16>(value));
        if (a.precision == DType::kFloat16) value = to_real<Real>(to_element<Float16>(value));
        value = value == 0 ? value : value * factor;
      }
      store(a, to, first, x);
    }
  }

  /// Calls `f(i, offset)` for this thread's elements of a piece. All loads then go out together.
  template <class F>
  SOFTLANE_INLINE static void for_each_element(const Arguments& a, const CopySide& side,
                                               std::int64_t first, F&& f) {
    SOFTLANE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const std::int64_t column = first + std::int64_t{i} * kWarpSize;
      if (column < a.columns) f(i, column * side.rows.stride);
    }
  }

  template <class Real>
  SOFTLANE_INLINE static void load(const Arguments& a, const std::byte* from, std::int64_t first,
                                   Real (&x)[kCount]) {
    const DType dtype = a.from.rows.first.dtype;
    if (!a.is_aligned) {
      return for_each_element(a, a.from, first, [&](int i, std::int64_t at) {
        x[i] = load_real<Real>(from + at, dtype);
      });
    }
    core::with_floating(dtype, [&]<class T>(std::type_identity<T>) {
      for_each_element(a, a.from, first, [&](int i, std::int64_t at) {
        x[i] = to_real<Real>(core::bits_as<T>(device::load_global<BitsOf<T>>(from + at)));
      });
    });
  }

  template <class Real>
  SOFTLANE_INLINE static void store(const Arguments& a, std::byte* to, std::int64_t first,
                                    const Real (&x)[kCount]) {
    const DType dtype = a.to.rows.first.dtype;
    if (!a.is_aligned) {
      return for_each_element(a, a.to, first,
                              [&](int i, std::int64_t at) { store_real(to + at, dtype, x[i]); });
    }
    core::with_floating(dtype, [&]<class T>(std::type_identity<T>) {
      for_each_element(a, a.to, first, [&](int i, std::int64_t at) {
        device::store_global(to + at, core::bits_as<BitsOf<T>>(to_element<T>(x[i])));
      });
    });
  }
};

/// See core/tokens.h. The threads are those of one block.
class TokenIo {
 public:
  SOFTLANE_INLINE int rank() const { return team_.rank(); }
  SOFTLANE_INLINE int threads() const { return team_.threads(); }

  template <class T, class Join>
  SOFTLANE_INLINE void reduce(T& value, Join join) {
    team_.reduce(value, join);
    team_.broadcast(value);
  }

  template <class T>
  SOFTLANE_INLINE static T load(const T* from) {
    return device::load_global<T>(from);
  }

  template <class T>
  SOFTLANE_INLINE static void store(T* to, const T& value) {
    device::store_global(to, value);
  }

  SOFTLANE_INLINE static double read(const Line& line, std::int64_t i) {
    return cuda::read<double>(line, i);
  }

  SOFTLANE_INLINE static std::int64_t read_label(const Line& line, std::int64_t i) {
    return read_index(line, i);
  }

  SOFTLANE_INLINE static void write(const Line& line, std::int64_t i, double x) {
    line.dtype == DType::kBool ? write_flag(line, i, x != 0) : write_if_wanted(line, i, x);
  }

  SOFTLANE_INLINE static double read_element(const core::StridedMatrix& x, std::int64_t row,
                                             std::int64_t column) {
    return load_real<double>(x.data + row * x.row_stride + column * x.column_stride, x.dtype);
  }

  SOFTLANE_INLINE static void write_element(const core::StridedMatrix& x, std::int64_t row,
                                            std::int64_t column, double value) {
    store_real(x.data + row * x.row_stride + column * x.column_stride, x.dtype, value);
  }

 private:
  Team team_{device::block_threads(), 1};
};

struct Tokens {
  using Arguments = TokenArguments;
  static constexpr int kBlocksPerMultiprocessor = 1;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    TokenIo io;
    const core::TokenSteps<Line, TokenIo> steps(a.problem, io);
    const core::TokenSettings& settings = a.problem.settings;
    if (settings.step == core::TokenSettings::Step::kGather) return steps.gather();
    steps.scatter();
    // Only now, so that no launch of this call finds the report.
    const core::TokenTotals totals = TokenIo::load(a.problem.table.totals);
    if (io.rank() != 0 || totals.bad_position == core::kNoBadLabel) return;
    const Line& labels = a.problem.lines.labels;
    report_bad_label(a.fault, labels.dtype, read_integer(labels, totals.bad_position),
                     totals.bad_position, settings.classes, {true, settings.ignore_index});
  }
};

struct Picks {
  using Arguments = core::PicksProblem;
  static constexpr int kBlocksPerMultiprocessor = 1;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    TokenIo io;
    const std::int64_t threads = device::block_threads();
    SOFTLANE_NO_UNROLL
    for (std::int64_t row = device::block_index() * threads + device::thread_index();
         row < a.logits.rows; row += device::grid_blocks() * threads) {
      a.table.is_double ? core::take_picks<double>(a, row, io)
                        : core::take_picks<float>(a, row, io);
    }
  }
};

}  // namespace softlane::cuda
