// Softmax cross-entropy and its gradient, as row ops (see row_op.h).
//
// Class c carries the mass m_c = w_c ((1 - smoothing) t_c + smoothing / classes), where t is the
// dense target or the one-hot label. With M the sum of the masses:
//
//   loss   = sum(m_c (max - x_c)) + M log1p(rest)
//   grad_c = upstream (M p_c - m_c)
//
// No term of the loss is negative, so nothing cancels. Input 0 is the logits, input 1 the dense
// target.
#pragma once

#include <type_traits>

#include "core/loss_settings.h"
#include "core/loss_sum.h"
#include "core/statistics.h"

namespace softlane::core {

enum class Labels { kIndex, kDense };

/// The per-row arguments.
template <class R>
struct LossInputs {
  /// The row's sample weight, times the gradient that reaches its weighted loss.
  Wide<R> upstream;
  Wide<R> sample_weight;
  // Index labels only. The label is kBlockClasses * label_block + label_index.
  R label_block;
  R label_index;
  R label_logit;
  Wide<R> label_weight;
  /// The backward pass only: what the forward pass saved. For log-probabilities it is all 0.
  MaxRest<R> saved;
};

/// What the gradient of a row is made from.
template <class R>
struct DenseGradientRow {
  /// Turns a shifted exponential into upstream M p_c.
  R scale;
  /// Times w_c t_c, and times w_c, these make up -upstream m_c.
  R per_target;
  R per_class;
};

template <class R>
struct IndexGradientRow : DenseGradientRow<R> {
  R label_block;
  R label_index;
  R label_gradient;
};

/// Masses, and how far below the maximum they lie.
template <class R>
struct Spread {
  Wide<R> mass;
  /// sum(mass (max - x)) / 4. The quarter leaves room for logits near the ends of the type's range;
  /// a smaller share would flush terms above 1e-307 to zero.
  Wide<R> quarter_gap;
};

/// mass * value, where no mass gives 0 even at an infinite value.
template <class R>
SOFTLANE_INLINE Wide<R> weigh(const Wide<R>& mass, const Wide<R>& value) {
  return select(equal(mass.hi, R(0)), widen(R(0)), mass * value);
}

/// (max - x) / 4 exactly.
template <class R>
SOFTLANE_INLINE Wide<R> quarter_distance(const R& max, const R& x) {
  return two_sum(max * R(0.25), x * R(-0.25));
}

/// Two blocks' spreads together, each measured from its own maximum.
template <class R>
SOFTLANE_PER_ROW Spread<R> merge_spread(const Spread<R>& a, const R& a_max, const Spread<R>& b,
                                        const R& b_max) {
  const Wide<R> rise = quarter_distance(saturate(b_max), saturate(a_max));
  const auto b_wins = less(a_max, b_max);
  const Wide<R> lift = select(b_wins, a.mass, scaled(b.mass, R(-1))) * rise;
  return {a.mass + b.mass, a.quarter_gap + b.quarter_gap + lift};
}

/// The gradient formula, which the fused pass and the backward pass share.
template <class R, Labels kLabels>
struct LossGradient {
  using Real = RealOf<R>;
  static constexpr bool kDense = kLabels == Labels::kDense;

  using GradientRow = std::conditional_t<kDense, DenseGradientRow<R>, IndexGradientRow<R>>;

  LossSettings<Real> settings;

  SOFTLANE_INLINE bool is_plain() const {
    return !settings.smoothed && !settings.weighted && !settings.log_probs;
  }
  SOFTLANE_INLINE void make_plain() {
    settings.smoothed = settings.weighted = settings.log_probs = false;
  }

  template <class At, class V>
  SOFTLANE_INLINE V weighted(const At& at, const V& x) const {
    return settings.weighted ? x * at.class_weight() : x;
  }

  /// M, from sum(w_c t_c).
  SOFTLANE_INLINE Wide<R> total_mass(const Wide<R>& target_mass) const {
    if (!settings.smoothed) return target_mass;
    return splat<R>(settings.label_share) * target_mass +
           splat<R>(settings.class_share) * splat<R>(settings.total_weight);
  }

