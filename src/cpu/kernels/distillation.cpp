// The passes over a student's and a teacher's row that core/distillation.h asks for.
//
// Rows of another dtype or stride, and capped ones, are first copied to scratch memory. The others
// are read where they lie, and the passes after the first ask memory for the next pair of rows.
#include <cstring>

#include "cpu/kernels/kernel_set.h"
#include "cpu/kernels/quad_sum.h"
#include "cpu/kernels/transfer.h"

namespace softlane::cpu::SOFTLANE_ISA {
namespace {

using std::int64_t;

/// One side's row, after its load step.
template <class Real>
class LoadedRow {
  using Q = Quad<Real>;

 public:
  LoadedRow(const core::Matrix& matrix, const core::Scaling& scaling, const DistillationJob& job,
            Real* copy)
      : whole_quads_(job.problem.classes / Q::kSize) {
    const int64_t classes = job.problem.classes;
    const core::Scaler<Real> scaler(scaling);
    data_ = next_ = matrix.data + matrix.rows.offset(job.first_row);
    factor_ = scaler.is_capped() ? 1 : scaler.factor();
    if (!is_direct(matrix, dtype_of<Real>()) || scaler.is_capped()) {
      for (int64_t index = 0; index * kBlockClasses < classes; ++index) {
        const Block block(index, classes);
        Real* const line = copy + block.first;
        move_classes(read_line<Real>, matrix, job.first_row, block.first, block.classes, line);
        for (int c = 0; scaler.is_capped() && c < block.classes; c += Q::kSize) {
          store<Real>(line + c, scaler(load<Real, Q>(line + c)));
        }
      }
      data_ = next_ = reinterpret_cast<std::byte*>(copy);
    } else if (job.first_row + 1 < job.problem.rows) {
      next_ = matrix.data + matrix.rows.offset(job.first_row + 1);
    }
    if (classes % Q::kSize == 0) return;
    std::memcpy(&tail_, data_ + whole_quads_ * sizeof(Q), classes % Q::kSize * sizeof(Real));
  }

  /// The last is filled up with -inf.
  SOFTLANE_INLINE Q quad(int64_t i) const {
    return Q(factor_) * load<Real, Q>(i < whole_quads_
                                          ? data_ + i * sizeof(Q)
                                          : reinterpret_cast<const std::byte*>(&tail_));
  }

  SOFTLANE_INLINE void prefetch_ahead(int64_t i) const {
    prefetch<sizeof(Q)>(data_, i * sizeof(Q) + 4096);
  }

  SOFTLANE_INLINE void prefetch_next_row(int64_t i) const {
    for (std::size_t line = 0; line < sizeof(Q); line += 64) {
      __builtin_prefetch(next_ + i * sizeof(Q) + line, 0, 1);
    }
  }

 private:
  Q tail_ = -core::infinity<Q>();
  int64_t whole_quads_;
  const std::byte* data_;
  const std::byte* next_;
  Real factor_;
};

template <class Real>
class Pair {
  using Q = Quad<Real>;

 public:
  using Rows = core::OneRow<Q>;

  explicit Pair(const DistillationJob& job)
      : student_(job.problem.student, job.problem.settings.student, job, array(job, 0)),
        teacher_(job.problem.teacher, job.problem.settings.teacher, job, array(job, 1)),
        scaler_(job.problem.settings.student),
        job_(job),
        quads_((job.problem.classes + Q::kSize - 1) / Q::kSize),
        kept_(array(job, 2)) {}

  static constexpr bool leads() { return true; }

  template <class T>
  static void share(T& /*value*/) {}

  SOFTLANE_INLINE Q through_cap(const Q& gradient, const Q& student) const {
    return scaler_.is_capped() ? scaler_.through_cap(gradient, student) : gradient;
  }

  void normalize(core::DistillationSummary& row) {
    core::find_normalizers(*this, job_.problem.settings.has_entropy, row);
  }

  core::Sums<2> maxima() const {
    Vec<Real> student = -core::infinity<Vec<Real>>();
    Vec<Real> teacher = student;
    for (int64_t i = 0; i < quads_; ++i) {
      student = maximum(largest_register(student_.quad(i)), student);
      teacher = maximum(largest_register(teacher_.quad(i)), teacher);
      student_.prefetch_ahead(i);
      teacher_.prefetch_ahead(i);
    }
    return {{largest_lane(student), largest_lane(teacher)}};
  }

