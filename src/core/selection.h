// The rules of sampling, for both back ends: which logits the filters keep, and which is drawn.
//
// Every filter comes down to a threshold on the logits, so no row is sorted. A back end supplies a
// `Row`, which can search for such thresholds:
//
//   max()                            the largest logit
//   kth_largest(k)                   -inf if fewer than k are finite
//   mass_from(threshold)             of the logits from there up, in units of the largest one's
//   threshold_for(mass, lowest)      the largest threshold that keeps this mass. `lowest` keeps it.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/convert.h"
#include "core/exp.h"
#include "core/log1p.h"
#include "core/random.h"

namespace softlane::core {

enum class SelectionKind : std::uint8_t { kSample, kFilter, kTop, kTopLogits };

/// Whether it finds the k best classes.
constexpr bool is_top(SelectionKind kind) {
  return kind == SelectionKind::kTop || kind == SelectionKind::kTopLogits;
}

/// One row's options.
struct Filters {
  double temperature;
  std::int64_t top_k;
  double top_p;
  double min_p;
};

/// What can be wrong with a row.
enum class RowFault : std::uint8_t {
  kNone,
  kLogits,
  kTemperature,
  kTopK,
  kTopP,
  kMinP,
  kRepetition,
  kFrequency,
  kPresence,
  kHistory
};

struct FoundFault {
  RowFault fault = RowFault::kNone;
  /// The option's value.
  double value = 0;
  /// For a token of the history that is no class.
  std::int64_t classes = 0;
};

/// The host checks the options that are numbers, and the kernels those that are arrays.
constexpr FoundFault fault_of(const Filters& f, SelectionKind kind) {
  const bool is_greedy = f.temperature == 0 && kind == SelectionKind::kSample;
  if (!is_greedy && !(f.temperature >= 1e-18 && f.temperature <= 1e18)) {
    return {RowFault::kTemperature, f.temperature};
  }
  if (f.top_k < 0) return {RowFault::kTopK, static_cast<double>(f.top_k)};
  if (!(f.top_p >= 0 && f.top_p <= 1)) return {RowFault::kTopP, f.top_p};
  if (!(f.min_p >= 0 && f.min_p <= 1)) return {RowFault::kMinP, f.min_p};
  return {};
}

/// 53 random bits, as a number in [0, 1). `row` is 0 if each row has a seed of its own.
SOFTLANE_INLINE double uniform_for(std::uint64_t seed, std::uint64_t offset, std::uint64_t row) {
  return static_cast<double>(philox({row, offset}, seed).low >> 11U) * 0x1p-53;
}

/// An integer that is ordered as the numbers are. Neighbouring numbers have neighbouring keys.
template <class Real>
SOFTLANE_INLINE std::int64_t key_of(Real x) {
  using Bits = std::conditional_t<std::is_same_v<Real, float>, std::int32_t, std::int64_t>;
  const auto size = static_cast<std::int64_t>(bits_as<Bits>(magnitude(x)));
  return bits_as<Bits>(x) < 0 ? -size : size;
}

template <class Real>
SOFTLANE_INLINE Real number_of(std::int64_t key) {
  using Bits = std::conditional_t<std::is_same_v<Real, float>, std::int32_t, std::int64_t>;
  return key < 0 ? -bits_as<Real>(static_cast<Bits>(-key)) : bits_as<Real>(static_cast<Bits>(key));
}

/// The mass of the logits that a threshold keeps, in units of the largest one's.
struct KeptMass {
  /// Without one maximal entry, so that a confident row keeps its small log-probability.
  DoubleWord<double> rest;
};

/// x / divisor. A back end may use the inverse, and then get NaN where the quotient is not finite.
template <class V, class Real>
SOFTLANE_INLINE V moderate_quotient(const V& x, Real divisor, Real /*inverse*/) {
  return x / V(divisor);
}

/// A row's logits after its temperature, and their exponentials.
template <class V>
class Tempered {
  using Real = RealOf<V>;

 public:
  Tempered() = default;
  SOFTLANE_INLINE Tempered(Real max, double temperature)
      : temperature_(static_cast<Real>(temperature)),
        inverse_(1 / temperature_),
        // Beyond this the quotients might overflow, or be rounded by as much as matters.
        origin_(magnitude(max) > 0x1p16 * temperature ? max : 0),
        top_((max - origin_) / temperature_),
        shift_(shift_for(V(top_))) {}

