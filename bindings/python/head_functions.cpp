// The heads on Python arrays and on softlane's tensors. The documented signatures are in
// softlane/_heads.py.
#include <deque>

#include "arguments.h"
#include "array.h"
#include "tensor/head.h"
#include "tensor_arguments.h"

namespace softlane::python {
namespace {

using nb::handle;

using LayerNames = std::array<std::string_view, 3>;
constexpr LayerNames kStudentNames = {"input", "linear_weight", "linear_bias"};
constexpr LayerNames kTeacherNames = {"teacher_input", "teacher_weight", "teacher_bias"};

/// One call of a head. `layer` has the hidden states, the weight and the bias or None, and `sizes`
/// the memory budget and the number of classes.
class HeadArrays {
 public:
  HeadArrays(std::string_view op, handle layer, handle sizes)
      : call_(op),
        linear_(read_linear(kStudentNames, layer)),
        options_(read_head_options(op, sizes[0], sizes[1])) {}

  const ops::Linear& linear() const { return linear_; }

  View borrow(std::string_view name, handle object, Role role = Role::kValues) {
    return arrays_.emplace_back(call_, name, object, role).view();
  }

  std::optional<View> borrow_if_given(std::string_view name, handle object) {
    return object.is_none() ? std::nullopt : std::optional(borrow(name, object));
  }

  ops::Linear read_linear(const LayerNames& names, handle layer) {
    return {borrow(names[0], layer[0]), borrow(names[1], layer[1]),
            borrow_if_given(names[2], layer[2])};
  }

  /// Of the same kind as the hidden states.
  const MutableView& add_result(const ops::ResultForm& form) {
    return results_.emplace_back(call_, arrays_.front(), form.dtype, form.shape).view();
  }

  /// The results then end with the layer's three gradients.
  void ask_for_gradients(handle grad_output) {
    const auto like = [&](const Array& operand) {
      return &results_.emplace_back(call_, operand, operand.view().dtype(), operand.view().shape())
                  .view();
    };
    gradients_.grads = {like(arrays_[0]), like(arrays_[1]),
                        linear_.bias ? like(arrays_[2]) : nullptr};
    upstream_ = borrow_if_given("grad_output", grad_output);
    if (upstream_) gradients_.grad_output = &*upstream_;
  }

  /// Calls `op(linear, arguments..., gradients, options, context)`, and returns the results.
  template <class Op, class... Arguments>
  nb::list run(Op op, const Arguments&... arguments) {
    call_.run(linear_.weight.value(), [&](const Context& context) {
      op(linear_, arguments..., gradients_, options_, context);
    });
    nb::list all;
    for (Array& result : results_) all.append(result.reduced_result());
    if (gradients_.grads.input != nullptr && !linear_.bias) all.append(nb::none());
    return all;
  }