  SOFTLANE_PER_ROW GradientRow gradient_row(const LossInputs<R>& in, const Shift<R>& shift,
                                            const Wide<R>& peak, const Wide<R>& rest,
                                            const Wide<R>& target_mass) const {
    const Wide<R> sum = rest + R(1);
    GradientRow row;
    row.scale = rounded(in.upstream * total_mass(target_mass) / (peak * sum));
    Wide<R> per_target = in.upstream;
    Wide<R> per_class = widen(R(0));
    if (settings.smoothed) {
      per_target = in.upstream * splat<R>(settings.label_share);
      per_class = in.upstream * splat<R>(settings.class_share);
    }
    row.per_target = -rounded(per_target);
    row.per_class = -rounded(per_class);
    if constexpr (!kDense) {
      const R mass =
          rounded((settings.smoothed ? per_target + per_class : per_target) * target_mass);
      const R logit = settings.log_probs ? below_ceiling(in.label_logit) : in.label_logit;
      row.label_gradient = mul_add(shifted_exp(shift, logit), row.scale, -mass);
      if (!settings.smoothed) {
        // That is mass (p - 1), which cancels for a confident row. Below the maximum p <= 1/2.
        const R confident = -mass * rounded(rest / sum);
        row.label_gradient =
            select(equal(in.label_logit, shift.max), confident, row.label_gradient);
      }
      row.label_block = in.label_block;
      row.label_index = in.label_index;
    }
    return row;
  }

  /// Hides the label from the blocks that do not hold it.
  SOFTLANE_INLINE void enter_block(GradientRow& row, std::int64_t block) const {
    if constexpr (!kDense) {
      const R here(static_cast<Real>(block));
      row.label_index = select(equal(row.label_block, here), row.label_index, R(-1));
    }
  }

  /// The gradient of the elements whose shifted exponentials are `e`.
  template <class At, class V>
  SOFTLANE_INLINE V gradient(const At& at, const GradientRow& row, const V& e) const {
    if constexpr (kDense) {
      const V mass = mul_add(at.input(1), at.row(row.per_target), at.row(row.per_class));
      return mul_add(e, at.row(row.scale), weighted(at, mass));
    } else {
      const V elsewhere = mul_add(e, at.row(row.scale), weighted(at, at.row(row.per_class)));
      if (!at.may_hold_label()) [[likely]]
        return elsewhere;
      const auto at_label = equal(at.class_index(), at.row(row.label_index));
      return select(at_label, at.row(row.label_gradient), elsewhere);
    }
  }
};

/// The loss, and in the store step its gradient or the log-probabilities.
template <class R, Labels kLabels>
struct CrossEntropy : LossGradient<R, kLabels> {
  using Base = LossGradient<R, kLabels>;
  using Base::kDense;
  using Base::settings;

  // Sum 0 is the rest. Each Spread takes two more: the target's if dense, then the smoothing's.
  static constexpr int kTargetSum = 1;
  static constexpr int kSmoothingSum = kDense ? 3 : 1;
  static constexpr OpTraits kTraits{
      .inputs = kDense ? 2 : 1, .sums = kSmoothingSum + 2, .counts = true, .keeps = true};

  struct Stats : MaxRest<R> {
    /// peak_of(shift_for(max))
    Wide<R> peak;
    Spread<R> target;
    /// With the masses w_c * settings.shrink.
    Spread<R> smoothing;
  };
  struct Row : Base::GradientRow {
    /// Where `hi` is not finite, `lo` is the loss times kHugeScale: a mean may yet be in range.
    Wide<R> loss;
    MaxRest<R> statistics;
    R log_sum;
  };

  /// The sums that this call's options use: the first so many.
  SOFTLANE_INLINE int sums_in_use() const {
    return settings.smoothed ? kTraits.sums : kSmoothingSum;
  }

  template <class At, class Sums>
  SOFTLANE_INLINE void gather(const At& at, const Shift<R>& shift, Sums& sums) const {
    using V = typename At::Value;
    const V x = at.input(0);
    const V e = gather_rest(at, shift, sums);
    settings.log_probs ? at.keep(x) : at.keep(e);
    const auto add_spread = [&](int first_sum, const V& mass) SOFTLANE_INLINE_LAMBDA {
      const V quarter_gap = mul_add(x, V(-0.25), at.row(shift.quarter_max));
      sums.add(first_sum, mass);
      sums.add(first_sum + 1, zero_where(equal(mass, V(0)), mass * quarter_gap));
    };
    if constexpr (kDense) add_spread(kTargetSum, this->weighted(at, at.input(1)));
    if (settings.smoothed) {
      add_spread(kSmoothingSum, this->weighted(at, without_padding(at, V(settings.shrink))));
    }
  }

  SOFTLANE_PER_ROW Stats summarize(const Shift<R>& shift,
                                   const Totals<R, kTraits.sums>& totals) const {
    Stats stats;
    stats.peak = peak_of(shift);
    static_cast<MaxRest<R>&>(stats) = summarize_rest(shift, stats.peak, totals);
    if constexpr (kDense) stats.target = {totals.sum[kTargetSum], totals.sum[kTargetSum + 1]};
    if (settings.smoothed) {
      stats.smoothing = {totals.sum[kSmoothingSum], totals.sum[kSmoothingSum + 1]};
    }
    return stats;
  }

