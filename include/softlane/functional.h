// The loss and the linear layer, as functions on tensors.
#pragma once

#include "softlane/ops.h"
#include "softlane/tensor.h"

namespace softlane {

/// As ops::LossOptions, for tensors. Set fields by name: later releases may add more.
struct CrossEntropyOptions {
  Tensor weight = {};
  std::int64_t ignore_index = -100;
  ops::Reduction reduction = ops::Reduction::kMean;
  double label_smoothing = 0.0;
  Tensor sample_weight = {};
  std::optional<std::int64_t> dim = std::nullopt;
  /// The loss's.
  std::optional<DType> dtype = std::nullopt;
  std::optional<double> softcap = std::nullopt;
  double temperature = 1.0;
  double z_loss = 0.0;
};

/// It has a gradient for the logits and for a target of probabilities, but none for the weights.
Tensor cross_entropy(const Tensor& logits, const Tensor& target,
                     const CrossEntropyOptions& options = {});

/// x weight^T + bias
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

}  // namespace softlane
