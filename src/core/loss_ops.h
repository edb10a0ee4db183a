// Softmax cross-entropy and its gradient, as row ops (see row_op.h).
//
// Class c carries the mass m_c = w_c ((1 - smoothing) t_c + smoothing / classes), where t is the
// dense target or the one-hot label. With M the sum of the masses:
//
//   loss   = sum(m_c (max - x_c)) + M log1p(rest)
//   grad_c = upstream (M p_c - m_c)
//
// No term of the loss is negative, so nothing cancels. Input 0 is the logits, input 1 the dense
// target. A z-loss adds z w logsumexp^2, where w is the weight of an index label's class.
#pragma once

#include <type_traits>

#include "core/entropy.h"
#include "core/loss_settings.h"
#include "core/loss_sum.h"

namespace softlane::core {

enum class Labels { kIndex, kDense };

/// The per-row arguments.
template <class R>
struct LossInputs {
  /// The row's sample weight, times the gradient that reaches its weighted loss.
  DoubleWord<R> upstream;
  DoubleWord<R> sample_weight;
  // Index labels only. The label is kBlockClasses * label_block + label_index.
  R label_block;
  R label_index;
  R label_logit;
  DoubleWord<R> label_weight;
  /// The backward pass only: what the forward pass saved. For log-probabilities it is all 0.
  MaxRest<R> saved;
  R entropy;
  R entropy_grad;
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

/// The gradient formula, which the fused pass and the backward pass share.
template <class R, Labels kLabels>
struct LossGradient {
  using Real = RealOf<R>;
  static constexpr bool kDense = kLabels == Labels::kDense;

  using Inputs = LossInputs<R>;
  using GradientRow = std::conditional_t<kDense, DenseGradientRow<R>, IndexGradientRow<R>>;

  LossSettings<Real> settings;

  SOFTLANE_INLINE bool is_plain() const {
    return !settings.smoothed && !settings.weighted && !settings.log_probs && !settings.entropy;
  }
  SOFTLANE_INLINE void make_plain() {
    settings.smoothed = settings.weighted = settings.log_probs = settings.entropy = false;
  }

  template <class At, class V>
  SOFTLANE_INLINE V weighted(const At& at, const V& x) const {
    return settings.weighted ? x * at.class_weight() : x;
  }

  /// M, from sum(w_c t_c).
  SOFTLANE_INLINE DoubleWord<R> total_mass(const DoubleWord<R>& target_mass) const {
    if (!settings.smoothed) return target_mass;
    return splat<R>(settings.label_share) * target_mass +
           splat<R>(settings.class_share) * splat<R>(settings.total_weight);
  }

  /// What a z-loss's square is multiplied by.
  SOFTLANE_INLINE DoubleWord<R> z_weight(const LossInputs<R>& in) const {
    const DoubleWord<R> z = double_word(R(settings.z_loss));
    return kDense ? z : z * in.label_weight;
  }

  /// The z-loss and the entropy each add a multiple of p_c to the gradient.
  SOFTLANE_PER_ROW R extra_mass(const LossInputs<R>& in, const DoubleWord<R>& upstream,
                                const R& max, const DoubleWord<R>& rest) const {
    const DoubleWord<R> log_sum = log1p_double_word(rest);
    R extra(0);
    if (settings.z_loss != 0) extra = R(2) * rounded(upstream * z_weight(in) * (log_sum + max));
    if (!settings.entropy) return extra;
    return extra + in.entropy_grad * R(settings.scale) * (log_sum.hi - in.entropy);
  }

