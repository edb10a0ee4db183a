// One row of the contract's table: an op, its inputs and options, and where they lie in memory.
#pragma once

#include <array>
#include <optional>
#include <ostream>
#include <stdexcept>
#include <string>

#include "softlane/ops.h"
#include "support/array.h"

namespace softlane::test {

enum class Op {
  kSoftmax,
  kLogSoftmax,
  kLogSumExp,
  kSoftmaxBackward,
  kLogSoftmaxBackward,
  kIndexLoss,
  kDenseLoss,
};

inline constexpr std::array<Op, 7> kOps = {
    Op::kSoftmax,   Op::kLogSoftmax, Op::kLogSumExp, Op::kSoftmaxBackward, Op::kLogSoftmaxBackward,
    Op::kIndexLoss, Op::kDenseLoss};

inline bool is_loss(Op op) { return op == Op::kIndexLoss || op == Op::kDenseLoss; }
inline bool is_backward(Op op) {
  return op == Op::kSoftmaxBackward || op == Op::kLogSoftmaxBackward;
}

enum class Logits {
  kNormal,
  kSpread,
  kNearlyEqual,
  kConstant,
  kAscending,
  kTwoValued,
  kOneDominant,
  kOffset,
  /// Blocks of a row fall on both sides of the size from which the maximum is subtracted.
  kAroundExactLimit,
  kHugeOffset,
  kExtreme,
  kMaskedByInfinity,
  kMaskedByLowest,
  /// Some rows are all -inf, or hold +inf or NaN.
  kNotFinite,
};

inline constexpr int kLogitKinds = static_cast<int>(Logits::kNotFinite) + 1;

/// How a loss and its gradient are asked for. The last is ONNX Runtime's training ops, which have
/// few of the options.
enum class Form { kFused, kForwardThenBackward, kLossOnly, kThroughLogProb };

struct LossSetup {
  Form form = Form::kFused;
  ops::Reduction reduction = ops::Reduction::kNone;
  double smoothing = 0;
  bool class_weights = false;
  /// Some are 0, and those rows' logits are NaN.
  bool sample_weights = false;
  /// Some labels are the ignore_index, and those rows' logits are NaN.
  bool ignores = false;
  bool grad_output = false;
  DType label_type = DType::kInt64;
  /// Of the weights and grad_output. The default is that of the logits.
  std::optional<DType> weight_type = std::nullopt;
};

/// A loss with every option in use.
inline LossSetup all_options(Form form, ops::Reduction reduction) {
  return {.form = form,
          .reduction = reduction,
          .smoothing = 0.1,
          .class_weights = true,
          .sample_weights = true,
          .ignores = true,
          .grad_output = true};
}

struct Case {
  Op op = Op::kSoftmax;
  DType dtype = DType::kFloat32;
  /// The classes are dim 1.
  Dims shape;
  Logits logits = Logits::kNormal;
  Placement input = {};
  /// Of every other array. The default is that of the input.
  std::optional<Placement> others = std::nullopt;
  /// The dtype of the results, and of a second input. The default is that of the input.
  std::optional<DType> result_type = std::nullopt;
  std::optional<DType> second_type = std::nullopt;
  bool in_place = false;
  LossSetup loss = {};
  /// Tasks of a pool that runs them last to first. 0: the library's own threads.
  int workers = 0;
  unsigned seed = 0;
  /// Where the tests run on GPUs. By default the cases are dealt out over them.
  std::optional<int> device = std::nullopt;
};

/// Such as "softmax_float32".
std::string name_of(Op op, DType dtype);

/// What a case that does not hold throws.
class Broken : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
  Broken(const Case& c, const std::string& what);
};

std::ostream& operator<<(std::ostream& stream, const Case& c);

/// A case's arguments. What it does not have is empty.
struct Inputs {
  /// The logits, or the upstream gradient of a backward pass.
  Values first;
  /// The target, or the saved output.
  Values second;
  Values class_weight;
  Values sample_weight;
  Values grad_output;
};

/// The result with one value per element, and the one with a value per row or one in all.
struct Outputs {
  Values elements;
  Values rows;
  /// For Form::kThroughLogProb.
  Values log_prob = {};
};

/// The shape without dim 1.
Dims batch_shape(const Dims& shape);

/// The contract's one exception: on a GPU, a float32 result of half-precision logits may be off by
/// a further 2^-17 of the sum of its terms' magnitudes. Returns that share, or 0 where it has no
/// use.
double fast_exp_share(const Case& c);

/// The position of row `row`, class `c` in row-major order.
struct Indexer {
  explicit Indexer(const Dims& shape);
  std::size_t operator()(std::int64_t row, std::int64_t c) const {
    return (row / inner * classes + c) * inner + row % inner;
  }

  std::int64_t rows = 1;
  std::int64_t classes;
  std::int64_t inner = 1;
};

inline constexpr std::int64_t kIgnored = 99;

/// The case's ignore_index: kIgnored where the label type has no negative values.
std::int64_t ignore_index_of(const Case& c);

/// Draws the inputs. They depend on the shape, dtype, options and seed, not on the placement.
Inputs make_inputs(const Case& c);

/// Runs the op, and replaces `inputs` by their values as stored. Throws Broken if the op writes
/// anywhere else than to its outputs.
Outputs run(const Case& c, Inputs& inputs);

/// Holds results to the contract, for inputs as they were stored.
void expect_results(const Case& c, const Inputs& inputs, const Outputs& outputs);

/// Runs the case and holds every result to the contract.
void expect_contract(const Case& c);

/// The same for given inputs.
void expect_contract(const Case& c, Inputs inputs);

}  // namespace softlane::test
