// The distillation loss of one row, for both back ends.
//
// Each class adds p log(p / q) + q - p, which is never negative, so nothing cancels between classes
// and an error in a normaliser counts only squared. These terms need both normalisers, so a row
// takes several passes, all but the first from the cache. A back end supplies a `Pair` for them:
//
//   Rows               OneRow<V>, where lanes outside the row hold -inf on both sides, or the like
//                      of it for a V that has another row in each lane
//   normalize(row)     joins what find_normalizers() gives for each part that the row is held in
//   maxima()           the largest logit of each side in the part at hand, as Sums<2>
//   sum<N>(o, f)       that part's totals of `f(student, teacher, terms)`, which fills N terms. `o`
//                      is whether `f` subtracts offsets, for a Pair that has a loop without them.
//   sum_and_keep<N>(o, f)  the same for the whole row, where `f` also returns a value for store()
//   store(least, g, f) the gradient is `g(student, kept)`. `f(student, teacher)` gives `kept` anew.
//                      Classes whose student's logit is below `least` have theirs already.
//   through_cap(gradient, student)  takes a gradient back through the student's cap, if it has one
//   leads(), share(x)  where threads share a row, only those that lead get totals. They work out
//                      what the others need, and share() passes it on.
//
// A Pair that would have to compute kept values anew may store the forward KL's gradient at once:
//
//   can_store_early()
//   sum_and_store<N>(o, stores, f)  as sum_and_keep(), where `f` returns the gradient
#pragma once

#include <cmath>

#include "core/load_step.h"
#include "core/log1p.h"

namespace softlane::core {

enum class DistillationStage : std::uint8_t { kWhole, kNormalizers, kDivergences, kFinish };

struct DistillationSettings {
  DistillationStage stage;
  double beta;
  Scaling student;
  Scaling teacher;
  /// How many summaries the stage goes on from.
  std::int64_t shards;
  /// Whether the student's entropy may be asked for, in this stage or a later one.
  bool has_entropy;
};

/// The types of a row's own values, where all lanes of a V belong to one row.
template <class Vector>
struct OneRow {
  using V = Vector;
  using Narrow = RealOf<V>;
  using Wide = double;

  SOFTLANE_INLINE static Narrow narrow(Wide x) { return static_cast<Narrow>(x); }
  SOFTLANE_INLINE static Wide widen(Narrow x) { return x; }
  /// For a V that has the row's value in each of its lanes.
  SOFTLANE_INLINE static Narrow from_lanes(const V& x) { return first_lane(x); }
  SOFTLANE_INLINE static bool are_zero(Narrow x) { return x == 0; }
  SOFTLANE_INLINE static Wide log(Wide x) { return ::log(x); }
};

template <int N, class Wide = double>
struct Sums {
  Wide of[N];
};

/// What turns the logits x of one side into probabilities.
template <class Wide>
struct NormalizerOf {
  Wide max;
  /// The sum of exp(x - max), and that of exp(x - max) (max - x), which gives the entropy.
  Wide sum;
  Wide gap;
};

/// For some of a row's classes, or for all.
template <class Wide>
struct SummaryOf {
  NormalizerOf<Wide> student;
  NormalizerOf<Wide> teacher;
  /// KL(s || m) and KL(t || m). The mixture m is s in the forward KL, and t in the reverse one.
  Wide of_student;
  Wide of_teacher;
  /// The sums of s and of the slopes (see ClassTerms), without the student's dominant class.
  Wide rest;
  Wide rest_slope;
};

using Normalizer = NormalizerOf<double>;
using DistillationSummary = SummaryOf<double>;

SOFTLANE_INLINE Normalizer merged(const Normalizer& a, const Normalizer& b) {
  const Normalizer top = a.max < b.max ? b : a;
  const Normalizer other = a.max < b.max ? a : b;
  if (other.sum == 0) return top;
  const double drop = top.max - other.max;
  const double factor = ::exp(-drop);
  return {top.max, top.sum + factor * other.sum,
          top.gap + (factor > 0 ? factor * (other.gap + drop * other.sum) : 0)};
}

/// Joins the summaries of the stage before, which `summary_of(shard)` returns.
template <class F>
SOFTLANE_INLINE DistillationSummary joined(const DistillationSettings& settings, F&& summary_of) {
  DistillationSummary row = summary_of(0);
  for (std::int64_t shard = 1; shard < settings.shards; ++shard) {
    const DistillationSummary other = summary_of(shard);
    // From kDivergences on, each summary has the normalisers of all classes.
    if (settings.stage == DistillationStage::kDivergences) {
      row.student = merged(row.student, other.student);
      row.teacher = merged(row.teacher, other.teacher);
    }
    row.of_student += other.of_student;
    row.of_teacher += other.of_teacher;
    row.rest += other.rest;
    row.rest_slope += other.rest_slope;
  }
  return row;
}

/// 0 if there are probabilities, and NaN if a logit is NaN or +inf, or if all are -inf.
template <class Wide>
SOFTLANE_INLINE Wide unless_unsound(const NormalizerOf<Wide>& n) {
  const Wide nan = not_a_number<Wide>();
  return select(is_finite(n.max), select(less(Wide(0), n.sum), Wide(0), nan), nan);
}

/// One side's exponentials, ready for a loop.
template <class Rows>
struct Side {
  using V = typename Rows::V;
  using Narrow = typename Rows::Narrow;

