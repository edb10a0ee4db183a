// Lays a case's inputs out in memory and calls its op.
#include <algorithm>
#include <list>
#include <sstream>

#include "support/case.h"
#include "support/pools.h"

namespace softlane::test {
namespace {

/// Owns a call's arrays, and afterwards checks that only the results have changed.
class Arrays {
 public:
  explicit Arrays(Device device) : device_(device) {}

  /// Rounds `values` to what is stored.
  const Array& input(DType dtype, const Dims& shape, Placement placement, Values& values,
                     bool overwritten = false) {
    const Array& array = arrays_.emplace_back(dtype, shape, placement, values, device_);
    if (is_floating(dtype)) values = array.values();
    if (overwritten) {
      outputs_.push_back(&array);
    } else {
      inputs_.emplace_back(&array, array.bytes());
    }
    return array;
  }

  const Array& output(DType dtype, const Dims& shape, Placement placement) {
    return *outputs_.emplace_back(
        &arrays_.emplace_back(dtype, shape, placement, Values(), device_));
  }

  bool only_results_changed() const {
    return std::all_of(inputs_.begin(), inputs_.end(),
                       [](const auto& input) { return input.first->bytes() == input.second; }) &&
           std::all_of(outputs_.begin(), outputs_.end(),
                       [](const Array* output) { return output->gaps_are_intact(); });
  }

 private:
  Device device_;
  std::list<Array> arrays_;
  std::vector<std::pair<const Array*, std::string>> inputs_;
  std::vector<const Array*> outputs_;
};

/// With the classes moved from dim 1 to the end.
MutableView classes_last(const MutableView& view) {
  Dims shape = batch_shape(view.shape());
  Dims strides = batch_shape(view.strides());
  shape.push_back(view.shape()[1]);
  strides.push_back(view.strides()[1]);
  return {view.data(), view.dtype(), shape, strides, view.device()};
}

void run_training_ops(const Case& c, const Array& logits, const Array& target, const View& dy,
                      const ops::LossOptions& options, const Array& loss, const Array& log_prob,
                      const Array& grad, const Context& context) {
  const MutableView saved = classes_last(log_prob);
  if (c.op == Op::kDenseLoss) {
    const View label = classes_last(target);
    ops::softmax_cross_entropy(classes_last(logits), label, loss, saved, options.reduction,
                               context);
    ops::softmax_cross_entropy_grad(dy, saved, label, classes_last(grad), options.reduction,
                                    context);
  } else {
    ops::sparse_softmax_cross_entropy(classes_last(logits), target, options.sample_weight, loss,
                                      saved, options.reduction, context);
    ops::sparse_softmax_cross_entropy_grad(dy, saved, target, options.sample_weight,
                                           classes_last(grad), options.reduction, context);
  }
}

Outputs run_loss(const Case& c, Inputs& in, Arrays& arrays, const Array& logits, const Array& grad,
                 const Context& context) {
  const Placement place = c.others.value_or(c.input);
  const Dims batch = batch_shape(c.shape);
  const Dims loss_shape = c.loss.reduction == ops::Reduction::kNone ? batch : Dims();
  const auto optional = [&](const Dims& shape, Values& values) -> std::optional<View> {
    if (values.empty()) return std::nullopt;
    return arrays.input(c.loss.weight_type.value_or(c.dtype), shape, place, values).view();
  };
  const Array& target =
      c.op == Op::kDenseLoss
          ? arrays.input(c.second_type.value_or(c.dtype), c.shape, place, in.second)
          : arrays.input(c.loss.label_type, batch, place, in.second);
  const ops::LossOptions options{.weight = optional(c.shape[1], in.class_weight),
                                 .ignore_index = ignore_index_of(c),
                                 .reduction = c.loss.reduction,
                                 .label_smoothing = c.loss.smoothing,
                                 .sample_weight = optional(batch, in.sample_weight)};
  const std::optional<View> grad_output = optional(loss_shape, in.grad_output);
  const Array& loss = arrays.output(c.result_type.value_or(c.dtype), loss_shape, place);

  if (c.loss.form == Form::kLossOnly) {
    ops::cross_entropy(logits, target, loss, options, context);
    return {{}, loss.values()};
  }
  if (c.loss.form == Form::kThroughLogProb) {
    const Array& log_prob = arrays.output(c.dtype, c.shape, place);
    run_training_ops(c, logits, target, grad_output.value(), options, loss, log_prob, grad,
                     context);
    return {grad.values(), loss.values(), log_prob.values()};
  }
  if (c.loss.form == Form::kFused) {
    ops::cross_entropy_with_grad(logits, target, grad_output, loss, grad, options, context);
  } else {
    Dims pairs = batch;
    pairs.push_back(2);
    const bool is_double = c.dtype == DType::kFloat64 || c.result_type == DType::kFloat64 ||
                           target.view().dtype() == DType::kFloat64;
    const Array& saved = arrays.output(is_double ? DType::kFloat64 : DType::kFloat32, pairs, place);
    ops::cross_entropy_forward(logits, target, loss, saved, options, context);
    ops::cross_entropy_backward(logits, target, saved, grad_output, grad, options, context);
  }
  return {grad.values(), loss.values()};
}

Outputs call(const Case& c, Inputs& in, Arrays& arrays, const Context& context) {
  const Placement place = c.others.value_or(c.input);
  const DType result_type = c.result_type.value_or(c.dtype);
  const Array& first = arrays.input(c.dtype, c.shape, c.input, in.first, c.in_place);
  if (c.op == Op::kLogSumExp) {
    const Array& out = arrays.output(result_type, batch_shape(c.shape), place);
    ops::logsumexp(first, out, 1, context);
    return {{}, out.values()};
  }
  const Array& out = c.in_place ? first : arrays.output(result_type, c.shape, place);
  if (is_loss(c.op)) return run_loss(c, in, arrays, first, out, context);
  if (is_backward(c.op)) {
    const Array& saved = arrays.input(c.second_type.value_or(c.dtype), c.shape, place, in.second);
    (c.op == Op::kSoftmaxBackward ? ops::softmax_backward : ops::log_softmax_backward)(
        first, saved, out, 1, context);
  } else {
    (c.op == Op::kSoftmax ? ops::softmax : ops::log_softmax)(first, out, 1, context);
  }
  return {out.values(), {}};
}

Device device_for(const Case& c) {
  Device device = test_device();
  if (device.type == DeviceType::kCpu) return device;
  const std::int64_t turn = c.shape[1] + c.input.gap + c.seed + static_cast<int>(c.input.layout);
  device.index = c.device.value_or(static_cast<int>(turn % cuda::device_count()));
  return device;
}

std::string describe(const Case& c) {
  std::ostringstream text;
  text << c;
  return text.str();
}

}  // namespace

Dims batch_shape(const Dims& shape) {
  Dims batch;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (d != 1) batch.push_back(shape[d]);
  }
  return batch;
}

