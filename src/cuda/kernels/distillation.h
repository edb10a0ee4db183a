// The distillation loss on a GPU. A block takes a pair of rows, and reads it once for each pass
// that core/distillation.h asks for, after the first from L2. Sums are joined in a fixed tree.
#pragma once

#include "core/distillation.h"
#include "cuda/kernels/elements.h"
#include "cuda/kernels/team.h"

namespace softlane::cuda {

template <class Real>
class DistillationPair {
 public:
  using V = Scalar<Real, Accuracy::kExact>;

  SOFTLANE_INLINE DistillationPair(const DistillationArguments& a, Team& team, std::int64_t row)
      : a_(a),
        team_(team),
        student_(start_of(a.student, row)),
        teacher_(start_of(a.teacher, row)),
        grad_(start_of(a.grad, row)),
        student_scaler_(a.settings.student),
        teacher_scaler_(a.settings.teacher) {}

  SOFTLANE_INLINE core::Sums<2> maxima() {
    Real student = -core::infinity<Real>();
    Real teacher = student;
    for_each([&](std::int64_t /*c*/, const V& s, const V& t) {
      student = device::maximum(student, s.lane[0]);
      teacher = device::maximum(teacher, t.lane[0]);
    });
    core::Sums<2> both{{student, teacher}};
    team_.template reduce<true>(both, [](core::Sums<2>& x, const core::Sums<2>& other) {
      x = {{device::maximum(x.of[0], other.of[0]), device::maximum(x.of[1], other.of[1])}};
    });
    return both;
  }

  template <int N, class F>
  SOFTLANE_INLINE core::Sums<N> sum(const F& f) {
    // A thread of a wide row adds thousands of terms.
    core::DoubleWord<Real> own[N] = {};
    for_each([&](std::int64_t /*c*/, const V& s, const V& t) {
      V terms[N];
      f(s, t, terms);
      SOFTLANE_UNROLL
      for (int k = 0; k < N; ++k) own[k] = own[k] + terms[k].lane[0];
    });
    core::Sums<N> sums;
    SOFTLANE_UNROLL
    for (int k = 0; k < N; ++k) {
      sums.of[k] = core::rounded(core::DoubleWord<double>{own[k].hi, own[k].lo});
    }
    team_.template reduce<true>(sums, [](core::Sums<N>& x, const core::Sums<N>& other) {
      SOFTLANE_UNROLL
      for (int k = 0; k < N; ++k) x.of[k] += other.of[k];
    });
    return sums;
  }

  /// It keeps nothing, as computing anew costs less than a further array in memory.
  template <int N, class F>
  SOFTLANE_INLINE core::Sums<N> sum_and_keep(const F& f) {
    return sum<N>(f);
  }

  template <class G, class F>
  SOFTLANE_INLINE void store(const G& g, const F& f) const {
    for_each([&](std::int64_t c, const V& s, const V& t) { write_grad(c, g(s, f(s, t)).lane[0]); });
  }

  SOFTLANE_INLINE void write_grad(std::int64_t c, Real value) const {
    store_real(grad_ + c * a_.grad.stride, a_.grad.first.dtype, value);
  }

 private:
  template <class F>
  SOFTLANE_INLINE void for_each(F&& f) const {
    SOFTLANE_NO_UNROLL
    for (std::int64_t c = team_.rank(); c < a_.classes; c += team_.threads()) {
      f(c, student_scaler_(V(element_of<Real>(a_.student, student_, c))),
        teacher_scaler_(V(element_of<Real>(a_.teacher, teacher_, c))));
    }
  }

  const DistillationArguments& a_;
  Team& team_;
  const std::byte* student_;
  const std::byte* teacher_;
  std::byte* grad_;
  core::Scaler<Real> student_scaler_;
  core::Scaler<Real> teacher_scaler_;
};

template <class Real>
struct Distill {
  using Arguments = DistillationArguments;
  static constexpr int kBlocksPerMultiprocessor = 1;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    Team team(device::block_threads(), 1);
    SOFTLANE_NO_UNROLL
    for (std::int64_t row = device::block_index(); row < a.rows; row += device::grid_blocks()) {
      take_row(a, team, row);
    }
  }

 private:
  using Summary = core::DistillationSummary;

  SOFTLANE_INLINE static double value_or(const Line& line, std::int64_t row, double otherwise) {
    return line.data != nullptr ? read<double>(line, row) : otherwise;
  }

  SOFTLANE_INLINE static void take_row(const Arguments& a, Team& team, std::int64_t row) {
    const double divisor = read(a.norm).divisor.hi;
    const double weight = divisor == 0 ? 0 : value_or(a.sample_weight, row, 1);
    const bool has_gradient = a.grad.first.data != nullptr;
    DistillationPair<Real> pair(a, team, row);
    core::DistilledRow result{};
    if (weight != 0) {
      const auto summary_of = [&](std::int64_t shard) {
        const std::byte* const from = a.summaries + (shard * a.rows + row) * sizeof(Summary);
        const auto at = [&](int i) { return device::load_global<double>(from + 8 * i); };
        return Summary{{at(0), at(1), at(2)}, {at(3), at(4), at(5)}, at(6), at(7), at(8), at(9)};
      };
      const double upstream = value_or(a.grad_output, row, a.scalar_grad_output);
      result =
          core::distill(pair, a.settings, summary_of, has_gradient, upstream * weight / divisor);
    } else {
      for (std::int64_t c = team.rank(); has_gradient && c < a.classes; c += team.threads()) {
        pair.write_grad(c, 0);
      }
    }
    if (team.rank() != 0) return;
    const double loss = weight * result.loss;
    write_if_wanted(a.row_loss, row, loss);
    write_if_wanted(a.entropy, row, result.entropy);
    if (a.row_losses != nullptr) {
      // A loss that is not finite goes in both parts: see LossSum::add_loss.
      const core::DoubleWord<double> both{loss, core::is_finite(loss) ? 0 : loss};
      device::store_global(a.row_losses + row * sizeof(both), both);
    }
    if (a.summary == nullptr) return;
    const Summary& s = result.summary;
    const double values[] = {s.student.max, s.student.sum, s.student.gap, s.teacher.max,
                             s.teacher.sum, s.teacher.gap, s.of_student,  s.of_teacher,
                             s.rest,        s.rest_slope};
    SOFTLANE_UNROLL
    for (int i = 0; i < 10; ++i)
      device::store_global(a.summary + row * sizeof(s) + 8 * i, values[i]);
  }
};

}  // namespace softlane::cuda