  Side() = default;
  SOFTLANE_INLINE explicit Side(const typename Rows::Wide& max) {
    const Shift<V> shift = shift_for(V(Rows::narrow(max)));
    const DoubleWord<V> own_peak = peak_of(shift);
    offset = Rows::from_lanes(shift.offset);
    top = Rows::from_lanes(shift.top);
    rounder = Rows::from_lanes(shift.rounder);
    floor = Rows::from_lanes(shift.floor);
    peak = Rows::widen(Rows::from_lanes(own_peak.hi)) + Rows::widen(Rows::from_lanes(own_peak.lo));
  }

  SOFTLANE_INLINE V less_offset(const V& x, bool has_offset) const {
    if (!has_offset) return x;
    return x - V(offset);
  }

  SOFTLANE_INLINE V term(const V& x) const { return term_of(x, rounder, floor); }

  Narrow offset;
  Narrow top;
  Narrow rounder;
  Narrow floor;
  typename Rows::Wide peak;
};

template <class V>
concept HasFastExp = V::kHasFastExp;

template <class V>
struct ClassTerms {
  V of_student;
  V of_teacher;
  /// The student's probability, s, which the forward KL has no use for.
  V probability;
  /// s log(s / m), or in the forward KL the whole gradient, s - t.
  V slope;
};

/// A class is dominant if the student gives it well over half of the probability. Its gradient is
/// a difference that cancels as the student grows confident. A row's gradients add up to 0, so it
/// is found from those of the other classes instead. This returns a logit that only it reaches.
template <class Wide>
SOFTLANE_INLINE Wide dominant_from(const NormalizerOf<Wide>& student) {
  // With such a sum, the second logit is over 0.1 below the first.
  return select(less(student.sum, Wide(1.9)), student.max - Wide(0.05), infinity<Wide>());
}

/// The terms of some classes, where both normalisers are known.
template <class Rows>
class Divergence {
  using V = typename Rows::V;
  using Narrow = typename Rows::Narrow;
  using Wide = typename Rows::Wide;
  using Real = RealOf<V>;
  using C = Constants<Real>;

 public:
  Divergence() = default;
  SOFTLANE_INLINE Divergence(const SummaryOf<Wide>& row, double beta)
      : student_(row.student.max),
        teacher_(row.teacher.max),
        student_share_(Rows::narrow(Wide(1) / (student_.peak * row.student.sum))),
        teacher_share_(Rows::narrow(Wide(1) / (teacher_.peak * row.teacher.sum))),
        // A beta that is too small for the type must not pass for the forward KL.
        beta_(static_cast<Real>(beta > 0 && beta < 1e-30 ? 1e-30 : beta)),
        rest_(static_cast<Real>(1 - beta)) {
    const DoubleWord<Wide> lead = two_sum(Rows::widen(teacher_.top), -Rows::widen(student_.top)) +
                                  Rows::log(row.teacher.sum / row.student.sum);
    lead_.hi = Rows::narrow(lead.hi);
    lead_.lo = Rows::narrow((lead.hi - Rows::widen(lead_.hi)) + lead.lo);
  }

  SOFTLANE_INLINE bool has_offset() const {
    return !Rows::are_zero(student_.offset) || !Rows::are_zero(teacher_.offset);
  }

  SOFTLANE_INLINE V student_probability(const V& logits) const {
    return student_.term(logits - V(student_.offset)) * V(student_share_);
  }

