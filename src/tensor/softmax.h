// The softmax family on tensors, with the options that the array functions have.
#pragma once

#include "core/message.h"
#include "softlane/distillation.h"
#include "softlane/functional.h"
#include "tensor/graph.h"

namespace softlane::detail {

/// `mask` need not be defined.
Tensor scaled_softmax(const Tensor& logits, const Dims& dim, std::optional<DType> dtype,
                      double scale, const Tensor& mask, bool causal);

/// `bias` need not be defined.
Tensor scaled_logsumexp(const Tensor& logits, const Dims& dim, bool keepdim, double scale,
                        const Tensor& bias);

struct TokenLogprobs {
  Tensor logprob;
  Tensor entropy;
  Tensor correct;
};

/// `options` has no views.
TokenLogprobs token_logprobs(const Tensor& logits, const Tensor& target,
                             const ops::LossOptions& options);

/// `weight` and `row_weights` need not be defined, and take the place of the views in `options`.
Tensor cross_entropy(const Tensor& logits, const Tensor& target, const Tensor& weight,
                     const Tensor& row_weights, const ops::LossOptions& options,
                     std::optional<DType> dtype);

/// Only the student gets a gradient. `row_weights` need not be defined.
Tensor distillation_loss(const Tensor& student, const Tensor& teacher, const Tensor& row_weights,
                         const ops::DistillationOptions& options);

/// The dtype of a result. Under autocast the kernels read half types and write float32.
DType result_type(const Tensor& x, std::optional<DType> asked);

inline std::optional<View> view_of(const Tensor& x) {
  return x.defined() ? std::optional<View>(x.data()) : std::nullopt;
}

/// A mask of booleans or integers counts as the weights of its rows.
inline Tensor as_weights(const Tensor& x) {
  return x.defined() && !is_floating(x.dtype()) ? x.to(DType::kFloat32) : x;
}

inline void refuse_learned_weights(std::string_view op, Inputs weights) {
  if (!is_tracked(weights)) return;
  core::fail<Error>(
      op, "a weight requires a gradient, but the loss has none for it; pass its detach()");
}

/// Calls an op on views, whose errors become those of a tensor.
template <class F>
void call_op(const Tensor& lead, F&& op) {
  try {
    const LongWork work(static_cast<double>(lead.numel()) * 4);
    op();
  } catch (const ValueError& error) {
    throw ShapeError(error.what());
  } catch (const TypeError& error) {
    throw DTypeError(error.what());
  }
}

}  // namespace softlane::detail
