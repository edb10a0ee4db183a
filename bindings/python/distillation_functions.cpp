// The distillation loss on Python arrays. The documented signatures are in
// softlane/_distillation.py.
#include <optional>

#include "arguments.h"
#include "array.h"

namespace softlane::python {
namespace {

using nb::handle;

nb::object distillation_loss(bool with_grad, handle student, handle teacher, handle sample_weight,
                             handle config, handle grad_output, handle out) {
  Call call("distillation_loss");
  const Array input(call, "student", student);
  const Array target(call, "teacher", teacher);
  ops::DistillationOptions options = read_distillation_options(call.op(), config);
  std::optional<Array> weights;
  std::optional<Array> upstream;
  std::optional<Array> grad;
  if (!sample_weight.is_none()) {
    options.sample_weight = weights.emplace(call, "sample_weight", sample_weight).view();
  }
  if (!grad_output.is_none()) upstream.emplace(call, "grad_output", grad_output);
  const ops::ResultForm form = ops::distillation_loss_form(input.view(), target.view(), options);
  Array loss(call, input, form.dtype, form.shape);
  if (!out.is_none()) {
    grad.emplace(call, "out", out, Role::kOut);
  } else if (with_grad) {
    grad.emplace(call, input, input.view().dtype(), input.view().shape());
  }
  call.run(input.view(), [&](const Context& context) {
    ops::distillation_loss(input.view(), target.view(),
                           {&loss.view(), grad ? &grad->view() : nullptr}, options,
                           upstream ? &upstream->view() : nullptr, context);
  });
  return grad ? nb::make_tuple(loss.reduced_result(), grad->result()) : loss.reduced_result();
}

void check_distillation_config(std::string_view op, handle config) {
  ops::check_distillation_options(read_distillation_options(op, config), op);
}

}  // namespace

void define_distillation_functions(nb::module_& module) {
  define(module, "distillation_loss", distillation_loss);
  define(module, "check_distillation_options", check_distillation_config);
}

}  // namespace softlane::python