  SOFTLANE_PER_ROW void set_gradient(GradientRow& row, const LossInputs<R>& in,
                                     const Shift<R>& shift, const DoubleWord<R>& peak,
                                     const DoubleWord<R>& rest,
                                     const DoubleWord<R>& target_mass) const {
    const DoubleWord<R> sum = rest + R(1);
    DoubleWord<R> upstream = in.upstream;
    if (settings.scale != 1) upstream = upstream * double_word(R(settings.scale));
    DoubleWord<R> all_mass = upstream * total_mass(target_mass);
    const bool has_extra = settings.z_loss != 0 || settings.entropy;
    const R extra = has_extra ? extra_mass(in, upstream, shift.max, rest) : R(0);
    if (has_extra) all_mass = all_mass + extra;
    row.scale = rounded(all_mass / (peak * sum));
    DoubleWord<R> per_target = upstream;
    DoubleWord<R> per_class = double_word(R(0));
    if (settings.smoothed) {
      per_target = upstream * splat<R>(settings.label_share);
      per_class = upstream * splat<R>(settings.class_share);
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
        R confident = -mass * rounded(rest / sum);
        if (has_extra) confident = confident + extra / sum.hi;
        row.label_gradient =
            select(equal(in.label_logit, shift.max), confident, row.label_gradient);
      }
      row.label_block = in.label_block;
      row.label_index = in.label_index;
    }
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
      if constexpr (requires { at.is_label(); }) {
        return select(at.is_label(), at.row(row.label_gradient), elsewhere);
      } else {
        const auto at_label = equal(at.class_index(), at.row(row.label_index));
        return select(at_label, at.row(row.label_gradient), elsewhere);
      }
    }
  }
};

/// The loss, and in the store step its gradient or the log-probabilities.
template <class R, Labels kLabels>
struct CrossEntropy : LossGradient<R, kLabels> {
  using Base = LossGradient<R, kLabels>;
  using Base::kDense;
  using Base::settings;

  // Sum 0 is the rest. Each Spread takes two more: the target's if dense, then the smoothing's. An
  // entropy, which rules smoothing out, takes the same two.
  static constexpr int kTargetSum = 1;
  static constexpr int kSmoothingSum = kDense ? 3 : 1;
  static constexpr int kEntropySum = kSmoothingSum;
  static constexpr OpTraits kTraits{.inputs = kDense ? 2 : 1,
                                    .sums = kSmoothingSum + 2,
                                    .counts = true,
                                    .keeps = true,
                                    .has_target = true,
                                    .allows_fast_exp = !kDense,
                                    .has_load_step = true};

  struct CommonStats : MaxRest<R> {
    /// peak_of(shift_for(max))
    DoubleWord<R> peak;
    /// With the masses w_c * settings.shrink.
    Spread<R> smoothing;
  };
  struct DenseStats : CommonStats {
    Spread<R> target;
  };
  struct IndexStats : CommonStats {
    EntropyStats<R> entropy;
  };
  using Stats = std::conditional_t<kDense, DenseStats, IndexStats>;

  struct Row : Base::GradientRow {
    /// Where `hi` is not finite, `lo` is the loss times kHugeScale: a mean may yet be in range.
    DoubleWord<R> loss;
    MaxRest<R> statistics;
    R log_sum;
    R entropy;
    /// 1 if the label is the first maximal entry, and otherwise 0.
    R is_argmax;
    /// For a shard: see ShardSummary.
    R mass;
  };

  SOFTLANE_INLINE bool has_entropy() const { return !kDense && settings.entropy; }

  /// The sums that this call's options use: the first so many.
  SOFTLANE_INLINE int sums_in_use() const {
    return settings.smoothed || has_entropy() ? kTraits.sums : kSmoothingSum;
  }

