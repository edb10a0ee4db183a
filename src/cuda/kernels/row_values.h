// The per-row arguments and results of the ops, as walk.h's `RowValues`.
#pragma once

#include "core/loss_ops.h"
#include "cuda/kernels/labels.h"
#include "cuda/kernels/walk.h"

namespace softlane::cuda {

/// For an op with no per-row arguments, and at most one per-row result.
class PlainValues {
 public:
  static constexpr bool kIgnoresRows = false;
  static constexpr bool kReadsLogits = false;

  template <class Op>
  SOFTLANE_INLINE static Op make(const WalkArguments& /*a*/) {
    return {};
  }

  SOFTLANE_INLINE PlainValues(const WalkArguments& a, const Part& part) : a_(a), row_(part.row) {}

  SOFTLANE_INLINE static bool is_live() { return true; }
  SOFTLANE_INLINE static core::NoInputs inputs() { return {}; }
  SOFTLANE_INLINE static ClassValues class_values(const Span& /*span*/) { return {}; }

  template <class Row>
  SOFTLANE_INLINE void write([[maybe_unused]] const Row& row) const {
    if constexpr (requires { row.result; }) {
      const auto result = row.result.lane[0];
      cuda::write(a_.row_output, row_,
                  a_.classes > 0 ? result : -core::infinity<std::decay_t<decltype(result)>>());
    }
  }

 private:
  const WalkArguments& a_;
  std::int64_t row_;
};

template <class Real, core::Labels kLabels, bool kIsBackward>
class LossValues {
  using R = Scalar<Real>;
  static constexpr bool kHasLabels = kLabels == core::Labels::kIndex;

 public:
  static constexpr bool kIgnoresRows = true;
  static constexpr bool kReadsLogits = kHasLabels;

  template <class Op>
  SOFTLANE_INLINE static Op make(const WalkArguments& a) {
    Op op;
    if constexpr (std::is_same_v<Real, double>) {
      op.settings = a.loss.double_settings;
    } else {
      op.settings = a.loss.float_settings;
    }
    if (op.settings.smoothed)
      op.settings.total_weight = core::split<Real>(read(a.loss.total_weight));
    return op;
  }

  SOFTLANE_INLINE LossValues(const WalkArguments& a, const Part& part) : a_(a), row_(part.row) {
    const RowWeights& weights = a.loss.weights;
    stores_log_probs_ = !kIsBackward && a.loss.float_settings.log_probs;
    is_live_ = part.exists && a.classes > 0 && read(a.loss.norm).divisor.hi != 0;
    if (weights.sample_weight.data != nullptr) {
      const auto weight = read<double>(weights.sample_weight, row_);
      is_live_ = is_live_ && weight != 0;
      sample_weight_ = narrowed(core::widen(weight));
    }
    if constexpr (kHasLabels) {
      label_ = read_label(weights, row_, a.classes);
      is_live_ = is_live_ && label_.kind == Label::Kind::kClass;
    }
    // Only the part that has the label reads its logit, which the gradient may come to replace.
    // So only that part knows the loss.
    is_writer_ = part.has(kHasLabels && is_live_ ? label_.value : 0);
    if (kHasLabels && is_live_ && is_writer_) {
      const Matrix& logits = a.inputs[0];
      label_logit_ =
          load_real<Real>(part.logits + offset_of(logits.classes, label_.value), logits.dtype);
    }
  }

  SOFTLANE_INLINE bool is_live() const { return is_live_ || stores_log_probs_; }

  SOFTLANE_INLINE core::LossInputs<R> inputs() const {
    const LossArguments& loss = a_.loss;
    const double grad_output = loss.grad_output.data != nullptr
                                   ? read<double>(loss.grad_output, row_)
                                   : loss.scalar_grad_output;
    core::LossInputs<R> in{};
    in.upstream = narrowed(read(loss.norm).inverse) * narrowed(core::widen(grad_output));
    in.sample_weight = sample_weight_;
    if (loss.weights.sample_weight.data != nullptr) in.upstream = in.upstream * sample_weight_;
    in.label_logit = R(label_logit_);
    in.label_weight = core::widen(R(1));
    if (kHasLabels && is_live_ && loss.weights.class_weight.data != nullptr) {
      in.label_weight =
          narrowed(core::widen(read<double>(loss.weights.class_weight, label_.value)));
    }
    if (kIsBackward && loss.row_max.data != nullptr) {
      in.saved = {R(read<Real>(loss.row_max, row_)),
                  core::widen(R(read<Real>(loss.row_rest, row_)))};
    }
    return in;
  }

  SOFTLANE_INLINE ClassValues class_values(const Span& span) const {
    const std::int64_t label = label_.value - span.origin;
    return {kHasLabels && is_live_ && label >= 0 && label < span.end ? static_cast<int>(label) : -1,
            a_.loss.weight_table + (kWeightPadding + span.origin) * std::int64_t{sizeof(Real)}};
  }

  /// A row with a bad label is treated as an ignored one, but its loss is NaN.
  template <class Row>
  SOFTLANE_INLINE void write([[maybe_unused]] const Row& row) const {
    if (!is_writer_) return;
    const bool is_bad = kHasLabels && label_.kind == Label::Kind::kBad;
    if (is_bad) report_bad_label(a_, row_, label_.value);
    if constexpr (!kIsBackward) {
      const Real without_row = is_bad ? core::not_a_number<Real>() : 0;
      core::Wide<Real> loss{without_row, without_row};
      if (is_live_) loss = {row.loss.hi.lane[0], row.loss.lo.lane[0]};
      if (a_.row_output.data != nullptr) {
        cuda::write(a_.row_output, row_, core::rounded(loss));
      } else {
        device::store_global(a_.loss.row_losses + row_ * std::int64_t{sizeof(loss)}, loss);
      }
      if (a_.loss.row_max.data == nullptr) return;
      cuda::write(a_.loss.row_max, row_, is_live_ ? row.statistics.max.lane[0] : 0);
      cuda::write(a_.loss.row_rest, row_,
                  is_live_ ? core::rounded(row.statistics.rest).lane[0] : 0);
    }
  }

 private:
  SOFTLANE_INLINE static core::Wide<R> narrowed(const core::Wide<double>& x) {
    return core::splat<R>(core::split<Real>(x));
  }

  const WalkArguments& a_;
  std::int64_t row_;
  Label label_{0, Label::Kind::kClass};
  Real label_logit_ = 0;
  core::Wide<R> sample_weight_ = core::widen(R(1));
  bool is_live_;
  bool is_writer_;
  bool stores_log_probs_;
};

}  // namespace softlane::cuda
