// The head: a model's output layer together with its loss or its scores. The logits are made a
// chunk of tokens at a time, and never all at once. Devices and errors are as in ops.h, but no
// result may overlap any other argument.
//
// The "batch shape" is the shape of Linear::input without its last dim. On a CPU, a token that is
// ignored costs no product. Its hidden state may hold anything.
#pragma once

#include <functional>
#include <memory_resource>

#include "softlane/distillation.h"

namespace softlane::ops {

/// A further product that is added to the logits, as LoRA adds one: input weight^T.
struct LowRank {
  /// The batch shape, and then the rank.
  View input;
  /// Classes by rank.
  View weight;
};

/// logits = input weight^T + bias. Set fields by name: later releases may add more.
struct Linear {
  /// Hidden states, with their features last.
  View input;
  /// Classes by features. Without it, `input` is the logits themselves.
  std::optional<View> weight = std::nullopt;
  std::optional<View> bias = std::nullopt;
  std::optional<LowRank> low_rank = std::nullopt;
  /// What the operands are rounded to as they are read, as under autocast. Without it, they must
  /// all have one dtype. Either all or none are float64. The sums are float32, or else float64.
  std::optional<DType> dtype = std::nullopt;
};

/// Where the gradients go, each in the shape of its operand and in any floating dtype. Those that
/// are null are not computed. They are summed over all chunks first, and rounded last.
struct LinearGrads {
  const MutableView* input = nullptr;
  const MutableView* weight = nullptr;
  const MutableView* bias = nullptr;
  const MutableView* low_rank_input = nullptr;
  const MutableView* low_rank_weight = nullptr;
};

/// Asks a head for the gradients too, which it takes from the same logits.
struct HeadGradients {
  LinearGrads grads = {};
  /// The gradient of the loss or of the log-probabilities: 0-D, or in their shape. Null is 1.
  const View* grad_output = nullptr;
  /// For linear_token_logprobs: that of the entropy. Null is 0.
  const View* entropy_grad = nullptr;
};

/// The processes that the classes are split over, in the order of their ranks. Each passes its own
/// rows of the weight and the same tokens, and gets the whole results. It gets only its share of
/// the gradients of the two inputs, which the caller sums over the processes.
class Shards {
 public:
  virtual ~Shards() = default;

  virtual int size() const = 0;
  virtual int rank() const = 0;

  /// Stacks every process's `own` in `all`. Both are dense, and on the head's device and stream.
  virtual void all_gather(const View& own, const MutableView& all) = 0;
};

/// Takes the place of softlane's products on a CPU, or of cuBLAS on a GPU. The logits then have the
/// operands' dtype, as they do with cuBLAS.
class Products {
 public:
  virtual ~Products() = default;

  /// out = a b, or out += a b. Each is a matrix that is not empty, with a stride of 1 along one
  /// dim. `out` has the dtype of the other two, or is float32.
  virtual void multiply(const View& a, const View& b, const MutableView& out, bool adds) = 0;
};

/// Whether this CPU has a unit for matrices in half precision, which softlane's products do not
/// use: Intel's AMX, or Arm's BF16 or SME. A library that does use it is then the faster one.
bool cpu_has_matrix_unit();

/// Room for all logits, so that a later call for the gradients need not make them again.
struct KeptLogits {
  /// A dense array of kept_logits_bytes() uint8, aligned to 16 bytes.
  MutableView memory;
  /// Whether it holds the logits of an earlier call with the same arguments. A call that gives
  /// gradients uses them up.
  bool are_made = false;
};

/// Set fields by name: later releases may add more.
struct HeadOptions {
  /// The most bytes of logits at a time, though one token's are always made. The default is 128 MiB
  /// on a CPU and 1 GiB on a GPU.
  std::optional<std::int64_t> memory_budget = std::nullopt;
  /// How many of the classes are real, if the last ones are padding.
  std::optional<std::int64_t> num_classes = std::nullopt;
  Shards* shards = nullptr;
  Products* products = nullptr;
  /// Where the logits and other scratch come from, on the head's device and in its stream's order.
  std::pmr::memory_resource* memory = nullptr;
  /// It may throw to end the call, which leaves the gradients partly written.
  std::function<void()> between_chunks = nullptr;
  /// Not with `shards`.
  std::optional<KeptLogits> kept_logits = std::nullopt;
};

/// cross_entropy of the layer's logits, for integer labels in the batch shape. `options` has no
/// shard, and no dim but -1.
void linear_cross_entropy(const Linear& linear, const View& target, const MutableView& loss,
                          const LossOptions& options = {}, const HeadGradients& gradients = {},
                          const HeadOptions& head = {}, const Context& context = {});

/// Each is in the batch shape, and is not computed if it is null. An ignored token gets zeros.
struct TokenScores {
  const MutableView* logprob = nullptr;
  const MutableView* entropy = nullptr;
  /// Boolean: whether the label is the token's first largest logit.
  const MutableView* correct = nullptr;
  /// The mean of the token's logits, after the cap and the temperature.
  const MutableView* mean_logit = nullptr;
};

/// The options that mean for scores what they mean in LossOptions.
struct ScoreOptions {
  std::int64_t ignore_index = -100;
  std::optional<double> softcap = std::nullopt;
  double temperature = 1.0;
};

void linear_token_logprobs(const Linear& linear, const View& target, const TokenScores& scores,
                           const ScoreOptions& options = {}, const HeadGradients& gradients = {},
                           const HeadOptions& head = {}, const Context& context = {});

/// The log-probabilities of the classes `index`, which has the batch shape and one more dim. Where
/// it holds the `ignore_index`, the result is 0.
void linear_gather_logprobs(const Linear& linear, const View& index, const MutableView& logprobs,
                            const ScoreOptions& options = {.ignore_index = -1},
                            const HeadGradients& gradients = {}, const HeadOptions& head = {},
                            const Context& context = {});

/// distillation_loss of two layers' logits, which share the memory budget. The layers have the same
/// classes. The results are the loss and the entropy, and the gradients are the student's.
void linear_distillation_loss(const Linear& student, const Linear& teacher,
                              const DistillationResults& results,
                              const DistillationOptions& options = {},
                              const HeadGradients& gradients = {}, const HeadOptions& head = {},
                              const Context& context = {});

/// What to allocate for a loss, or with kNone for a score.
ResultForm head_result_form(const Linear& linear, Reduction reduction,
                            const Linear* teacher = nullptr);

// Autograd learns a loss's gradient only after the loss. The cheapest way is to keep the logits for
// a second call. If they are too large, the first call can find the gradients of a sum or a mean,
// and scale_gradient() finishes them.

/// The bytes of a KeptLogits, or 0 if the logits should not be kept: they exceed the budget.
/// Without a budget they may also take the room of the float32 sums that a weight in half precision
/// needs over several chunks, if `weight_learns`.
std::int64_t kept_logits_bytes(const Linear& linear, const HeadOptions& head, bool weight_learns,
                               const Linear* teacher = nullptr);

/// out = gradient * factor, in which a zero stays one even if the 0-D `factor` is infinite. `out`
/// may be `gradient` itself.
void scale_gradient(const View& gradient, const View& factor, const MutableView& out,
                    const Context& context = {});

/// Before a head starts, its processes all_gather this many int64. One that has refused its
/// arguments without calling the head sends as many zeros, and the others then throw.
inline constexpr std::int64_t kShardAgreementValues = 4;

}  // namespace softlane::ops
