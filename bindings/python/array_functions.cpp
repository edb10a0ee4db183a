// The ops on Python arrays. The typed, documented signatures are in softlane/_functions.py, which
// passes every argument by position.
#include <optional>

#include "arguments.h"
#include "array.h"
#include "core/message.h"

namespace softlane::python {
namespace {

using nb::handle;

Dims read_class_dims(std::string_view op, handle dim, handle axis) {
  return read_dims(op, axis.is_none() ? dim : dim_or_axis(op, dim, axis, nb::int_(-1)));
}

/// The caller's `out`, or a new array shaped as `like`.
Array output_for(Call& call, const Array& like, DType dtype, handle out) {
  if (out.is_none()) return {call, like, dtype, like.view().shape()};
  return {call, "out", out, Role::kOut};
}

/// Borrows an argument that may be None into `array`, and returns its view.
std::optional<View> borrow_optional(Call& call, std::string_view name, handle object,
                                    std::optional<Array>& array, Role role = Role::kValues) {
  if (object.is_none()) return std::nullopt;
  return array.emplace(call, name, object, role).view();
}

/// `kernel` takes the arguments of ops::softmax.
template <class Kernel>
nb::object forward(Call& call, const Array& input, handle dim, handle axis, handle dtype,
                   handle out, Kernel&& kernel) {
  const std::string_view op = call.op();
  const Dims dims = read_class_dims(op, dim, axis);
  const DType wanted = read_dtype(op, dtype, input.view().dtype());
  Array output = output_for(call, input, wanted, out);
  if (!dtype.is_none() && output.view().dtype() != wanted) {
    core::fail<TypeError>(op, "out has dtype ", output.view().dtype(), ", but must have dtype ",
                          wanted, ", which was asked for");
  }
  call.run(input.view(),
           [&](const Context& context) { kernel(input.view(), output.view(), dims, context); });
  return output.result();
}

nb::object softmax(handle x, handle dim, handle axis, handle dtype, handle out) {
  Call call("softmax");
  return forward(call, Array(call, "x", x), dim, axis, dtype, out, ops::softmax);
}

nb::object log_softmax(handle x, handle dim, handle axis, handle dtype, handle out) {
  Call call("log_softmax");
  return forward(call, Array(call, "x", x), dim, axis, dtype, out, ops::log_softmax);
}

nb::object scaled_softmax(handle x, handle dim, handle axis, handle dtype, handle out, handle scale,
                          handle mask, handle causal) {
  Call call("softmax");
  const Array input(call, "x", x);
  std::optional<Array> hidden;
  const ops::SoftmaxOptions options{read_scale(call.op(), scale),
                                    borrow_optional(call, "mask", mask, hidden, Role::kMask),
                                    read_flag(call.op(), "causal", causal)};
  return forward(
      call, input, dim, axis, dtype, out,
      [&](const View& from, const MutableView& to, const Dims& dims, const Context& context) {
        ops::scaled_softmax(from, to, dims, options, context);
      });
}

template <auto kBackward>
nb::object backward(std::string_view op, handle grad, handle output, handle dim, handle axis,
                    handle out) {
  Call call(op);
  const Array upstream(call, "grad", grad);
  const Array saved(call, "output", output);
  const Dims dims = read_class_dims(op, dim, axis);
  Array result = output_for(call, saved, saved.view().dtype(), out);
  call.run(saved.view(), [&](const Context& context) {
    kBackward(upstream.view(), saved.view(), result.view(), dims, context);
  });
  return result.result();
}

nb::object logsumexp(handle x, handle dim, handle axis, bool keepdim, handle scale, handle bias) {
  Call call("logsumexp");
  const Array input(call, "x", x);
  const Dims dims = read_class_dims(call.op(), dim, axis);
  std::optional<Array> added;
  const ops::LogSumExpOptions options{read_scale(call.op(), scale),
                                      borrow_optional(call, "bias", bias, added)};
  Array output(call, input, input.view().dtype(),
               ops::logsumexp_shape(input.view(), dims, keepdim));
  call.run(input.view(), [&](const Context& context) {
    ops::scaled_logsumexp(input.view(), output.view(), dims, options, context);
  });
  return output.reduced_result();
}

/// Returns the result, or it and the sign.
nb::object weighted_logsumexp(handle x, handle factors, handle dim, bool keepdim, handle dtype,
                              bool with_sign) {
  Call call("logsumexp");
  const Array input(call, "a", x);
  const Array weights(call, "b", factors);
  const Dims dims = read_dims(call.op(), dim);
  Array output(call, input, read_dtype(call.op(), dtype, DType::kFloat64),
               ops::logsumexp_shape(input.view(), dims, keepdim));
  std::optional<Array> sign;
  if (with_sign) sign.emplace(call, input, output.view().dtype(), output.view().shape());
  call.run(input.view(), [&](const Context& context) {
    ops::weighted_logsumexp(input.view(), weights.view(), output.view(),
                            sign ? std::optional(sign->view()) : std::nullopt, dims, context);
  });
  if (!sign) return output.reduced_result();
  return nb::make_tuple(output.reduced_result(), sign->reduced_result());
}

/// The arguments that every loss has.
struct LossArrays {
  LossArrays(std::string_view op, handle logits, handle target, handle config)
      : call(op),
        input(call, "logits", logits),
        labels(call, "target", target, Role::kTarget),
        options(read_loss_options(op, config)),
        names{.op = op, .grad = "out"} {}