  template <class At, class Sums>
  SOFTLANE_INLINE void accumulate(const At& at, const Shift<R>& shift, Sums& sums) const {
    using V = typename At::Value;
    const V x = at.input(0);
    const V e = accumulate_rest(at, shift, sums);
    settings.log_probs ? at.keep(x) : at.keep(e);
    const auto add_gaps = [&](int sum, const V& mass) SOFTLANE_INLINE_LAMBDA {
      const V quarter_gap = mul_add(x, V(-0.25), at.row(shift.quarter_max));
      sums.add(sum, zero_where(equal(mass, V(0)), mass * quarter_gap));
    };
    const auto add_spread = [&](int first_sum, const V& mass) SOFTLANE_INLINE_LAMBDA {
      sums.add(first_sum, mass);
      add_gaps(first_sum + 1, mass);
    };
    if constexpr (!kDense && requires { at.before_label(); }) {
      if (settings.entropy) {
        const V is_maximal = select(equal(x, at.row(shift.max)), V(1), V(0));
        sums.add(kEntropySum, select(at.before_label(), is_maximal, V(0)));
        return add_gaps(kEntropySum + 1, e);
      }
    }
    if constexpr (kDense) add_spread(kTargetSum, this->weighted(at, at.input(1)));
    if (!settings.smoothed) return;
    if constexpr (requires { sums.add_even_spread(0, settings.shrink, x); }) {
      if (!settings.weighted && !at.has_padding()) [[likely]] {
        const V top = at.row(shift.quarter_max * R(settings.shrink));
        return sums.add_even_spread(kSmoothingSum, settings.shrink,
                                    mul_add(x, V(settings.shrink / -4), top));
      }
    }
    add_spread(kSmoothingSum, this->weighted(at, without_padding(at, V(settings.shrink))));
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
    if constexpr (!kDense) {
      if (settings.entropy) {
        stats.entropy = {totals.sum[kEntropySum + 1] / stats.peak, totals.sum[kEntropySum].hi};
      }
    }
    return stats;
  }

  SOFTLANE_PER_ROW Stats merge(const Stats& a, const Stats& b) const {
    Stats stats;
    static_cast<MaxRest<R>&>(stats) = merge_rest<R>(a, b);
    stats.peak = select(less(a.max, b.max), b.peak, a.peak);
    if constexpr (kDense) stats.target = merge_spread(a.target, a.max, b.target, b.max);
    if (settings.smoothed) stats.smoothing = merge_spread(a.smoothing, a.max, b.smoothing, b.max);
    if constexpr (!kDense) {
      if (settings.entropy) stats.entropy = merge_entropy<R>(a.entropy, a, b.entropy, b);
    }
    return stats;
  }

  SOFTLANE_INLINE static Spread<R> target_of(const Stats& stats, const LossInputs<R>& in) {
    if constexpr (kDense) {
      return stats.target;
    } else {
      return {in.label_weight, weigh(in.label_weight, quarter_distance(stats.max, in.label_logit))};
    }
  }

  SOFTLANE_PER_ROW Row finish(const Stats& stats, const LossInputs<R>& in) const {
    const Spread<R> target = target_of(stats, in);
    DoubleWord<R> quarter_gap = target.quarter_gap;
    DoubleWord<R> mass = this->total_mass(target.mass);
    if (settings.smoothed) {
      const DoubleWord<R> class_share =
          scaled(splat<R>(settings.class_share), R(1 / settings.shrink));
      quarter_gap = weigh(splat<R>(settings.label_share), quarter_gap) +
                    class_share * stats.smoothing.quarter_gap;
      if (settings.is_shard) {
        mass = splat<R>(settings.label_share) * target.mass + class_share * stats.smoothing.mass;
      }
    }
    const DoubleWord<R> rest = checked_rest<R>(stats);
    const DoubleWord<R> log_sum = log1p_double_word(rest);
    if (settings.z_loss != 0) {
      const DoubleWord<R> half = scaled(log_sum + stats.max, R(0.5));
      quarter_gap = quarter_gap + this->z_weight(in) * half * half;
    }
    const auto loss_from = [&](DoubleWord<R> gap, DoubleWord<R> masses) SOFTLANE_INLINE_LAMBDA {
      if (settings.sample_weighted) {
        gap = gap * in.sample_weight;
        masses = masses * in.sample_weight;
      }
      return scaled(gap, R(4)) + masses * log_sum;
    };
    DoubleWord<R> loss = loss_from(quarter_gap, mass);
    if (!all_of(is_finite(loss.hi))) [[unlikely]] {
      const R scale(static_cast<RealOf<R>>(kHugeScale));
      const R shrunk = rounded(loss_from(scaled(quarter_gap, scale), scaled(mass, scale)));
      loss.lo = select(is_finite(loss.hi), loss.lo, shrunk);
    }
    Row row;
    row.loss = loss;
    row.statistics = {stats.max, rest};
    row.log_sum = log_sum.hi;
    row.entropy = row.is_argmax = row.mass = R(0);
    if constexpr (!kDense) {
      if (settings.entropy) {
        row.entropy = entropy_of(stats.entropy, rest, log_sum);
        const R is_first = select(equal(stats.entropy.earlier_maxima, R(0)), R(1), R(0));
        row.is_argmax = select(equal(in.label_logit, stats.max), is_first, R(0));
      }
      if (settings.is_shard) {
        // A shard that is all -inf does not make its row NaN.
        row.statistics.rest = stats.rest;
        row.mass = (mass * in.sample_weight).hi;
      }
    }
    if (settings.has_gradient) {
      this->set_gradient(row, in, shift_for(stats.max), stats.peak, rest, target.mass);
    } else {
      static_cast<typename Base::GradientRow&>(row) = {};
    }
    return row;
  }

