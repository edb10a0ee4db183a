// The passes of core/distillation.h for rows of few classes, with one row in each lane. A tile of
// rows is first copied to two panels, so any dtype and layout will do.
#include "cpu/kernels/kernel_set.h"
#include "cpu/kernels/quad_sum.h"
#include "cpu/kernels/transfer.h"

namespace softlane::cpu::SOFTLANE_ISA {
namespace {

/// See core::OneRow.
template <class Real>
struct LaneRows {
  static constexpr bool kIsDouble = std::is_same_v<Real, double>;
  using V = Vec<Real>;
  using Narrow = V;
  using Wide = std::conditional_t<kIsDouble, V, Registers<double, 0, 1>>;

  SOFTLANE_INLINE static V narrow(const Wide& x) {
    if constexpr (kIsDouble) {
      return x;
    } else {
      const simd::HalfF32 halves[] = {__builtin_convertvector(x.part[0], simd::HalfF32),
                                      __builtin_convertvector(x.part[1], simd::HalfF32)};
      return core::load_unaligned<V>(halves);
    }
  }

  SOFTLANE_INLINE static Wide widen(const V& x) {
    if constexpr (kIsDouble) {
      return x;
    } else {
      return Wide(half_as_doubles(x, 0), half_as_doubles(x, 1));
    }
  }

  SOFTLANE_INLINE static V from_lanes(const V& x) { return x; }
  SOFTLANE_INLINE static bool are_zero(const V& x) { return all_of(equal(x, V(0))); }
  SOFTLANE_INLINE static Wide log(const Wide& x) {
    return core::log1p_double_word(core::two_sum(x, Wide(-1))).hi;
  }
};

/// The registers from one class of a panel to the next. An odd number spreads over the cache.
template <class Real>
constexpr std::ptrdiff_t kPanelPitch = kDistilledTile / kLanes<Real> + 1;

/// A register of a tile's rows. Kept values, and then the gradients, replace the teacher's logits.
template <class Real>
class LanePair {
  using V = Vec<Real>;
  using Wide = typename LaneRows<Real>::Wide;

 public:
  using Rows = LaneRows<Real>;

  LanePair(const core::DistillationProblem& problem, V* student, V* teacher,
           const typename V::Mask& is_skipped)
      : is_skipped_(is_skipped),
        student_(student),
        teacher_(teacher),
        end_(problem.classes * kPanelPitch<Real>),
        scaler_(problem.settings.student),
        has_entropy_(problem.settings.has_entropy) {}

  static constexpr bool leads() { return true; }

  template <class T>
  static void share(T& /*value*/) {}

  SOFTLANE_INLINE V through_cap(const V& gradient, const V& student) const {
    return scaler_.is_capped() ? scaler_.through_cap(gradient, student) : gradient;
  }

  SOFTLANE_INLINE void normalize(core::SummaryOf<Wide>& row) {
    core::find_normalizers(*this, has_entropy_, row);
  }

  SOFTLANE_INLINE core::Sums<2, Wide> maxima() const {
    V student = -core::infinity<V>();
    V teacher = student;
    for (std::ptrdiff_t i = 0; i < end_; i += kPanelPitch<Real>) {
      student = maximum(student_[i], student);
      teacher = maximum(teacher_[i], teacher);
    }
    return {{Rows::widen(student), Rows::widen(teacher)}};
  }

  template <int N, bool kKeeps = false, class F>
  [[gnu::noinline]] core::Sums<N, Wide> sum(bool /*has_offset*/, const F f) {
    QuadSum<Real> sums[N];
    has_kept_ = kKeeps;
    V* const teacher = teacher_;
    const V* const student = student_;
    for (std::ptrdiff_t i = 0, end = end_; i < end; i += kPanelPitch<Real>) {
      V terms[N];
      if constexpr (kKeeps) {
        teacher[i] = f(student[i], teacher[i], terms);
      } else {
        f(student[i], teacher[i], terms);
      }
#pragma GCC unroll 4
      for (int k = 0; k < N; ++k) sums[k].add(terms[k]);
    }
    core::Sums<N, Wide> totals;
#pragma GCC unroll 4
    for (int k = 0; k < N; ++k) {
      const auto& [hi, lo] = sums[k].lanes();
      totals.of[k] = core::rounded(DoubleWord<Wide>{Rows::widen(hi), Rows::widen(lo)});
    }
    return totals;
  }

