// The softmax family on borrowed views.
//
// Floating arguments may mix float16, bfloat16, float32 and float64. An op computes in float32, or
// in float64 if its logits, dense target or an output is float64, and rounds once. An output may be
// the very view that an input of its shape is; any other overlap is an error. Every argument is
// checked before anything is written. Calls from several threads at once are safe.
//
// An op's views must all be on one device, but a 0-D `grad_output` may be on the CPU. On a GPU the
// op is queued on Context::stream, and a label out of range is reported later: see cuda.h.
#pragma once

#include <cstdint>
#include <optional>

#include "softlane/config.h"
#include "softlane/context.h"
#include "softlane/cuda.h"
#include "softlane/error.h"
#include "softlane/view.h"

namespace softlane::ops {

// In the next five ops `dim` is one dim, or a list of dims that count together as the classes.

/// out = exp(x) / sum(exp(x))
void softmax(const View& x, const MutableView& out, const Dims& dim = -1,
             const Context& context = {});

/// out = x - log(sum(exp(x)))
void log_softmax(const View& x, const MutableView& out, const Dims& dim = -1,
                 const Context& context = {});

/// out = log(sum(exp(x))). `out` has the shape of `x` with `dim` either removed or of size 1.
void logsumexp(const View& x, const MutableView& out, const Dims& dim = -1,
               const Context& context = {});

/// out = output * (grad - sum(grad * output)), where `output` came from softmax.
void softmax_backward(const View& grad, const View& output, const MutableView& out,
                      const Dims& dim = -1, const Context& context = {});

/// out = grad - exp(output) * sum(grad), where `output` came from log_softmax.
void log_softmax_backward(const View& grad, const View& output, const MutableView& out,
                          const Dims& dim = -1, const Context& context = {});

enum class Reduction : std::uint8_t { kNone, kSum, kMean };

/// Set fields by name (`{.label_smoothing = 0.1}`): later releases may add more.
///
/// Below, the "batch shape" is the shape of the logits without `dim`.
struct LossOptions {
  /// One weight per class.
  std::optional<View> weight = std::nullopt;
  /// Rows with this label add nothing to the loss, the gradient or the mean's divisor.
  std::int64_t ignore_index = -100;
  Reduction reduction = Reduction::kMean;
  /// The share of each label's mass that is spread over all classes, from 0 to 1.
  double label_smoothing = 0.0;
  /// One weight per row, in the batch shape.
  std::optional<View> sample_weight = std::nullopt;
  /// The dim of the classes. The default is 1, or 0 for 1-D logits.
  std::optional<std::int64_t> dim = std::nullopt;
};

// In the next four ops `target` holds either integer labels in the batch shape or floating class
// probabilities in the shape of the logits. `loss` has the batch shape under Reduction::kNone and
// is 0-D otherwise. `grad_output` is 0-D or has the shape of the loss; left out, it is 1.

/// The cross-entropy between softmax(logits) and `target`.
void cross_entropy(const View& logits, const View& target, const MutableView& loss,
                   const LossOptions& options = {}, const Context& context = {});

/// The loss and its gradient with respect to the logits, reading the logits from memory once.
void cross_entropy_with_grad(const View& logits, const View& target,
                             const std::optional<View>& grad_output, const MutableView& loss,
                             const MutableView& grad, const LossOptions& options = {},
                             const Context& context = {});

/// The loss, and in `statistics` what cross_entropy_backward needs: each row's maximum, and the
/// sum of exp(x - maximum) without one maximal entry. `statistics` has the batch shape and a last
/// dim of 2. It is float64 if the logits or a dense target are, and otherwise float32 or float64.
void cross_entropy_forward(const View& logits, const View& target, const MutableView& loss,
                           const MutableView& statistics, const LossOptions& options = {},
                           const Context& context = {});

/// The gradient, from the `statistics` of a cross_entropy_forward with the same arguments.
void cross_entropy_backward(const View& logits, const View& target, const View& statistics,
                            const std::optional<View>& grad_output, const MutableView& grad,
                            const LossOptions& options = {}, const Context& context = {});

// The next four are ONNX Runtime's training ops, with its rules. The classes are the last dim, and
// `reduction` is kMean or kSum. The norm is 1 for kSum. For kMean it is the number of rows, or the
// sum of `weight` if that is given; a norm of 0 gives a loss and a gradient of 0. `loss` and `dy`
// are 0-D. `log_prob` is filled for every row, and costs nothing if it is left out.

/// loss = -sum(label * log_prob) / norm, for a floating `label` in the shape of the logits.
void softmax_cross_entropy(const View& logits, const View& label, const MutableView& loss,
                           const std::optional<MutableView>& log_prob = std::nullopt,
                           Reduction reduction = Reduction::kMean, const Context& context = {});

/// d_logits = (exp(log_prob) - label) * dy / norm, whether or not a row's labels sum to 1.
void softmax_cross_entropy_grad(const View& dy, const View& log_prob, const View& label,
                                const MutableView& d_logits, Reduction reduction = Reduction::kMean,
                                const Context& context = {});

/// loss = -sum(weight * log_prob[label]) / norm, with one integer label and one weight for each
/// row. No label is ignored: each must be a class.
void sparse_softmax_cross_entropy(const View& logits, const View& label,
                                  const std::optional<View>& weight, const MutableView& loss,
                                  const std::optional<MutableView>& log_prob = std::nullopt,
                                  Reduction reduction = Reduction::kMean,
                                  const Context& context = {});

/// d_logits = weight * (exp(log_prob) - onehot(label)) * dy / norm
void sparse_softmax_cross_entropy_grad(const View& dy, const View& log_prob, const View& label,
                                       const std::optional<View>& weight,
                                       const MutableView& d_logits,
                                       Reduction reduction = Reduction::kMean,
                                       const Context& context = {});

}  // namespace softlane::ops