 private:
  Call call_;
  std::deque<Array> arrays_;
  std::deque<Array> results_;
  ops::Linear linear_;
  ops::HeadOptions options_;
  std::optional<View> upstream_;
  ops::HeadGradients gradients_;
};

nb::list linear_cross_entropy(bool with_grad, handle layer, handle sizes, handle target,
                              handle weight, handle sample_weight, handle config, handle dtype,
                              handle grad_output) {
  constexpr std::string_view kOp = "linear_cross_entropy";
  HeadArrays head(kOp, layer, sizes);
  const View labels = head.borrow("target", target, Role::kTarget);
  ops::LossOptions options = read_loss_options(kOp, config);
  options.weight = head.borrow_if_given("weight", weight);
  options.sample_weight = head.borrow_if_given("sample_weight", sample_weight);
  const ops::ResultForm form = ops::head_result_form(head.linear(), options.reduction);
  const MutableView& loss = head.add_result({read_dtype(kOp, dtype, form.dtype), form.shape});
  if (with_grad) head.ask_for_gradients(grad_output);
  return head.run(ops::linear_cross_entropy, labels, loss, options);
}

nb::list linear_token_logprobs(handle layer, handle sizes, handle target, handle config) {
  constexpr std::string_view kOp = "token_logprobs";
  HeadArrays head(kOp, layer, sizes);
  const View labels = head.borrow("target", target, Role::kTarget);
  const ops::ResultForm form = ops::head_result_form(head.linear(), ops::Reduction::kNone);
  const ops::TokenScores scores{&head.add_result(form), &head.add_result(form),
                                &head.add_result({DType::kBool, form.shape})};
  return head.run(ops::linear_token_logprobs, labels, scores, read_score_options(kOp, config));
}

nb::list linear_distillation_loss(bool with_grad, handle layer, handle sizes, handle teacher_layer,
                                  handle sample_weight, handle config, handle grad_output) {
  constexpr std::string_view kOp = "linear_distillation_loss";
  HeadArrays head(kOp, layer, sizes);
  const ops::Linear teacher = head.read_linear(kTeacherNames, teacher_layer);
  ops::DistillationOptions options = read_distillation_options(kOp, config);
  options.sample_weight = head.borrow_if_given("sample_weight", sample_weight);
  const MutableView& loss =
      head.add_result(ops::head_result_form(head.linear(), options.reduction, &teacher));
  if (with_grad) head.ask_for_gradients(grad_output);
  return head.run(ops::linear_distillation_loss, teacher, ops::DistillationResults{.loss = &loss},
                  options);
}

detail::LayerTensors read_layer_tensors(std::string_view op, const LayerNames& names,
                                        handle layer) {
  return {read_tensor(op, names[0], layer[0]), read_tensor(op, names[1], layer[1]),
          read_optional_tensor(op, names[2], layer[2])};
}

nb::object tensor_linear_cross_entropy(handle layer, handle sizes, handle target, handle weight,
                                       handle sample_weight, handle config, handle dtype) {
  constexpr std::string_view kOp = "linear_cross_entropy";
  const Tensor loss = detail::linear_cross_entropy(
      read_layer_tensors(kOp, kStudentNames, layer), read_tensor(kOp, "target", target),
      read_optional_tensor(kOp, "weight", weight),
      read_optional_tensor(kOp, "sample_weight", sample_weight), read_loss_options(kOp, config),
      read_head_options(kOp, sizes[0], sizes[1]));
  return nb::cast(loss.to(read_dtype(kOp, dtype, loss.dtype())));
}

nb::object tensor_linear_token_logprobs(handle layer, handle sizes, handle target, handle config) {
  constexpr std::string_view kOp = "token_logprobs";
  const detail::TokenLogprobs scores = detail::linear_token_logprobs(
      read_layer_tensors(kOp, kStudentNames, layer), read_tensor(kOp, "target", target),
      read_score_options(kOp, config), read_head_options(kOp, sizes[0], sizes[1]));
  return nb::make_tuple(scores.logprob, scores.entropy, scores.correct);
}

nb::object tensor_linear_distillation_loss(handle layer, handle sizes, handle teacher,
                                           handle sample_weight, handle config) {
  constexpr std::string_view kOp = "linear_distillation_loss";
  return nb::cast(detail::linear_distillation_loss(
      read_layer_tensors(kOp, kStudentNames, layer),
      read_layer_tensors(kOp, kTeacherNames, teacher),
      read_optional_tensor(kOp, "sample_weight", sample_weight),
      read_distillation_options(kOp, config), read_head_options(kOp, sizes[0], sizes[1])));
}

}  // namespace

void define_head_functions(nb::module_& module) {
  define(module, "linear_cross_entropy", linear_cross_entropy);
  define(module, "linear_token_logprobs", linear_token_logprobs);
  define(module, "linear_distillation_loss", linear_distillation_loss);
  define(module, "tensor_linear_cross_entropy", tensor_linear_cross_entropy);
  define(module, "tensor_linear_token_logprobs", tensor_linear_token_logprobs);
  define(module, "tensor_linear_distillation_loss", tensor_linear_distillation_loss);
}

}  // namespace softlane::python
