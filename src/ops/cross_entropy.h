// The one entry that every form of cross-entropy goes through.
#pragma once

#include <string_view>

#include "core/load_step.h"
#include "softlane/ops.h"

namespace softlane::ops {

/// What the caller knows the arguments as.
struct LossNames {
  std::string_view logits = "logits";
  std::string_view target = "target";
  std::string_view weight = "weight";
  std::string_view sample_weight = "sample_weight";
  std::string_view grad_output = "grad_output";
  std::string_view grad = "grad";
};

/// The ways in which ONNX's losses differ from PyTorch's.
struct LossRules {
  /// Whether LossOptions::ignore_index counts.
  bool ignores = true;
  /// Whether a mean over no weight is 0 rather than NaN.
  bool empty_mean_is_zero = false;
  /// With a loss, `grad` is given the log-probabilities. Without, `logits` holds them.
  bool log_probs = false;
};

/// What the heads of language models add. The front end has checked the numbers.
struct LossExtras {
  core::Scaling scaling;
  double z_loss = 0;
  /// For logits that are a shard (see core::LossProblem), with index labels.
  std::int64_t first_class = 0;
  std::optional<std::int64_t> all_classes = std::nullopt;
  /// For index labels without smoothing or a z-loss. `statistics` then has two more values for each
  /// row: its entropy, and then on the way out whether its label is its argmax, and on the way in
  /// the entropy's gradient.
  bool entropy = false;
};

/// The arguments of a cross-entropy. Those that a form does not have are null.
struct LossCall {
  std::string_view op;
  const View& logits;
  const View& target;
  const LossOptions& options;
  const MutableView* loss = nullptr;
  const MutableView* grad = nullptr;
  const View* grad_output = nullptr;
  /// An output if there is a loss, and an input if there is none.
  const View* statistics = nullptr;
  LossNames names = {};
  LossRules rules = {};
  LossExtras extras = {};
};

void run(const LossCall& call, const Context& context);

/// The shape of the loss. Throws if `options.dim` is not a dim of the logits.
Dims loss_shape(std::string_view op, const View& logits, const LossOptions& options);

}  // namespace softlane::ops
