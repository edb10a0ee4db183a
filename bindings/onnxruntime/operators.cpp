#include "operators.h"

#include "core/message.h"
#include "run.h"

namespace softlane::ort {
namespace {

using core::fail;

/// A node's attributes. To ONNX Runtime, one of the wrong type is the same as a missing one.
struct Node {
  const Operator& op;
  const Api& api;
  const OrtKernelInfo* info;

  std::optional<std::int64_t> integer(const char* name) const {
    std::int64_t value = 0;
    if (api.succeeds(abi::KernelInfoGetAttribute_int64, info, name, &value)) return value;
    refuse_other_types(name, "an integer");
    return std::nullopt;
  }

  std::optional<std::string> string(const char* name) const {
    std::size_t size = 0;
    if (!api.succeeds(abi::KernelInfoGetAttribute_string, info, name, nullptr, &size)) {
      refuse_other_types(name, "a string");
      return std::nullopt;
    }
    std::string value(size, '\0');
    api.check(abi::KernelInfoGetAttribute_string, info, name, value.data(), &size);
    value.resize(size - 1);
    return value;
  }

  void refuse_other_types(const char* name, std::string_view wanted) const {
    std::int64_t integer = 0;
    float real = 0;
    std::size_t size = 0;
    const char* found = nullptr;
    if (api.succeeds(abi::KernelInfoGetAttribute_int64, info, name, &integer)) found = "an integer";
    if (api.succeeds(abi::KernelInfoGetAttribute_float, info, name, &real)) found = "a float";
    if (api.succeeds(abi::KernelInfoGetAttribute_string, info, name, nullptr, &size)) {
      found = "a string";
    }
    if (found != nullptr) fail<TypeError>(op.name, name, " is ", found, ", but must be ", wanted);
  }

  ops::Reduction reduction(bool may_be_none) const {
    const std::string name = string("reduction").value_or("mean");
    if (name == "mean") return ops::Reduction::kMean;
    if (name == "sum") return ops::Reduction::kSum;
    if (name == "none" && may_be_none) return ops::Reduction::kNone;
    fail<ValueError>(op.name, "reduction is '", name, "', but must be ",
                     may_be_none ? "'none', " : "", "'sum' or 'mean'");
  }
};

Attributes of_softmax(const Operator& op, const Api& api, const OrtKernelInfo* info) {
  const Node node{op, api, info};
  const std::int64_t flatten = node.integer("flatten").value_or(0);
  if (flatten != 0 && flatten != 1) {
    fail<ValueError>(op.name, "flatten is ", flatten, ", but must be 0 or 1");
  }
  return {node.integer("axis").value_or(flatten == 1 ? 1 : -1), flatten == 1, {}, {}};
}

Attributes of_training_op(const Operator& op, const Api& api, const OrtKernelInfo* info) {
  return {.reduction = Node{op, api, info}.reduction(false), .ignore_index = {}};
}

Attributes of_standard_loss(const Operator& op, const Api& api, const OrtKernelInfo* info) {
  const Node node{op, api, info};
  return {.reduction = node.reduction(true), .ignore_index = node.integer("ignore_index")};
}

template <auto kFunction>
void along_axis(const Run& run) {
  const View x = run.input(0);
  const auto rank = static_cast<std::int64_t>(x.rank());
  const std::int64_t axis = run.attributes().axis;
  if (axis < -rank || axis >= rank) {
    if (rank == 0) fail<IndexError>(run.op(), "input is 0-D, but needs an axis for the classes");
    fail<IndexError>(run.op(), "axis is ", axis, ", but input has shape ", x.shape(),
                     " (valid: ", -rank, "..", rank - 1, ")");
  }
  Dims classes = axis < 0 ? axis + rank : axis;
  for (std::int64_t d = classes[0] + 1; run.attributes().flatten && d < rank; ++d) {
    classes.push_back(d);
  }
  kFunction(x, run.output(0, x.shape()), classes, run.context());
}

void standard_loss(const Run& run) {
  const Attributes& attributes = run.attributes();
  const View scores = run.input(0);
  if (scores.rank() < 2) {
    fail<ValueError>(run.op(), "scores has shape ", scores.shape(),
                     ", but must be (batch, classes, ...)");
  }
  const View labels = run.input(1);
  const ops::ResultForm form = ops::loss_result_form(ops::LossResult::kLoss, scores, labels,
                                                     {.reduction = attributes.reduction});
  ops::softmax_cross_entropy_loss(scores, labels, run.optional_input(2), run.output(0, form.shape),
                                  run.optional_output(1, scores.shape()), attributes.reduction,
                                  attributes.ignore_index, run.context());
}

void dense_loss(const Run& run) {
  const View logits = run.input(0);
  ops::softmax_cross_entropy(logits, run.input(1), run.output(0, {}),
                             run.optional_output(1, logits.shape()), run.attributes().reduction,
                             run.context());
}

void sparse_loss(const Run& run) {
  const View logits = run.input(0);
  ops::sparse_softmax_cross_entropy(logits, run.input(1), run.optional_input(2), run.output(0, {}),
                                    run.optional_output(1, logits.shape()),
                                    run.attributes().reduction, run.context());
}

/// Training graphs give dY the shape (1,) as well as ().
View upstream_of(const Run& run) {
  const View dy = run.input(0);
  return dy.numel() == 1 ? View(dy.data(), dy.dtype(), {}, {}, dy.device()) : dy;
}

void dense_gradient(const Run& run) {
  const View log_prob = run.input(1);
  ops::softmax_cross_entropy_grad(upstream_of(run), log_prob, run.input(2),
                                  run.output(0, log_prob.shape()), run.attributes().reduction,
                                  run.context());
}

void sparse_gradient(const Run& run) {
  const View log_prob = run.input(1);
  ops::sparse_softmax_cross_entropy_grad(upstream_of(run), log_prob, run.input(2),
                                         run.optional_input(3), run.output(0, log_prob.shape()),
                                         run.attributes().reduction, run.context());
}

constexpr std::size_t kNone = Operator::kNoLabels;
using enum Result;

constexpr Operator kOperators[] = {
    {nullptr, "Softmax", 1, 1, 0, kNone, kElements, of_softmax, along_axis<ops::softmax>},
    {nullptr, "LogSoftmax", 1, 1, 0, kNone, kElements, of_softmax, along_axis<ops::log_softmax>},
    {nullptr, "SoftmaxCrossEntropyLoss", 2, 3, 0, 1, kLoss, of_standard_loss, standard_loss},
    {"", "SparseSoftmaxCrossEntropy", 2, 3, 0, 1, kLoss, of_training_op, sparse_loss},
    {"", "SparseSoftmaxCrossEntropyGrad", 3, 4, 1, 2, kElements, of_training_op, sparse_gradient},
    {kMicrosoftDomain, "SoftmaxCrossEntropy", 2, 2, 0, kNone, kLoss, of_training_op, dense_loss},
    {kMicrosoftDomain, "SoftmaxCrossEntropyGrad", 3, 3, 1, kNone, kElements, of_training_op,
     dense_gradient},
};

}  // namespace

std::span<const Operator> operators() { return kOperators; }

}  // namespace softlane::ort
