// The distillation loss of one row, for both back ends.
//
// Each class adds p log(p / q) + q - p, which is never negative, so nothing cancels between classes
// and an error in a normaliser counts only squared. These terms need both normalisers, so a row
// takes several passes, all but the first from the cache. A back end supplies a `Pair` for them:
//
//   V                  its vector type. Lanes outside the row hold -inf on both sides.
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

template <int N>
struct Sums {
  double of[N];
};

/// What turns the logits x of one side into probabilities.
struct Normalizer {
  double max;
  /// The sum of exp(x - max), and that of exp(x - max) (max - x), which gives the entropy.
  double sum;
  double gap;
};

/// For some of a row's classes, or for all.
struct DistillationSummary {
  Normalizer student;
  Normalizer teacher;
  /// KL(s || m) and KL(t || m). The mixture m is s in the forward KL, and t in the reverse one.
  double of_student;
  double of_teacher;
  /// The sums of s and of the slopes (see ClassTerms), without the student's dominant class.
  double rest;
  double rest_slope;
};

SOFTLANE_INLINE Normalizer merged(const Normalizer& a, const Normalizer& b) {
  const Normalizer top = a.max < b.max ? b : a;
  const Normalizer other = a.max < b.max ? a : b;
  if (other.sum == 0) return top;
  const double drop = top.max - other.max;
  const double factor = ::exp(-drop);
  return {top.max, top.sum + factor * other.sum,
          top.gap + (factor > 0 ? factor * (other.gap + drop * other.sum) : 0)};
}

/// Whether there are probabilities: no logit is NaN or +inf, and not all are -inf.
SOFTLANE_INLINE bool is_sound(const Normalizer& n) { return is_finite(n.max) && n.sum > 0; }

/// One side's exponentials, ready for a loop.
template <class V>
struct Side {
  using Real = RealOf<V>;

  Side() = default;
  SOFTLANE_INLINE explicit Side(double max) {
    const Shift<V> shift = shift_for(V(static_cast<Real>(max)));
    const DoubleWord<V> own_peak = peak_of(shift);
    offset = first_lane(shift.offset);
    top = first_lane(shift.top);
    rounder = first_lane(shift.rounder);
    floor = first_lane(shift.floor);
    peak = double{first_lane(own_peak.hi)} + first_lane(own_peak.lo);
  }

  SOFTLANE_INLINE V less_offset(const V& x, bool has_offset) const {
    if (!has_offset) return x;
    return x - V(offset);
  }

  SOFTLANE_INLINE V term(const V& x) const { return term_of(x, rounder, floor); }

  Real offset;
  Real top;
  Real rounder;
  Real floor;
  double peak;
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
SOFTLANE_INLINE double dominant_from(const Normalizer& student) {
  // With such a sum, the second logit is over 0.1 below the first.
  return student.sum < 1.9 ? student.max - 0.05 : infinity<double>();
}

/// The terms of some classes, where both normalisers are known.
template <class V>
class Divergence {
  using Real = RealOf<V>;
  using C = Constants<Real>;

 public:
  Divergence() = default;
  SOFTLANE_INLINE Divergence(const DistillationSummary& row, double beta)
      : student_(row.student.max),
        teacher_(row.teacher.max),
        student_share_(static_cast<Real>(1 / (student_.peak * row.student.sum))),
        teacher_share_(static_cast<Real>(1 / (teacher_.peak * row.teacher.sum))),
        lead_(split<Real>(two_sum(double{teacher_.top}, -double{student_.top}) +
                          ::log(row.teacher.sum / row.student.sum))),
        // A beta that is too small for the type must not pass for the forward KL.
        beta_(static_cast<Real>(beta > 0 && beta < 1e-30 ? 1e-30 : beta)),
        rest_(static_cast<Real>(1 - beta)) {}

  SOFTLANE_INLINE bool has_offset() const { return student_.offset != 0 || teacher_.offset != 0; }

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
    const auto by_leader = [&](Real of_student, Real of_teacher) SOFTLANE_INLINE_LAMBDA {
      return select(student_leads, V(of_student), V(of_teacher));
    };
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

