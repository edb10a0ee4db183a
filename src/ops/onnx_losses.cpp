// ONNX's loss and ONNX Runtime's four training ops, as forms of the one cross-entropy.
#include "ops/checks.h"
#include "ops/loss_call.h"

namespace softlane::ops {
namespace {

/// What the training ops have in common.
struct TrainingCall {
  std::string_view op;
  bool is_sparse;
  const View& label;
  const std::optional<View>& weight;
  Reduction reduction;
  const Context& context;

  void forward(const View& logits, const MutableView& loss, const MutableView* log_prob) const {
    run({.logits = logits,
         .target = label,
         .options = checked_options(),
         .names = {.op = op, .target = "label", .sample_weight = "weight", .grad = "log_prob"},
         .results = {.loss = &loss, .grad = log_prob},
         .rules = {.ignores = false, .empty_mean_is_zero = true, .log_probs = log_prob != nullptr}},
        context);
  }

  void backward(const View& dy, const View& log_prob, const MutableView& d_logits) const {
    run({.logits = log_prob,
         .target = label,
         .options = checked_options(),
         .names = {.op = op,
                   .logits = "log_prob",
                   .target = "label",
                   .sample_weight = "weight",
                   .grad_output = "dY",
                   .grad = "d_logits"},
         .results = {.grad = &d_logits},
         .upstream = {&dy},
         .is_backward = true,
         .rules = {.ignores = false, .log_probs = true}},
        context);
  }

  LossOptions checked_options() const {
    if (reduction != Reduction::kMean && reduction != Reduction::kSum) {
      core::fail<ValueError>(op, "reduction is ", static_cast<int>(reduction),
                             ", but must be kMean or kSum");
    }
    if (!is_sparse) check_floating(op, {{"label", &label}});
    if (is_sparse && (is_floating(label.dtype()) || label.dtype() == DType::kBool)) {
      core::fail<TypeError>(op, "label has dtype ", label.dtype(), ", but must hold integers");
    }
    return {.reduction = reduction, .sample_weight = weight, .dim = -1};
  }
};

}  // namespace

void softmax_cross_entropy_loss(const View& scores, const View& labels,
                                const std::optional<View>& weights, const MutableView& loss,
                                const std::optional<MutableView>& log_prob, Reduction reduction,
                                std::optional<std::int64_t> ignore_index, const Context& context) {
  run({.logits = scores,
       .target = labels,
       .options = {weights, ignore_index.value_or(-1), reduction},
       .names = {.op = "SoftmaxCrossEntropyLoss",
                 .logits = "scores",
                 .target = "labels",
                 .weight = "weights",
                 .grad = "log_prob"},
       .results = {.loss = &loss, .grad = or_null(log_prob)},
       .rules = {.ignores = ignore_index.has_value(), .log_probs = log_prob.has_value()}},
      context);
}

void softmax_cross_entropy(const View& logits, const View& label, const MutableView& loss,
                           const std::optional<MutableView>& log_prob, Reduction reduction,
                           const Context& context) {
  TrainingCall{"SoftmaxCrossEntropy", false, label, std::nullopt, reduction, context}.forward(
      logits, loss, or_null(log_prob));
}

void softmax_cross_entropy_grad(const View& dy, const View& log_prob, const View& label,
                                const MutableView& d_logits, Reduction reduction,
                                const Context& context) {
  TrainingCall{"SoftmaxCrossEntropyGrad", false, label, std::nullopt, reduction, context}.backward(
      dy, log_prob, d_logits);
}

void sparse_softmax_cross_entropy(const View& logits, const View& label,
                                  const std::optional<View>& weight, const MutableView& loss,
                                  const std::optional<MutableView>& log_prob, Reduction reduction,
                                  const Context& context) {
  TrainingCall{"SparseSoftmaxCrossEntropy", true, label, weight, reduction, context}.forward(
      logits, loss, or_null(log_prob));
}

void sparse_softmax_cross_entropy_grad(const View& dy, const View& log_prob, const View& label,
                                       const std::optional<View>& weight,
                                       const MutableView& d_logits, Reduction reduction,
                                       const Context& context) {
  TrainingCall{"SparseSoftmaxCrossEntropyGrad", true, label, weight, reduction, context}.backward(
      dy, log_prob, d_logits);
}

}  // namespace softlane::ops