  template <int N, bool kKeeps = false, class F>
  [[gnu::noinline]] core::Sums<N> sum(bool /*has_offset*/, const F f) {
    QuadSum<Real> sums[N];
    has_kept_ = kKeeps && job_.problem.grad.data != nullptr;
    for (int64_t i = 0; i < quads_; ++i) {
      Q terms[N];
      if constexpr (kKeeps) {
        const Q kept = f(student_.quad(i), teacher_.quad(i), terms);
        if (has_kept_) SOFTLANE_ISA::store<Real>(kept_ + i * Q::kSize, kept);
        student_.prefetch_next_row(i);
        teacher_.prefetch_next_row(i);
      } else {
        f(student_.quad(i), teacher_.quad(i), terms);
      }
#pragma GCC unroll 3
      for (int k = 0; k < N; ++k) sums[k].add(terms[k]);
    }
    core::Sums<N> totals;
    for (int k = 0; k < N; ++k) totals.of[k] = sums[k].rounded_total();
    return totals;
  }

  template <int N, class F>
  core::Sums<N> sum_and_keep(bool has_offset, const F& f) {
    return sum<N, true>(has_offset, f);
  }

  template <class G, class F>
  [[gnu::noinline]] void store(Real /*least*/, const G g, const F f) const {
    const core::Matrix& grad = job_.problem.grad;
    const int64_t classes = job_.problem.classes;
    std::byte* const row = grad.data + grad.rows.offset(job_.first_row);
    // These go straight to their place, and the others through scratch memory.
    const int64_t direct = is_direct(grad, dtype_of<Real>()) ? classes / Q::kSize : 0;
    for (int64_t i = 0; i < quads_; ++i) {
      const Q student = student_.quad(i);
      Real* const kept = kept_ + i * Q::kSize;
      const Q result = g(student, has_kept_ ? load<Real, Q>(kept) : f(student, teacher_.quad(i)));
      SOFTLANE_ISA::store<Real>(i < direct ? row + i * sizeof(Q) : static_cast<void*>(kept),
                                result);
      if (i < direct) prefetch<sizeof(Q)>(row, i * sizeof(Q) + 4096);
      if (has_kept_) continue;
      student_.prefetch_ahead(i);
      teacher_.prefetch_ahead(i);
    }
    for (int64_t first = direct * Q::kSize; first < classes; first += kBlockClasses) {
      const auto count =
          static_cast<int>(classes - first < kBlockClasses ? classes - first : kBlockClasses);
      move_classes(write_line<Real>, grad, job_.first_row, first, count, kept_ + first);
    }
  }

 private:
  static Real* array(const DistillationJob& job, int i) {
    return reinterpret_cast<Real*>(job.scratch) + i * padded_classes(job.problem.classes);
  }

  LoadedRow<Real> student_;
  LoadedRow<Real> teacher_;
  core::Scaler<Real> scaler_;
  const DistillationJob& job_;
  int64_t quads_;
  Real* kept_;
  bool has_kept_ = false;
};

template <class Real>
core::DistilledRow distill_in(const DistillationJob& job) {
  const core::DistillationProblem& problem = job.problem;
  if (*job.weight == 0) {
    auto* const zeros = reinterpret_cast<Real*>(job.scratch);
    for (int64_t i = 0; problem.grad.data != nullptr && i * kBlockClasses < problem.classes; ++i) {
      const Block block(i, problem.classes);
      std::memset(zeros, 0, padded_classes(block.classes) * sizeof(Real));
      move_classes(write_line<Real>, problem.grad, job.first_row, block.first, block.classes,
                   zeros);
    }
    return {};
  }
  Pair<Real> pair(job);
  return core::distill(
      pair, problem.settings, [&] { return earlier_summary(problem, job.first_row); },
      problem.grad.data != nullptr, *job.upstream);
}

}  // namespace

void distill_row(const DistillationJob& job) {
  *job.results = job.problem.is_double ? distill_in<double>(job) : distill_in<float>(job);
}

}  // namespace softlane::cpu::SOFTLANE_ISA
