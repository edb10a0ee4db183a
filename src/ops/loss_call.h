// The one entry that every form of cross-entropy goes through.
#pragma once

#include "core/layout.h"
#include "softlane/ops.h"

namespace softlane::ops {

/// The ways in which ONNX's losses differ from PyTorch's.
struct LossRules {
  /// Whether LossOptions::ignore_index counts.
  bool ignores = true;
  /// Whether a mean over no weight is 0 rather than NaN.
  bool empty_mean_is_zero = false;
  /// The forward pass gives `grad` the log-probabilities. The backward pass has them as `logits`.
  bool log_probs = false;
};

struct LossCall {
  const View& logits;
  const View& target;
  const LossOptions& options;
  const LossNames& names;
  /// The backward pass has only `grad`.
  LossResults results = {};
  LossGradients upstream = {};
  bool is_backward = false;
  /// What the backward pass reads.
  const SavedLoss* saved = nullptr;
  LossRules rules = {};

  bool is_dense() const { return is_floating(target.dtype()); }
  bool is_negated() const { return results.logprob != nullptr || upstream.logprob != nullptr; }
  const MutableView* loss() const {
    return results.loss != nullptr ? results.loss : results.logprob;
  }
  const View* grad_output() const {
    return upstream.loss != nullptr ? upstream.loss : upstream.logprob;
  }
  /// These two are written by the forward pass and read by the backward pass.
  const View* statistics() const {
    return saved != nullptr ? &saved->statistics : results.statistics;
  }
  const View* entropy() const { return saved != nullptr ? saved->entropy : results.entropy; }

  bool has_entropy() const {
    if (is_backward) return upstream.entropy != nullptr;
    return results.entropy != nullptr || results.correct != nullptr ||
           (options.shard && options.shard->with_entropy);
  }

  /// Whether `grad_output` is a number on the host, which goes with logits on any device.
  bool has_host_scalar() const {
    const View* const given = grad_output();
    return given != nullptr && given->rank() == 0 && given->device().type == DeviceType::kCpu;
  }
};

/// The dim of the classes. Throws if the logits have no such dim.
core::DimSet check_class_dim(const View& logits, const LossOptions& options,
                             const LossNames& names);

/// Checks everything but the labels' values.
void check(const LossCall& call, core::DimSet class_dim, const Context& context);

/// That each of the results for single rows has the shape `batch`, a dtype that suits it, and
/// memory of its own.
void check_row_results(std::string_view op, const LossResults& results, const Dims& batch,
                       bool is_reduced);

void run(const LossCall& call, const Context& context);

}  // namespace softlane::ops
