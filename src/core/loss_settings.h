// What a cross-entropy's options come to, in the precision that its rows are computed in.
#pragma once

#include <cstdint>

#include "core/double_word.h"
#include "core/problem.h"

namespace softlane::core {

/// What is the same for every row of a call.
template <class Real>
struct LossSettings {
  bool smoothed;
  /// Whether at.class_weight() may be called.
  bool weighted;
  bool sample_weighted;
  /// ONNX's form. The forward pass stores log-probabilities, of ignored rows too, in place of the
  /// gradient. The backward pass takes them for the logits, and a dense target's mass for 1.
  bool log_probs;
  /// Whether the rows' entropies are asked for, with index labels and no smoothing.
  bool entropy;
  /// Whether the forward pass gives a ShardSummary.
  bool is_shard;
  /// Whether the call stores a gradient.
  bool has_gradient;
  Real z_loss;
  /// What the load step has multiplied the logits by.
  Real scale;
  /// 1 - smoothing
  DoubleWord<Real> label_share;
  /// smoothing / classes
  DoubleWord<Real> class_share;
  /// The sum of the class weights.
  DoubleWord<Real> total_weight;
  /// A power of two near 1 / classes. It keeps a sum over every class from overflowing.
  Real shrink;
};

template <class Real>
SOFTLANE_INLINE LossSettings<Real> loss_settings(const Problem& problem, const LossProblem& loss,
                                                 const DoubleWord<double>& total_weight,
                                                 bool weighted) {
  const double smoothing = loss.smoothing;
  const std::int64_t classes = loss.all_classes > 0 ? loss.all_classes : 1;
  const int classes_log2 = 63 - __builtin_clzll(classes);
  return {smoothing != 0, weighted, loss.sample_weight.data != nullptr, loss.log_probs,
          loss.has_entropy, loss.summary.data != nullptr, problem.output.data != nullptr,
          // The merge of the shards adds the z-loss.
          static_cast<Real>(loss.summary.data != nullptr ? 0 : loss.z_loss),
          static_cast<Real>(problem.load.scaling.scale), split<Real>(two_sum(1.0, -smoothing)),
          split<Real>(double_word(smoothing) / double_word(static_cast<double>(classes))),
          split<Real>(total_weight),
          Real{0.5} / static_cast<Real>(std::int64_t{1} << classes_log2)};
}

}  // namespace softlane::core