Broken::Broken(const Case& c, const std::string& what)
    : std::runtime_error(what + "\n" + describe(c)) {}

std::string name_of(Op op, DType dtype) {
  constexpr std::array<const char*, kOps.size()> kNames = {
      "softmax",    "log_softmax", "logsumexp", "softmax_backward", "log_softmax_backward",
      "index_loss", "dense_loss"};
  return std::string(kNames.at(static_cast<std::size_t>(op))).append("_").append(name_of(dtype));
}

Outputs run(const Case& c, Inputs& inputs) {
  BackwardsPool pool(c.workers);
  Arrays arrays(device_for(c));
  // A new workspace is exactly as large as the plan asks, so a sanitizer sees any access beyond.
  Workspace workspace;
  Outputs outputs = call(c, inputs, arrays,
                         {.threads = c.workers > 0 ? &pool : nullptr, .workspace = &workspace});
  if (!arrays.only_results_changed()) throw Broken(c, "memory outside the results has changed");
  return outputs;
}

std::ostream& operator<<(std::ostream& stream, const Case& c) {
  const auto number = [](auto value) { return static_cast<int>(value); };
  const Placement others = c.others.value_or(c.input);
  stream << "op " << number(c.op) << ", " << name_of(c.dtype) << " and "
         << name_of(c.second_type.value_or(c.dtype)) << " to "
         << name_of(c.result_type.value_or(c.dtype)) << ", shape";
  for (const std::int64_t size : c.shape) stream << ' ' << size;
  stream << ", logits " << number(c.logits) << ", layouts " << number(c.input.layout) << '+'
         << c.input.gap << " and " << number(others.layout) << '+' << others.gap << ", in place "
         << c.in_place << ", workers " << c.workers << ", seed " << c.seed << ", device "
         << device_for(c).index;
  if (!is_loss(c.op)) return stream;
  return stream << ", form " << number(c.loss.form) << ", reduction " << number(c.loss.reduction)
                << ", smoothing " << c.loss.smoothing << ", class weights " << c.loss.class_weights
                << ", sample weights " << c.loss.sample_weights << ", ignores " << c.loss.ignores
                << ", grad_output " << c.loss.grad_output;
}

}  // namespace softlane::test