  SOFTLANE_PER_ROW Row rescale_for_block(Row row, const R& row_max, const R& block_max,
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
  static constexpr OpTraits kTraits{.inputs = kDense ? 2 : 1,
                                    .sums = kDense ? 1 : 0,
                                    .shifts = false,
                                    .has_target = true,
                                    .allows_fast_exp = !kDense,
                                    .has_load_step = true};

  /// sum(w_c t_c)
  using Stats = DoubleWord<R>;
  struct Row : LossGradient<R, kLabels>::GradientRow {
    /// The entropy's gradient has a term in e (max - x), with this factor.
    R per_gap;
    Shift<R> shift;
  };

  template <class At, class Sums>
  SOFTLANE_INLINE void accumulate(const At& at, const Shift<R>& /*shift*/, Sums& sums) const {
    if constexpr (kDense) sums.add(0, this->weighted(at, at.input(1)));
  }

  SOFTLANE_PER_ROW Stats summarize(const Shift<R>& /*shift*/,
                                   const Totals<R, kTraits.sums>& totals) const {
    return totals.sum[0];
  }
  SOFTLANE_PER_ROW Stats merge(const Stats& a, const Stats& b) const { return a + b; }

  SOFTLANE_PER_ROW Row finish(const Stats& stats, const LossInputs<R>& in) const {
    const Shift<R> shift = shift_for(in.saved.max);
    const DoubleWord<R> target_mass = this->settings.log_probs ? double_word(R(1)) : stats;
    const DoubleWord<R> peak = peak_of(shift);
    Row row;
    this->set_gradient(row, in, shift, peak, checked_rest(in.saved),
                       kDense ? target_mass : in.label_weight);
    row.per_gap = R(0);
    if (this->settings.entropy) {
      row.per_gap =
          in.entropy_grad * R(this->settings.scale) / (peak.hi * (in.saved.rest.hi + R(1)));
    }
    row.shift = shift;
    return row;
  }

  SOFTLANE_PER_ROW Row rescale_for_block(Row row, const R& /*row_max*/, const R& /*block_max*/,
                                         std::int64_t block) const {
    this->enter_block(row, block);
    return row;
  }

  template <class At>
  SOFTLANE_INLINE auto output(const At& at, const Row& row) const {
    auto x = offset_logits(at, row.shift);
    if (this->settings.log_probs) x = below_ceiling(x);
    const auto e = shifted_exp(at, row.shift, x);
    const auto gradient = this->gradient(at, row, e);
    if (kDense || !this->settings.entropy) return gradient;
    const auto gap = at.row(row.shift.top) - maximum(at.row(row.shift.floor), x);
    return mul_add(e * gap, at.row(row.per_gap), gradient);
  }
};

template <class R>
using IndexLoss = CrossEntropy<R, Labels::kIndex>;
template <class R>
using DenseLoss = CrossEntropy<R, Labels::kDense>;
template <class R>
using IndexLossBackward = CrossEntropyBackward<R, Labels::kIndex>;
template <class R>
using DenseLossBackward = CrossEntropyBackward<R, Labels::kDense>;

}  // namespace softlane::core
