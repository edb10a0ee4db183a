// The heads on tensors. The tensors that are optional in softlane/head.h need not be defined, and
// the options have no views.
#pragma once

#include "softlane/head.h"
#include "tensor/softmax.h"

namespace softlane::detail {

struct LayerTensors {
  Tensor input;
  Tensor weight;
  Tensor bias;
};

Tensor linear_cross_entropy(const LayerTensors& layer, const Tensor& target, const Tensor& weight,
                            const Tensor& row_weights, const ops::LossOptions& options,
                            const ops::HeadOptions& head);

TokenLogprobs linear_token_logprobs(const LayerTensors& layer, const Tensor& target,
                                    const ops::ScoreOptions& options, const ops::HeadOptions& head);

/// Only the student gets gradients.
Tensor linear_distillation_loss(const LayerTensors& student, const LayerTensors& teacher,
                                const Tensor& row_weights, const ops::DistillationOptions& options,
                                const ops::HeadOptions& head);

}  // namespace softlane::detail
