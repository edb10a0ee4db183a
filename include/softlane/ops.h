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
#include <string_view>

#include "softlane/config.h"
#include "softlane/context.h"
#include "softlane/cuda.h"
#include "softlane/error.h"
#include "softlane/sampling.h"
#include "softlane/view.h"

namespace softlane::ops {

// In the softmax and logsumexp ops, `dim` is one dim, or a list of dims that count together as the
// classes.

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

/// Attention's options. Set fields by name: later releases may add more.
struct SoftmaxOptions {
  /// What `x` is multiplied by, from 1e-18 to 1e18.
  double scale = 1.0;
  /// It broadcasts to `x`. It is either boolean, and true where an entry counts, or floating, and
  /// added after the scale. An entry that false or -inf hides may hold anything.
  std::optional<View> mask = std::nullopt;
  /// Whether row i of each matrix in the last two dims sees only its first i + 1 classes.
  bool causal = false;
};

/// out = softmax(x * scale + mask). With a mask or `causal`, a row with nothing left gives zeros.
void scaled_softmax(const View& x, const MutableView& out, const Dims& dim,
                    const SoftmaxOptions& options, const Context& context = {});

/// The gradient of that `x`: softmax_backward times `scale`.
void scaled_softmax_backward(const View& grad, const View& output, const MutableView& out,
                             const Dims& dim, double scale, const Context& context = {});

/// Set fields by name: later releases may add more.
struct LogSumExpOptions {
  /// Any finite number.
  double scale = 1.0;
  /// It broadcasts to `x`. If it is float64, so is the arithmetic.
  std::optional<View> bias = std::nullopt;
};

/// out = logsumexp(x * scale + bias), without an array for that sum.
void scaled_logsumexp(const View& x, const MutableView& out, const Dims& dim,
                      const LogSumExpOptions& options, const Context& context = {});

/// out = log|sum(factors * exp(x))|, computed in float64. `factors` broadcasts to `x`, and a factor
/// of 0 drops its term. `sign` has the shape of `out`, and gets the sign of the sum. Without it, a
/// negative sum gives NaN.
void weighted_logsumexp(const View& x, const View& factors, const MutableView& out,
                        const std::optional<MutableView>& sign = std::nullopt, const Dims& dim = -1,
                        const Context& context = {});

/// The shape of `out` in the three logsumexp ops.
Dims logsumexp_shape(const View& x, const Dims& dim = -1, bool keepdim = false);

enum class Reduction : std::uint8_t { kNone, kSum, kMean };

/// Logits that hold a run of the classes, as each process has under tensor parallelism. Labels,
/// class weights and smoothing still refer to all classes.
struct Shard {
  std::int64_t first_class = 0;
  std::int64_t all_classes = 0;
  /// Whether merge_shards will be asked for `entropy` or `correct`.
  bool with_entropy = false;
};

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
  /// The logits become softcap * tanh(logits / softcap). From 1e-18 to 1e18.
  std::optional<double> softcap = std::nullopt;
  /// They are then divided by it. From 1e-18 to 1e18.
  double temperature = 1.0;
  /// A row's loss gains z_loss * logsumexp(logits)^2, times its label's weight. From 0 to 1e18.
  double z_loss = 0.0;
  /// For integer labels and Reduction::kNone: see merge_shards.
  std::optional<Shard> shard = std::nullopt;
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

// The four ops above are the common forms of the next two, which have every result.

/// Where the results of a loss go. Those that are null are not computed. Ignored rows get zeros.
struct LossResults {
  const MutableView* loss = nullptr;
  /// In the place of `loss`, under Reduction::kNone: minus the loss. Without weights or smoothing,
  /// that is each label's log-probability.
  const MutableView* logprob = nullptr;
  /// The entropy of each row's softmax, and whether its label is its first largest logit. They need
  /// integer labels and no smoothing.
  const MutableView* entropy = nullptr;
  const MutableView* correct = nullptr;
  /// What loss_backward needs: see cross_entropy_forward.
  const MutableView* statistics = nullptr;
  /// The only result for a shard: what merge_shards needs of each row. Its layout is private.
  const MutableView* summary = nullptr;
  /// The gradient of the logits, from the same pass over them.
  const MutableView* grad = nullptr;
};

/// The gradients of those results. The first two are 0-D or have their result's shape, and only one
/// of them may be given. Without either, the loss's gradient is 1.
struct LossGradients {
  const View* loss = nullptr;
  const View* logprob = nullptr;
  /// For loss_backward only.
  const View* entropy = nullptr;
};

/// What loss_forward or merge_shards has returned. The entropy is needed if it has a gradient.
struct SavedLoss {
  const View& statistics;
  const View* entropy = nullptr;
};

/// What errors call the op and its arguments, for a front end that has names of its own.
struct LossNames {
  std::string_view op = "cross_entropy";
  std::string_view logits = "logits";
  std::string_view target = "target";
  std::string_view weight = "weight";
  std::string_view sample_weight = "sample_weight";
  std::string_view grad_output = "grad_output";
  std::string_view grad = "grad";
};

/// Computes any of the results in one pass. One of `loss`, `logprob` and `summary` must be given.
void loss_forward(const View& logits, const View& target, const LossResults& results,
                  const LossOptions& options = {}, const LossGradients& upstream = {},
                  const Context& context = {}, const LossNames& names = {});

/// The gradient of the logits. For a shard, `saved` comes from merge_shards.
void loss_backward(const View& logits, const View& target, const SavedLoss& saved,
                   const LossGradients& upstream, const MutableView& grad,
                   const LossOptions& options = {}, const Context& context = {},
                   const LossNames& names = {});

/// Joins the `summary` of every shard, stacked along a new first dim in the order of the classes,
/// into each row's results over all classes. `options` are those that loss_forward was given.
void merge_shards(const View& summaries, const LossResults& results, const LossOptions& options,
                  const Context& context = {});

enum class LossResult : std::uint8_t { kLoss, kLogprob, kEntropy, kCorrect, kStatistics, kSummary };

/// The dtype and the shape of an array.
struct ResultForm {
  DType dtype;
  Dims shape;
};

/// What to allocate for a result. `dtype` is the one wanted for the loss. By default the loss has
/// that of the logits, and the other numbers are float32, or float64 if an input is.
ResultForm loss_result_form(LossResult result, const View& logits, const View& target,
                            const LossOptions& options = {},
                            std::optional<DType> dtype = std::nullopt, const LossNames& names = {});

// The ops check their options. The next three do only that, for a front end that sometimes
// computes in another way. They look at the numbers, and not at the views.

void check_options(const SoftmaxOptions& options);
void check_options(const LogSumExpOptions& options);
void check_options(const LossOptions& options, const LossNames& names = {});

/// ONNX's SoftmaxCrossEntropyLoss: cross_entropy with the classes in dim 1, in which no label is
/// ignored unless there is an `ignore_index`. `log_prob` is filled for every row.
void softmax_cross_entropy_loss(const View& scores, const View& labels,
                                const std::optional<View>& weights, const MutableView& loss,
                                const std::optional<MutableView>& log_prob = std::nullopt,
                                Reduction reduction = Reduction::kMean,
                                std::optional<std::int64_t> ignore_index = std::nullopt,
                                const Context& context = {});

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
