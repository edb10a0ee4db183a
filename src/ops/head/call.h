// A call of any of the heads, as its checks and the loop over chunks see it.
#pragma once

#include <array>

#include "softlane/head.h"

namespace softlane::ops::head {

struct Call {
  std::string_view op;
  const Linear& linear;
  const HeadGradients& gradients;
  const HeadOptions& head;
  const Linear* teacher = nullptr;

  /// A label for each token, or with `has_picks` a last dim of them. A distillation has none.
  const View* labels = nullptr;
  bool has_picks = false;
  std::int64_t ignore_index = -100;
  const View* class_weight = nullptr;
  const View* sample_weight = nullptr;
  Reduction reduction = Reduction::kNone;

  /// `logprob` holds the losses, unless `is_negated`.
  TokenScores results = {};
  bool is_negated = false;

  /// What the logits are multiplied by before their softmax.
  double scale = 1;
  /// Throws if an option of the loss is bad.
  std::function<void()> check_options = nullptr;
  /// The loss's other options, which all shards must agree on.
  std::array<double, 6> options = {};

  std::string_view labels_name() const { return has_picks ? "index" : "target"; }

  bool has_gradients() const {
    const LinearGrads& grads = gradients.grads;
    return grads.input != nullptr || grads.weight != nullptr || grads.bias != nullptr ||
           grads.low_rank_input != nullptr || grads.low_rank_weight != nullptr;
  }

  /// Whether `grad_output` is a number on the host, which goes with a head on any device.
  bool has_host_scalar() const {
    const View* const given = gradients.grad_output;
    return given != nullptr && given->rank() == 0 && given->device().type == DeviceType::kCpu;
  }
};

/// Checks everything but the labels' values, and what depends on the number of classes.
void check(const Call& call, const Context& context);

}  // namespace softlane::ops::head
