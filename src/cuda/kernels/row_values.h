// Reads each op's per-row arguments, such as a label, and writes its per-row results. These are the
// `RowValues` of walk.h.
#pragma once

#include "core/loss_ops.h"
#include "core/shards.h"
#include "cuda/kernels/labels.h"
#include "cuda/kernels/walk.h"

namespace softlane::cuda {

/// For an op with no per-row arguments.
class PlainValues {
 public:
  static constexpr bool kIgnoresRows = false;

  template <class Op>
  SOFTLANE_INLINE static Op make([[maybe_unused]] const WalkArguments& a) {
    Op op;
    if constexpr (Op::kTraits.addend == core::Addend::kMask) {
      op.is_masked = a.load.is_causal || (a.load.changes_values && a.load.addend.data != nullptr);
    }
    return op;
  }

  SOFTLANE_INLINE PlainValues(const WalkArguments& a, const Part& part)
      : a_(a), row_(part.row), is_writer_(part.has(0)) {}

  SOFTLANE_INLINE static bool is_live() { return true; }
  SOFTLANE_INLINE static core::NoInputs inputs() { return {}; }
  SOFTLANE_INLINE static ClassValues class_values(const Span& /*span*/) { return {}; }

  template <class Row>
  SOFTLANE_INLINE void write([[maybe_unused]] const Row& row) const {
    if constexpr (requires { row.result; }) {
      if (!is_writer_) return;
      auto result = row.result.lane[0];
      if constexpr (requires { row.sign; }) {
        write_if_wanted(a_.row_sign, row_, row.sign.lane[0]);
        if (a_.row_sign.data == nullptr) result = row.without_sign().lane[0];
      }
      cuda::write(a_.row_output, row_,
                  a_.classes > 0 ? result : -core::infinity<std::decay_t<decltype(result)>>());
    }
  }

 private:
  const WalkArguments& a_;
  std::int64_t row_;
  bool is_writer_;
};

template <class T, Accuracy kAccuracy, core::Labels kLabels, bool kIsBackward>
class LossValues {
  using Real = core::ComputeType<T>;
  using R = Scalar<Real, kAccuracy>;
  static constexpr bool kHasLabels = kLabels == core::Labels::kIndex;

 public:
  static constexpr bool kIgnoresRows = true;

  template <class Op>
  SOFTLANE_INLINE static Op make(const WalkArguments& a) {
    Op op;
    if constexpr (std::is_same_v<Real, double>) {
      op.settings = a.loss.double_settings;
    } else {
      op.settings = a.loss.float_settings;
    }
    if constexpr (kAccuracy == Accuracy::kFast) {
      // Calls with these go to the exact kernels, so their code can be left out here.
      op.settings.smoothed = op.settings.weighted = op.settings.log_probs = false;
    }
    if (op.settings.smoothed) {
      op.settings.total_weight = core::split<Real>(read(a.loss.total_weight));
    }
    return op;
  }

  SOFTLANE_INLINE LossValues(const WalkArguments& a, const Part& part)
      : a_(a), row_(part.row), logits_(part.logits) {
    const RowWeights& weights = a.loss.weights;
    stores_log_probs_ =
        !kIsBackward && kAccuracy == Accuracy::kExact && a.loss.float_settings.log_probs;
    is_live_ = part.exists && a.classes > 0 && read(a.loss.norm).divisor.hi != 0;
    if (weights.sample_weight.data != nullptr) {
      const auto weight = read<double>(weights.sample_weight, row_);
      is_live_ = is_live_ && weight != 0;
      sample_weight_ = narrowed(core::double_word(weight));
    }
    if constexpr (kHasLabels) {
      label_ = read_label(weights, row_, a.loss.all_classes);
      is_live_ = is_live_ && label_.kind == Label::Kind::kClass;
    }
    // Only the block that has the label reads its logit, which the gradient may come to replace.
    // So only that block knows the loss.
    is_writer_ = part.has(holds_label() ? own_label() : 0);
  }

  SOFTLANE_INLINE bool is_live() const { return is_live_ || stores_log_probs_; }

  SOFTLANE_INLINE core::LossInputs<R> inputs() const {
    const LossArguments& loss = a_.loss;
    core::LossInputs<R> in{};
    in.upstream =
        narrowed(read(loss.norm).inverse) *
        (loss.grad_output.data != nullptr ? read_wide(loss.grad_output, row_)
                                          : narrowed(core::double_word(loss.scalar_grad_output)));
    in.sample_weight = sample_weight_;
    if (loss.weights.sample_weight.data != nullptr) in.upstream = in.upstream * sample_weight_;
    if (holds_label() && is_writer_) in.label_logit = label_logit();
    in.label_weight = label_weight();
    if (kHasLabels && !kIsBackward && !holds_label()) in.label_weight = core::double_word(R(0));
    if (kHasLabels && kIsBackward && loss.float_settings.entropy) {
      in.entropy = R(read<Real>(loss.entropy, row_));
      in.entropy_grad = R(read<Real>(loss.entropy_grad, row_));
    }
    if (kIsBackward && loss.row_max.data != nullptr) {
      in.saved = {R(read<Real>(loss.row_max, row_)),
                  core::double_word(R(read<Real>(loss.row_rest, row_)))};
    }
    return in;
  }