  template <bool kIsForward>
  SOFTLANE_INLINE ClassTerms<V> terms_of(const V& student, const V& teacher,
                                         bool has_offset = true) const {
    const V s = student_.less_offset(student, has_offset);
    const V t = teacher_.less_offset(teacher, has_offset);
    if constexpr (kIsForward && HasFastExp<V>) return forward_from_probabilities(s, t);
    // d = log t - log s, from the exact difference of the logits.
    const DoubleWord<V> exact = two_sum(t, -s);
    const V d =
        (exact.hi - V(lead_.hi)) + (select(is_finite(exact.hi), exact.lo, V(0)) - V(lead_.lo));
    const auto student_leads = less(d, V(0));
    const auto by_leader =
        [&](const auto& of_student, const auto& of_teacher)
            SOFTLANE_INLINE_LAMBDA { return select(student_leads, V(of_student), V(of_teacher)); };
    // The larger of the two probabilities. The smaller is that times Ratio::value.
    const V larger =
        term_of(select(student_leads, s, t), by_leader(student_.rounder, teacher_.rounder),
                by_leader(student_.floor, teacher_.floor)) *
        by_leader(student_share_, teacher_share_);
    const auto times_larger = [&](const V& x) SOFTLANE_INLINE_LAMBDA {
      return zero_where(equal(larger, V(0)), larger * x);
    };
    const V distance = magnitude(d);
    const Ratio ratio = ratio_for(distance);
    const V probability = times_larger(select(student_leads, V(1), ratio.value));

    if (kIsForward || rest_ == 0) {
      // Where the smaller is p, and where the larger is.
      const V from_smaller = select(ratio.is_near, -mul_add(distance, ratio.less_one, ratio.tail),
                                    -mul_add(ratio.distance, ratio.value, ratio.less_one));
      const V from_larger = select(ratio.is_near, ratio.tail, distance + ratio.less_one);
      if constexpr (kIsForward) {
        return {V(0), times_larger(select(student_leads, from_smaller, from_larger)), probability,
                times_larger(select(student_leads, -ratio.less_one, ratio.less_one))};
      }
      return {times_larger(select(student_leads, from_larger, from_smaller)), V(0), probability,
              times_larger(select(student_leads, distance, -ratio.distance * ratio.value))};
    }

    // m = larger (1 + y) = larger 2^k (1 + f)
    const V own = by_leader(rest_, beta_);
    const V other = by_leader(beta_, rest_);
    const V y = other * ratio.less_one;
    const V mixture = mul_add(other, ratio.value, own);
    const V biased(C::kRounder + C::kBias);
    const V k = exponent_to_low_bits(mixture * V(C::kSqrt2)) - biased;
    const auto is_close = equal(k, V(0));
    const V f = select(is_close, y, mul_add(mixture, low_bits_to_exponent(biased - k), V(-1)));
    const V correction = log1p_parts(f).correction;
    const V log_mixture = mul_add(k, V(C::kLn2Hi), f + mul_add(k, V(C::kLn2Lo), correction));
    const V of_larger = select(is_close, -correction, y - log_mixture);
    // log(smaller / m)
    const V x = -(ratio.distance + log_mixture);
    const V of_smaller =
        select(less(magnitude(x), V(kNear)), ratio.value * (x * x * C::exp_tail(-x)),
               mul_add(ratio.value, x, -own * ratio.less_one));
    return {times_larger(select(student_leads, of_larger, of_smaller)),
            times_larger(select(student_leads, of_smaller, of_larger)), probability,
            times_larger(select(student_leads, -log_mixture, ratio.value * x))};
  }

 private:
  /// Below this, exp(x) - 1 - x comes straight from the polynomial.
  static constexpr Real kNear = 0.34;

  /// Where an exponential is one instruction, it is cheapest to take both probabilities. They are
  /// subtracted only where they differ by a third, so a term is within 1e-4 of itself.
  SOFTLANE_INLINE ClassTerms<V> forward_from_probabilities(const V& s, const V& t) const {
    // A lead of few bits comes off the logit of the larger size exactly, wherever d is small.
    const Real rounder = C::kRounder / 256;
    const Real coarse_lead = (lead_.hi + rounder) - rounder;
    const V fine_lead((lead_.hi - coarse_lead) + lead_.lo);
    const auto is_student_larger = less(magnitude(t), magnitude(s));
    const V d = (select(is_student_larger, t, t - V(coarse_lead)) -
                 select(is_student_larger, s + V(coarse_lead), s)) -
                fine_lead;
    const V of_teacher = teacher_.term(t) * V(teacher_share_);
    const V far_slope = mul_add(student_.term(s), V(student_share_), -of_teacher);
    const V far = select(equal(of_teacher, V(0)), far_slope, mul_add(of_teacher, d, far_slope));
    const V moved = of_teacher * d;
    const V near = moved * d * C::exp_tail(-d);
    const auto is_near = less(magnitude(d), V(kNear));
    return {V(0), select(is_near, near, far), V(0), select(is_near, near - moved, far_slope)};
  }