  template <int N, class F>
  SOFTLANE_INLINE core::Sums<N, Wide> sum_and_keep(bool has_offset, const F& f) {
    return sum<N, true>(has_offset, f);
  }

  template <class G, class F>
  [[gnu::noinline]] void store(const V& /*least*/, const G g, const F f) const {
    for (std::ptrdiff_t i = 0; i < end_; i += kPanelPitch<Real>) {
      const V kept = has_kept_ ? teacher_[i] : f(student_[i], teacher_[i]);
      teacher_[i] = zero_where(is_skipped_, g(student_[i], kept));
    }
  }

 private:
  typename V::Mask is_skipped_;
  const V* student_;
  V* teacher_;
  std::ptrdiff_t end_;
  core::Scaler<Real> scaler_;
  bool has_entropy_;
  bool has_kept_ = false;
};

/// Calls `f(number, lanes)` for each member of two structs, of doubles and of Wides.
template <class Wide, class OfDoubles, class OfWides, class F>
SOFTLANE_INLINE void for_each_member(OfDoubles& doubles, OfWides& wides, F&& f) {
#pragma GCC unroll 12
  for (std::size_t i = 0; i < sizeof(OfDoubles) / sizeof(double); ++i) {
    f(reinterpret_cast<double*>(&doubles)[i], reinterpret_cast<Wide*>(&wides)[i]);
  }
}

template <class Real>
void distill_lanes(const DistillationJob& job) {
  using V = Vec<Real>;
  using Wide = typename LaneRows<Real>::Wide;
  constexpr std::ptrdiff_t kPitch = kPanelPitch<Real>;
  const core::DistillationProblem& problem = job.problem;
  const Block all(0, problem.classes);
  V* const student = reinterpret_cast<V*>(job.scratch);
  V* const teacher = student + all.classes * kPitch;
  const auto panel = [&](V* data) {
    return Panel<Real>{reinterpret_cast<Real*>(data), kPitch * V::kSize, job.first_row, job.rows};
  };
  const auto fetch = [&](const core::Matrix& matrix, const core::Scaling& scaling, V* data) {
    read_panel(matrix, all, panel(data));
    const core::Scaler<Real> scaler(scaling);
    for (int c = 0; !scaling.is_identity() && c < all.classes; ++c, data += kPitch) {
      for (int i = 0; i * V::kSize < job.rows; ++i) data[i] = scaler(data[i]);
    }
  };
  fetch(problem.student, problem.settings.student, student);
  fetch(problem.teacher, problem.settings.teacher, teacher);

  const bool has_gradient = problem.grad.data != nullptr;
  for (int first = 0; first < job.rows; first += V::kSize) {
    const int rows = job.rows - first < V::kSize ? job.rows - first : V::kSize;
    const auto earlier = [&] {
      core::SummaryOf<Wide> summaries{};
      for (int lane = 0; lane < rows; ++lane) {
        core::DistillationSummary own = earlier_summary(problem, job.first_row + first + lane);
        for_each_member<Wide>(own, summaries, [&](double x, Wide& to) { to.set_lane(lane, x); });
      }
      return summaries;
    };
    const Wide has_weight =
        zero_where(equal(core::load_unaligned<Wide>(job.weight + first), Wide(0)), Wide(1));
    LanePair<Real> pair(problem, student + first / V::kSize, teacher + first / V::kSize,
                        equal(LaneRows<Real>::narrow(has_weight), V(0)));
    core::Distilled<Wide> results = core::distill(pair, problem.settings, earlier, has_gradient,
                                                  core::load_unaligned<Wide>(job.upstream + first));
    for (int lane = 0; lane < rows; ++lane) {
      core::DistilledRow& own = job.results[first + lane];
      if (job.weight[first + lane] == 0) {
        own = {};
      } else if (problem.summary != nullptr) {
        for_each_member<Wide>(own, results, [&](double& to, const Wide& x) { to = x.lane(lane); });
      } else {
        own.loss = results.loss.lane(lane);
        own.entropy = results.entropy.lane(lane);
      }
    }
  }
  if (has_gradient) write_panel(problem.grad, all, panel(teacher), false);
}

}  // namespace

void distill_tile(const DistillationJob& job) {
  job.problem.is_double ? distill_lanes<double>(job) : distill_lanes<float>(job);
}

}  // namespace softlane::cpu::SOFTLANE_ISA