  Side<V> student_;
  Side<V> teacher_;
  Real student_share_;
  Real teacher_share_;
  /// The teacher's logsumexp less the student's.
  DoubleWord<Real> lead_;
  Real beta_;
  Real rest_;
};

template <class Pair>
SOFTLANE_INLINE void find_normalizers(Pair& pair, bool has_entropy, DistillationSummary& part) {
  using V = typename Pair::V;
  const Sums<2> maxima = pair.maxima();
  const Side<V> student(maxima.of[0]);
  const Side<V> teacher(maxima.of[1]);
  const bool has_offset = student.offset != 0 || teacher.offset != 0;
  // Where all logits are -inf, their gaps are 0.
  const auto top = maximum(student.floor, student.top);
  const auto add_terms = [=]<int N>(const V& s, const V& t, V(&terms)[N]) SOFTLANE_INLINE_LAMBDA {
    V x = student.less_offset(s, has_offset);
    if constexpr (N == 3) x = maximum(V(student.floor), x);
    terms[0] = student.term(x);
    terms[1] = teacher.term(teacher.less_offset(t, has_offset));
    if constexpr (N == 3) terms[2] = terms[0] * (V(top) - x);
  };
  Sums<3> sums;
  if (has_entropy) {
    sums = pair.template sum<3>(has_offset, add_terms);
  } else {
    const Sums<2> two = pair.template sum<2>(has_offset, add_terms);
    sums = {{two.of[0], two.of[1], 0}};
  }
  if (!pair.leads()) return;
  part.student = {maxima.of[0], sums.of[0] / student.peak, sums.of[2] / student.peak};
  part.teacher = {maxima.of[1], sums.of[1] / teacher.peak, 0};
}

/// What the passes after the normalisers need of a row.
template <class V>
struct NormalizedRow {
  Divergence<V> divergence;
  RealOf<V> dominant;
  /// What every gradient is multiplied by.
  RealOf<V> factor;
};

/// The forward KL needs only the first two sums. `sum(f)` runs the pass.
template <bool kIsForward, class V, class Sum>
SOFTLANE_INLINE void find_divergences(const NormalizedRow<V>& given, bool has_offset, Sum&& sum,
                                      DistillationSummary& row) {
  constexpr int kSums = kIsForward ? 2 : 4;
  const Sums<kSums> sums =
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

struct DistilledRow {
  /// Of the classes that the Pair holds.
  DistillationSummary summary;
  /// Of all classes, in the stages that know them.
  double loss;
  double entropy;
};

/// Takes a row through a stage. `summary_of(shard)` returns one from the stage before. If
/// `has_gradient`, it stores the gradient of `upstream` times the loss.
template <class Pair, class SummaryOf>
SOFTLANE_INLINE DistilledRow distill(Pair& pair, const DistillationSettings& settings,
                                     SummaryOf&& summary_of, bool has_gradient, double upstream) {
  using V = typename Pair::V;
  using Real = RealOf<V>;
  using enum DistillationStage;
  const DistillationStage stage = settings.stage;
  DistillationSummary row{};
  if (stage == kWhole || stage == kNormalizers) {
    pair.normalize(row);
    if (stage == kNormalizers) return {row, 0, 0};
  } else {
    row = summary_of(0);
    for (std::int64_t shard = 1; shard < settings.shards; ++shard) {
      const DistillationSummary other = summary_of(shard);
      // From kDivergences on, each summary has the normalisers of all classes.
      if (stage == kDivergences) {
        row.student = merged(row.student, other.student);
        row.teacher = merged(row.teacher, other.teacher);
      }
      row.of_student += other.of_student;
      row.of_teacher += other.of_teacher;
      row.rest += other.rest;
      row.rest_slope += other.rest_slope;
    }
  }

  const double beta = settings.beta;
  const double unless_unsound =
      is_sound(row.student) && is_sound(row.teacher) ? 0 : not_a_number<double>();
  const double student_weight = beta == 1 ? 1 : 1 - beta;
  NormalizedRow<V> given;
  if (pair.leads()) {
    given = {
        {row, beta},
        static_cast<Real>(dominant_from(row.student)),
        static_cast<Real>(upstream * student_weight * settings.student.scale + unless_unsound)};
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
      Real rest;
      Real rest_slope;
      Real mean;
    } sums;
    if (pair.leads()) {
      // The two are equal where no class is dominant, but the second shares the slopes' errors.
      const double mean =
          is_finite(given.dominant) || beta == 0 ? row.of_student : row.rest_slope / row.rest;
      sums = {static_cast<Real>(row.rest), static_cast<Real>(row.rest_slope),
              static_cast<Real>(mean)};
    }
    pair.share(sums);
    pair.store(
        has_stored ? given.dominant : -infinity<Real>(),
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
  const double loss = student_weight * row.of_student + (beta == 0 ? 1 : beta) * row.of_teacher;
  const double entropy = ::log(row.student.sum) + row.student.gap / row.student.sum;
  return {row, loss + unless_unsound, (entropy < 0 ? 0 : entropy) + unless_unsound};
}

}  // namespace softlane::core