  struct Ratio {
    /// It is finite: see `value`.
    V distance;
    /// exp(-distance), which is 0 where the distance has been cut short.
    V value;
    V less_one;
    /// less_one + distance, where is_near.
    V tail;
    typename V::Mask is_near;
  };

  SOFTLANE_INLINE static Ratio ratio_for(const V& distance) {
    const Shift<V> shift = no_shift<V>();
    const V x = maximum(shift.floor, -distance);
    const auto [n, coarse, power] = reduce_argument(x, shift.rounder);
    const V r = mul_add(n, V(-C::kLn2Lo), coarse);
    const V tail = r * r * C::exp_tail(r);
    return {-x, times_one_plus(power, r + tail), mul_add(power, r + tail, power - V(1)), tail,
            less(distance, V(kNear))};
  }

  Side<Rows> student_;
  Side<Rows> teacher_;
  Narrow student_share_;
  Narrow teacher_share_;
  /// The teacher's logsumexp less the student's.
  DoubleWord<Narrow> lead_;
  Real beta_;
  Real rest_;
};

template <class Pair, class Wide>
SOFTLANE_INLINE void find_normalizers(Pair& pair, bool has_entropy, SummaryOf<Wide>& part) {
  using Rows = typename Pair::Rows;
  using V = typename Rows::V;
  const Sums<2, Wide> maxima = pair.maxima();
  const Side<Rows> student(maxima.of[0]);
  const Side<Rows> teacher(maxima.of[1]);
  const bool has_offset = !Rows::are_zero(student.offset) || !Rows::are_zero(teacher.offset);
  // Where all logits are -inf, their gaps are 0.
  const auto top = maximum(student.floor, student.top);
  const auto add_terms = [=]<int N>(const V& s, const V& t, V(&terms)[N]) SOFTLANE_INLINE_LAMBDA {
    V x = student.less_offset(s, has_offset);
    if constexpr (N == 3) x = maximum(V(student.floor), x);
    terms[0] = student.term(x);
    terms[1] = teacher.term(teacher.less_offset(t, has_offset));
    if constexpr (N == 3) terms[2] = terms[0] * (V(top) - x);
  };
  Sums<3, Wide> sums;
  if (has_entropy) {
    sums = pair.template sum<3>(has_offset, add_terms);
  } else {
    const Sums<2, Wide> two = pair.template sum<2>(has_offset, add_terms);
    sums = {{two.of[0], two.of[1], Wide(0)}};
  }
  if (!pair.leads()) return;
  part.student = {maxima.of[0], sums.of[0] / student.peak, sums.of[2] / student.peak};
  part.teacher = {maxima.of[1], sums.of[1] / teacher.peak, Wide(0)};
}

/// What the passes after the normalisers need of a row.
template <class Rows>
struct NormalizedRow {
  Divergence<Rows> divergence;
  typename Rows::Narrow dominant;
  /// What every gradient is multiplied by.
  typename Rows::Narrow factor;
};

/// The forward KL needs only the first two sums. `sum(f)` runs the pass.
template <bool kIsForward, class Rows, class Sum>
SOFTLANE_INLINE void find_divergences(const NormalizedRow<Rows>& given, bool has_offset, Sum&& sum,
                                      SummaryOf<typename Rows::Wide>& row) {
  using V = typename Rows::V;
  constexpr int kSums = kIsForward ? 2 : 4;
  const auto sums =
      sum([=](const V& student, const V& teacher, V(&terms)[kSums]) SOFTLANE_INLINE_LAMBDA {
        const ClassTerms<V> own =
            given.divergence.template terms_of<kIsForward>(student, teacher, has_offset);
        const auto is_rest = less(student, V(given.dominant));
        terms[0] = own.of_teacher;
        terms[1] = select(is_rest, own.slope, V(0));
        if constexpr (!kIsForward) {
          terms[2] = own.of_student;
          terms[3] = select(is_rest, own.probability, V(0));
        }
        return own.slope;
      });
  row.of_teacher = sums.of[0];
  row.rest_slope = sums.of[1];
  if constexpr (!kIsForward) {
    row.of_student = sums.of[2];
    row.rest = sums.of[3];
  }
}

template <class Wide>
struct Distilled {
  /// Of the classes that the Pair holds.
  SummaryOf<Wide> summary;
  /// Of all classes, in the stages that know them.
  Wide loss;
  Wide entropy;
};

using DistilledRow = Distilled<double>;

/// Takes a row through a stage. `earlier()` returns the joined summaries of the stage before. If
/// `has_gradient`, it stores the gradient of `upstream` times the loss.
template <class Pair, class Earlier, class Wide>
SOFTLANE_INLINE Distilled<Wide> distill(Pair& pair, const DistillationSettings& settings,
                                        Earlier&& earlier, bool has_gradient, Wide upstream) {
  using Rows = typename Pair::Rows;
  using V = typename Rows::V;
  using Narrow = typename Rows::Narrow;
  using enum DistillationStage;
  const DistillationStage stage = settings.stage;
  SummaryOf<Wide> row{};
  if (stage == kWhole || stage == kNormalizers) {
    pair.normalize(row);
    if (stage == kNormalizers) return {row, Wide(0), Wide(0)};
  } else {
    row = earlier();
  }

  const double beta = settings.beta;
  const Wide zero_or_nan = unless_unsound(row.student) + unless_unsound(row.teacher);
  const Wide student_weight(beta == 1 ? 1 : 1 - beta);
  NormalizedRow<Rows> given;
  if (pair.leads()) {
    given = {{row, beta},
             Rows::narrow(dominant_from(row.student)),
             Rows::narrow(upstream * student_weight * Wide(settings.student.scale) + zero_or_nan)};
  }
  pair.share(given);
  const bool has_offset = given.divergence.has_offset();
  const auto gradient_from = [=, &pair](const V& student, const V& slope) SOFTLANE_INLINE_LAMBDA {
    return pair.through_cap(slope, student) * V(given.factor);
  };

  bool has_stored = false;
  const auto sum_forward = [&](const auto& f) SOFTLANE_INLINE_LAMBDA {
    if constexpr (requires { pair.can_store_early(); }) {
      has_stored = has_gradient && pair.can_store_early();
      return pair.template sum_and_store<2>(
          has_offset, has_stored, [&](const V& s, const V& t, V(&terms)[2]) SOFTLANE_INLINE_LAMBDA {
            return gradient_from(s, f(s, t, terms));
          });
    } else {
      return pair.template sum_and_keep<2>(has_offset, f);
    }
  };
  const auto sum_others = [&](const auto& f) SOFTLANE_INLINE_LAMBDA {
    return pair.template sum_and_keep<4>(has_offset, f);
  };
  if (stage != kFinish && beta == 0) find_divergences<true>(given, has_offset, sum_forward, row);
  if (stage != kFinish && beta != 0) find_divergences<false>(given, has_offset, sum_others, row);

  if (has_gradient) {
    struct {
      Narrow rest;
      Narrow rest_slope;
      Narrow mean;
    } sums;
    if (pair.leads()) {
      // The two are equal where no class is dominant, but the second shares the slopes' errors.
      const Wide mean = beta == 0 ? row.of_student
                                  : select(is_finite(Rows::widen(given.dominant)), row.of_student,
                                           row.rest_slope / row.rest);
      sums = {Rows::narrow(row.rest), Rows::narrow(row.rest_slope), Rows::narrow(mean)};
    }
    pair.share(sums);
    pair.store(
        has_stored ? given.dominant : -infinity<Narrow>(),
        [=](const V& student, V slope) SOFTLANE_INLINE_LAMBDA {
          const auto is_rest = less(student, V(given.dominant));
          if (beta == 0) {
            slope = select(is_rest, slope, V(-sums.rest_slope));
          } else {
            const V s = given.divergence.student_probability(student);
            const V other =
                zero_where(equal(s, V(0)), select(is_rest, V(sums.mean), V(sums.rest_slope)));
            slope = mul_add(-s, other, select(is_rest, slope, slope * V(sums.rest)));
          }
          return gradient_from(student, slope);
        },
        [=](const V& student, const V& teacher) SOFTLANE_INLINE_LAMBDA {
          return beta == 0 ? given.divergence.template terms_of<true>(student, teacher).slope
                           : given.divergence.template terms_of<false>(student, teacher).slope;
        });
  }
  if (!pair.leads()) return {};
  const Wide loss = student_weight * row.of_student + Wide(beta == 0 ? 1 : beta) * row.of_teacher;
  const Wide entropy = Rows::log(row.student.sum) + row.student.gap / row.student.sum;
  return {row, loss + zero_or_nan, maximum(Wide(0), entropy) + zero_or_nan};
}

}  // namespace softlane::core