  SOFTLANE_INLINE ClassValues class_values(const Span& span) const {
    constexpr int kBeyond = 1 << 30;
    const std::int64_t label = kHasLabels && is_live_ ? own_label() - span.origin : -1;
    const std::int64_t first_weight = kWeightPadding + a_.loss.first_class + span.origin;
    return {label < 0 ? -1 : (label < span.end ? static_cast<int>(label) : kBeyond),
            a_.loss.weight_table + first_weight * std::int64_t{sizeof(Real)}};
  }

  /// A row with a bad label is treated as an ignored one, but its loss is NaN.
  template <class Row>
  SOFTLANE_INLINE void write([[maybe_unused]] const Row& row) const {
    if (!is_writer_) return;
    const bool is_bad = kHasLabels && label_.kind == Label::Kind::kBad;
    if (is_bad) {
      const LossArguments& loss = a_.loss;
      report_bad_label(loss.fault, loss.weights.labels.dtype, label_.value,
                       offset_of(loss.label_positions, row_), loss.all_classes,
                       loss.weights.ignored);
    }
    if constexpr (!kIsBackward) {
      const Real without_row = is_bad ? core::not_a_number<Real>() : 0;
      core::DoubleWord<Real> loss{without_row, without_row};
      if (is_live_) loss = {row.loss.hi.lane[0], row.loss.lo.lane[0]};
      if (kHasLabels && a_.loss.float_settings.is_shard) return write_summary(row, is_bad);
      if (a_.row_output.data != nullptr) {
        const Real result = core::rounded(loss);
        cuda::write(a_.row_output, row_, a_.loss.is_negated ? 0 - result : result);
      } else {
        device::store_global(a_.loss.row_losses + row_ * std::int64_t{sizeof(loss)}, loss);
      }
      if (kHasLabels && a_.loss.float_settings.entropy) {
        write_if_wanted(a_.loss.entropy, row_, is_live_ ? row.entropy.lane[0] : 0);
        write_flag(a_.loss.is_argmax, row_, is_live_ && row.is_argmax.lane[0] != 0);
      }
      if (a_.loss.row_max.data == nullptr) return;
      cuda::write(a_.loss.row_max, row_, is_live_ ? row.statistics.max.lane[0] : 0);
      cuda::write(a_.loss.row_rest, row_,
                  is_live_ ? core::rounded(row.statistics.rest).lane[0] : 0);
    }
  }

 private:
  /// A bad label makes every value NaN, and so the merged loss too.
  template <class Row>
  SOFTLANE_INLINE void write_summary(const Row& row, bool is_bad) const {
    using enum core::ShardSummary;
    const Line& summary = a_.loss.summary;
    std::byte* const first = summary.data + offset_of(summary.axis, row_);
    const auto put = [&](core::ShardSummary which, const R& value) SOFTLANE_INLINE_LAMBDA {
      store_real(first + static_cast<int>(which) * a_.loss.summary_stride, summary.dtype,
                 is_live_ ? value.lane[0] : (is_bad ? core::not_a_number<Real>() : 0));
    };
    put(kState, holds_label() ? row.is_argmax + R(1) : R(1));
    put(kMax, row.statistics.max);
    put(kRest, core::rounded(row.statistics.rest));
    put(kLoss, core::rounded(row.loss));
    put(kEntropy, row.entropy);
    put(kMass, row.mass);
    put(kWeight, holds_label() ? (label_weight() * sample_weight_).hi : R(0));
  }

  SOFTLANE_INLINE core::DoubleWord<R> label_weight() const {
    const Line& weights = a_.loss.weights.class_weight;
    if (!kHasLabels || !is_live_ || weights.data == nullptr) return core::double_word(R(1));
    return read_wide(weights, label_.value);
  }

  /// Counted from the first class of the logits.
  SOFTLANE_INLINE std::int64_t own_label() const { return label_.value - a_.loss.first_class; }

  SOFTLANE_INLINE bool holds_label() const {
    return kHasLabels && is_live_ && own_label() >= 0 && own_label() < a_.classes;
  }

  SOFTLANE_INLINE static core::DoubleWord<R> narrowed(const core::DoubleWord<double>& x) {
    return core::splat<R>(core::split<Real>(x));
  }

  /// The line may hold doubles where the rows are computed in float.
  SOFTLANE_INLINE static core::DoubleWord<R> read_wide(const Line& line, std::int64_t index) {
    if (is_array_of<Real>(line)) return core::double_word(R(read<Real>(line, index)));
    return narrowed(core::double_word(read<double>(line, index)));
  }

  /// After the load step.
  SOFTLANE_INLINE R label_logit() const {
    const Matrix& logits = a_.inputs[0];
    const R x(
        logits.access == Access::kPacks
            ? to_real<Real>(core::bits_as<T>(
                  device::load_global<BitsOf<T>>(logits_ + own_label() * sizeof(T))))
            : load_real<Real>(logits_ + offset_of(logits.classes, own_label()), logits.dtype));
    return a_.load.changes_values ? scaler<Real>(a_)(x) : x;
  }

  const WalkArguments& a_;
  std::int64_t row_;
  const std::byte* logits_;
  Label label_{0, Label::Kind::kClass};
  core::DoubleWord<R> sample_weight_ = core::double_word(R(1));
  bool is_live_;
  bool is_writer_;
  bool stores_log_probs_;
};

}  // namespace softlane::cuda