  /// Whether term() has nothing to subtract.
  SOFTLANE_INLINE bool is_moderate() const { return origin_ == 0 && !shift_.has_offset; }

  /// exp(x / temperature), times a constant. That of the largest logit is peak(). A loop may pass
  /// is_moderate() as a constant.
  SOFTLANE_INLINE V term(const V& x, bool is_moderate = false) const {
    V z = x;
    if (!is_moderate && origin_ != 0) z = z - V(origin_);
    if (temperature_ != 1) z = moderate_quotient(z, temperature_, inverse_);
    if (!is_moderate && shift_.has_offset) z = z - shift_.offset;
    return term_of(z, shift_.rounder, shift_.floor);
  }

  SOFTLANE_INLINE DoubleWord<V> peak() const { return peak_of(shift_); }

  /// `log_sum` is log_sum_of() the logits that x is among.
  SOFTLANE_INLINE double log_prob(Real x, double log_sum) const {
    return (double{(x - origin_) / temperature_} - top_) - log_sum;
  }

 private:
  Real temperature_;
  Real inverse_;
  Real origin_;
  Real top_;
  Shift<V> shift_;
};

SOFTLANE_INLINE double log_sum_of(const KeptMass& kept) { return log1p_double_word(kept.rest).hi; }

/// The least finite logit that has at least `share` of the probability of `max`.
template <class Real>
SOFTLANE_INLINE Real logit_with_share(Real max, double temperature, double share) {
  const double exact = max + temperature * ::log(share);
  if (!(exact > -Constants<Real>::kLargest)) return -Constants<Real>::kLargest;
  const auto nearest = static_cast<Real>(exact);
  return nearest < exact ? number_of<Real>(key_of(nearest) + 1) : nearest;
}

/// The most logits that find_threshold() asks kth_largest() for, or 0.
SOFTLANE_INLINE std::int64_t deepest_rank(const Filters& f, std::int64_t min_keep,
                                          std::int64_t classes) {
  const std::int64_t k = f.top_k < classes ? f.top_k : 0;
  return min_keep > k && min_keep > 1 ? min_keep : k;
}

/// The least logit that top-k, top-p and min-p keep, in that order. It is finite.
template <class Row>
SOFTLANE_INLINE auto find_threshold(Row& row, const Filters& f, std::int64_t min_keep,
                                    std::int64_t classes) {
  using Real = decltype(row.max());
  constexpr Real kLowest = -Constants<Real>::kLargest;
  const auto larger = [](Real a, Real b) SOFTLANE_INLINE_LAMBDA { return a > b ? a : b; };
  if (min_keep >= classes) return kLowest;
  // No filter may set the threshold above this.
  const Real ceiling = min_keep > 1 ? larger(kLowest, row.kth_largest(min_keep)) : row.max();
  Real threshold = kLowest;
  if (f.top_k > 0 && f.top_k < classes) {
    threshold = f.top_k > min_keep ? larger(kLowest, row.kth_largest(f.top_k)) : ceiling;
  }
  if (f.top_p == 0) return ceiling;
  if (f.top_p < 1 && threshold < ceiling) {
    const double total = row.mass_from(threshold);
    // All logits below this together have less than half of the mass that is to go.
    const double share = (1 - f.top_p) * total / (2 * static_cast<double>(classes));
    const Real lowest = larger(threshold, logit_with_share(row.max(), f.temperature, share));
    threshold = row.threshold_for(f.top_p * total, lowest);
  }
  if (f.min_p > 0)
    threshold = larger(threshold, logit_with_share(row.max(), f.temperature, f.min_p));
  return threshold < ceiling ? threshold : ceiling;
}

/// One level of the inversion of a distribution: returns the part that `uniform` falls in, and
/// turns it into a uniform number within that part. A part of no mass is never chosen. As each
/// level has a sum of its own, a small mass needs to be right only relative to itself.
template <class Mass>
SOFTLANE_INLINE std::int64_t choose_part(double& uniform, std::int64_t parts, Mass&& mass_of) {
  double total = 0;
  for (std::int64_t i = 0; i < parts; ++i) total += mass_of(i);
  double left = uniform * total;
  std::int64_t chosen = 0;
  for (std::int64_t i = 0; i < parts; ++i) {
    const double mass = mass_of(i);
    if (left < mass) {
      uniform = left / mass;
      return i;
    }
    if (mass > 0) chosen = i;
    left -= mass;
  }
  // Rounding has carried it past the end.
  uniform = 1;
  return chosen;
}

}  // namespace softlane::core