  Array allocate(ops::LossResult result, std::optional<DType> dtype = std::nullopt) {
    const ops::ResultForm form =
        ops::loss_result_form(result, input.view(), labels.view(), options, dtype, names);
    return {call, input, form.dtype, form.shape};
  }

  void run(const ops::LossResults& results, const ops::LossGradients& upstream = {}) const {
    call.run(input.view(), [&](const Context& context) {
      ops::loss_forward(input.view(), labels.view(), results, options, upstream, context, names);
    });
  }

  Call call;
  Array input;
  Array labels;
  ops::LossOptions options;
  ops::LossNames names;
};

nb::object cross_entropy(bool with_grad, handle logits, handle target, handle weight,
                         handle sample_weight, handle config, handle dtype, handle grad_output,
                         handle out) {
  LossArrays arrays(with_grad ? "cross_entropy_with_grad" : "cross_entropy", logits, target,
                    config);
  Call& call = arrays.call;
  std::optional<Array> class_weights;
  std::optional<Array> sample_weights;
  std::optional<Array> upstream;
  arrays.options.weight = borrow_optional(call, "weight", weight, class_weights);
  arrays.options.sample_weight =
      borrow_optional(call, "sample_weight", sample_weight, sample_weights);
  if (!grad_output.is_none()) upstream.emplace(call, "grad_output", grad_output);

  const DType own = arrays.input.view().dtype();
  Array loss = arrays.allocate(ops::LossResult::kLoss, read_dtype(call.op(), dtype, own));
  if (!with_grad) {
    arrays.run({.loss = &loss.view()});
    return loss.reduced_result();
  }
  Array grad = output_for(call, arrays.input, own, out);
  arrays.run({.loss = &loss.view(), .grad = &grad.view()},
             {upstream ? &upstream->view() : nullptr});
  return nb::make_tuple(loss.reduced_result(), grad.result());
}

nb::object token_logprobs(handle logits, handle target, handle config) {
  LossArrays arrays("token_logprobs", logits, target, config);
  Array logprob = arrays.allocate(ops::LossResult::kLogprob);
  Array entropy = arrays.allocate(ops::LossResult::kEntropy);
  Array correct = arrays.allocate(ops::LossResult::kCorrect);
  arrays.run({.logprob = &logprob.view(), .entropy = &entropy.view(), .correct = &correct.view()});
  return nb::make_tuple(logprob.reduced_result(), entropy.reduced_result(),
                        correct.reduced_result());
}

}  // namespace

void define_array_functions(nb::module_& module) {
  define(module, "softmax", softmax);
  define(module, "log_softmax", log_softmax);
  define(module, "scaled_softmax", scaled_softmax);
  define(
      module, "softmax_backward",
      +[](handle grad, handle output, handle dim, handle axis, handle out) {
        return backward<ops::softmax_backward>("softmax_backward", grad, output, dim, axis, out);
      });
  define(
      module, "log_softmax_backward",
      +[](handle grad, handle output, handle dim, handle axis, handle out) {
        return backward<ops::log_softmax_backward>("log_softmax_backward", grad, output, dim, axis,
                                                   out);
      });
  define(module, "logsumexp", logsumexp);
  define(module, "weighted_logsumexp", weighted_logsumexp);
  define(module, "cross_entropy", cross_entropy);
  define(module, "token_logprobs", token_logprobs);
}

}  // namespace softlane::python