  SOFTLANE_PER_ROW Stats merge(const Stats& a, const Stats& b) const {
    Stats stats;
    static_cast<MaxRest<R>&>(stats) = merge_rest<R>(a, b);
    stats.peak = select(less(a.max, b.max), b.peak, a.peak);
    if constexpr (kDense) stats.target = merge_spread(a.target, a.max, b.target, b.max);
    if (settings.smoothed) stats.smoothing = merge_spread(a.smoothing, a.max, b.smoothing, b.max);
    return stats;
  }

  SOFTLANE_PER_ROW Row finish(const Stats& stats, const LossInputs<R>& in) const {
    const Spread<R> target =
        kDense ? stats.target
               : Spread<R>{in.label_weight,
                           weigh(in.label_weight, quarter_distance(stats.max, in.label_logit))};
    Wide<R> quarter_gap = target.quarter_gap;
    if (settings.smoothed) {
      const Wide<R> class_share = scaled(splat<R>(settings.class_share), R(1 / settings.shrink));
      quarter_gap = weigh(splat<R>(settings.label_share), quarter_gap) +
                    class_share * stats.smoothing.quarter_gap;
    }
    const Wide<R> rest = checked_rest<R>(stats);
    const Wide<R> mass = this->total_mass(target.mass);
    const Wide<R> log_sum = log1p_wide(rest);
    const auto loss_from = [&](Wide<R> gap, Wide<R> masses) SOFTLANE_INLINE_LAMBDA {
      if (settings.sample_weighted) {
        gap = gap * in.sample_weight;
        masses = masses * in.sample_weight;
      }
      return scaled(gap, R(4)) + masses * log_sum;
    };
    Wide<R> loss = loss_from(quarter_gap, mass);
    if (!all_of(is_finite(loss.hi))) [[unlikely]] {
      const R scale(static_cast<RealOf<R>>(kHugeScale));
      const R shrunk = rounded(loss_from(scaled(quarter_gap, scale), scaled(mass, scale)));
      loss.lo = select(is_finite(loss.hi), loss.lo, shrunk);
    }
    return {this->gradient_row(in, shift_for(stats.max), stats.peak, rest, target.mass),
            loss,
            {stats.max, rest},
            log_sum.hi};
  }

  SOFTLANE_PER_ROW Row narrow(Row row, const R& row_max, const R& block_max,
                              std::int64_t block) const {
    row.scale = row.scale * rounded(conversion(shift_for(block_max), shift_for(row_max)));
    this->enter_block(row, block);
    return row;
  }

  template <class At>
  SOFTLANE_INLINE auto output(const At& at, const Row& row) const {
    if (settings.log_probs) return log_prob(at, at.kept(), row.statistics.max, row.log_sum);
    return this->gradient(at, row, at.kept());
  }
};

/// The gradient from saved statistics. Only a dense target has to be summed first.
template <class R, Labels kLabels>
struct CrossEntropyBackward : LossGradient<R, kLabels> {
  using LossGradient<R, kLabels>::kDense;
  static constexpr OpTraits kTraits{
      .inputs = kDense ? 2 : 1, .sums = kDense ? 1 : 0, .shifts = false};

  /// sum(w_c t_c)
  using Stats = Wide<R>;
  struct Row : LossGradient<R, kLabels>::GradientRow {
    Shift<R> shift;
  };

  template <class At, class Sums>
  SOFTLANE_INLINE void gather(const At& at, const Shift<R>& /*shift*/, Sums& sums) const {
    if constexpr (kDense) sums.add(0, this->weighted(at, at.input(1)));
  }

  SOFTLANE_PER_ROW Stats summarize(const Shift<R>& /*shift*/,
                                   const Totals<R, kTraits.sums>& totals) const {
    return totals.sum[0];
  }
  SOFTLANE_PER_ROW Stats merge(const Stats& a, const Stats& b) const { return a + b; }

  SOFTLANE_PER_ROW Row finish(const Stats& stats, const LossInputs<R>& in) const {
    const Shift<R> shift = shift_for(in.saved.max);
    const Wide<R> target_mass = this->settings.log_probs ? widen(R(1)) : stats;
    return {this->gradient_row(in, shift, peak_of(shift), checked_rest(in.saved),
                               kDense ? target_mass : in.label_weight),
            shift};
  }

  SOFTLANE_PER_ROW Row narrow(Row row, const R& /*row_max*/, const R& /*block_max*/,
                              std::int64_t block) const {
    this->enter_block(row, block);
    return row;
  }

  template <class At>
  SOFTLANE_INLINE auto output(const At& at, const Row& row) const {
    auto x = offset_logits(at, row.shift);
    if (this->settings.log_probs) x = below_ceiling(x);
    return this->gradient(at, row, shifted_exp(at, row.shift, x));
  }
};

}  // namespace softlane::core
