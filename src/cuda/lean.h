// The commonest calls, which get kernels of their own.
//
// A general kernel spends hundreds of instructions in each thread on finding out that a call has no
// options and no unusual layout. A lean kernel is the same source, with those arguments replaced by
// constants.
#pragma once

#include "cuda/arguments.h"

namespace softlane::cuda {

/// Evenly spaced rows of adjacent classes.
template <class F>
constexpr void fix_layout(Matrix& matrix, F fix, bool may_be_skewed = false) {
  fix(matrix.access, Access::kPacks);
  if (!may_be_skewed) fix(matrix.is_skewed, false);
  fix(matrix.rows.inner_dims, 0);
}

/// Such rows, which are read once. A loss has labels of int64, and no
/// weights, z-loss, entropy or shard.
template <class Op, bool kHasOutput, bool kHasLoadStep, bool kIsSmoothed = false>
struct Lean {
  /// Calls `fix(argument, value)` for each argument that has the same value in all such calls.
  template <class F>
  static constexpr void for_each_constant(WalkArguments& a, F fix) {
    fix_layout(a.inputs[0], fix);
    fix(a.has_output, kHasOutput);
    if constexpr (kHasOutput) fix_layout(a.output, fix);
    if constexpr (!kHasLoadStep) {
      fix(a.load.changes_values, false);
      fix(a.load.is_causal, false);
      fix(a.geometry.is_staged, false);
    }
    fix(a.geometry.slices, 1);
    if constexpr (Op::kTraits.sums > 0) {
      fix(a.geometry.parts, 1);
      fix(a.steps, Steps::kAll);
    }
    if constexpr (Op::kTraits.has_target) {
      core::LossSettings<float>& settings = a.loss.float_settings;
      fix(settings.has_gradient, kHasOutput);
      fix(settings.weighted, false);
      fix(settings.log_probs, false);
      fix(settings.smoothed, kIsSmoothed);
      if constexpr (kIsSmoothed && Op::kTraits.keeps) fix(a.geometry.keeps, kHasOutput);
      fix(settings.sample_weighted, false);
      fix(settings.entropy, false);
      fix(settings.z_loss, 0.0F);
      RowWeights& weights = a.loss.weights;
      fix(weights.labels.is_regular, true);
      fix(weights.labels.dtype, DType::kInt64);
      fix(weights.class_weight.data, nullptr);
      fix(weights.sample_weight.data, nullptr);
      fix(settings.is_shard, false);
      fix(a.loss.is_negated, false);
      fix(a.loss.first_class, 0);
    }
  }
};

/// A draw from such rows.
struct LeanSample {
  template <class F>
  static constexpr void for_each_constant(SelectionArguments& a, F fix) {
    fix_layout(a.inputs[0], fix, true);
    fix(a.geometry.slices, 1);
    fix(a.has_output, false);
    fix(a.kind, core::SelectionKind::kSample);
    fix(a.min_keep, 1);
  }
};

/// Distillation of such rows, without a cap.
template <bool kHasOutput>
struct LeanDistillation {
  template <class F>
  static constexpr void for_each_constant(DistillationArguments& a, F fix) {
    fix_layout(a.inputs[0], fix);
    fix_layout(a.inputs[1], fix);
    if constexpr (kHasOutput) fix_layout(a.output, fix);
    fix(a.has_output, kHasOutput);
    fix(a.geometry.slices, 1);
    fix(a.is_capped, false);
  }
};

/// Whether a call is one of those that `Constants` describes.
template <class Constants, class Arguments>
bool is_lean(Arguments& a) {
  bool all_agree = true;
  Constants::for_each_constant(a,
                               [&](const auto& found, auto value) { all_agree &= found == value; });
  return all_agree;
}

}  // namespace softlane::cuda
