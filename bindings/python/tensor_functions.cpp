// The tensor library beside its class. The signatures that users see are in the Python package.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "nn/parameters.h"
#include "nn/steps.h"
#include "softlane/softlane.h"
#include "tensor/compute.h"
#include "tensor/softmax.h"
#include "tensor_arguments.h"

namespace softlane::python {
namespace {

using nb::handle;

/// From the tuple (dtype, device, requires_grad).
TensorOptions read_options(std::string_view op, const nb::tuple& options) {
  return {read_tensor_dtype(op, options[0]), read_device(options[1]).value_or(Device{}),
          nb::cast<bool>(nb::bool_(options[2]))};
}

void define_creation(nb::module_& module) {
  using Creator = Tensor (*)(const Dims&, const TensorOptions&);
  const std::initializer_list<std::pair<const char*, Creator>> creators = {{"empty", empty},
                                                                           {"zeros", zeros},
                                                                           {"ones", ones},
                                                                           {"rand", softlane::rand},
                                                                           {"randn", randn}};
  for (const auto& [name, create] : creators) {
    module.def(name,
               [name = name, create = create](const nb::tuple& shape, const nb::tuple& options) {
                 return create(read_sizes(name, shape), read_options(name, options));
               });
  }
  module.def("full", [](const nb::tuple& shape, const nb::tuple& value, const nb::tuple& options) {
    return full(read_sizes("full", shape), read_operand("full", "fill_value", value[0]),
                read_options("full", options));
  });
  module.def("arange", [](const nb::tuple& range, const nb::tuple& options) {
    return arange(read_operand("arange", "start", range[0]),
                  read_operand("arange", "end", range[1]), read_operand("arange", "step", range[2]),
                  read_options("arange", options));
  });
  module.def("randint",
             [](const nb::tuple& range, const nb::tuple& shape, const nb::tuple& options) {
               return randint(read_integer("randint", "low", range[0]),
                              read_integer("randint", "high", range[1]),
                              read_sizes("randint", shape), read_options("randint", options));
             });
  module.def("copy_tensor", [](const Tensor& x, const nb::tuple& options) {
    return tensor(x.data(), read_options("tensor", options));
  });
  module.def("linear_parameter",
             [](const nb::tuple& shape, std::int64_t in_features, const nb::tuple& options) {
               return detail::linear_parameter(read_sizes("Linear", shape), in_features,
                                               read_options("Linear", options));
             });
  module.def("manual_seed", manual_seed);
  module.def("get_rng_state", get_rng_state);
  module.def("set_rng_state",
             [](handle state) { set_rng_state(read_tensor("set_rng_state", "new_state", state)); });
}

void define_modes(nb::module_& module) {
  module.def("is_grad_enabled", is_grad_enabled);
  module.def("set_grad_enabled", set_grad_enabled);
  define(
      module, "swap_autocast", +[](handle is_cuda, handle dtype) {
        const DeviceType type = nb::cast<bool>(is_cuda) ? DeviceType::kCuda : DeviceType::kCpu;
        const std::optional<DType> previous = autocast_dtype(type);
        set_autocast_dtype(type, read_tensor_dtype("autocast", dtype));
        return previous ? to_python(*previous) : nb::none();
      });
  define(
      module, "grad",
      +[](handle output, handle inputs, handle gradient, bool retain_graph) -> nb::object {
        nb::list results;
        for (const Tensor& result :
             grad(read_tensor("grad", "outputs", output), read_tensors("grad", "an input", inputs),
                  read_optional_tensor("grad", "grad_outputs", gradient), retain_graph)) {
          results.append(to_python(result));
        }
        return results;
      });
}

void define_softmax_family(nb::module_& module) {
  define(
      module, "tensor_softmax",
      +[](const Tensor& x, handle dim, handle dtype, handle scale, handle mask, handle causal) {
        constexpr std::string_view kOp = "softmax";
        return nb::cast(detail::scaled_softmax(
            x, read_dims(kOp, dim), read_tensor_dtype(kOp, dtype), read_scale(kOp, scale),
            read_optional_tensor(kOp, "mask", mask), read_flag(kOp, "causal", causal)));
      });
  define(
      module, "tensor_logsumexp",
      +[](const Tensor& x, handle dim, bool keepdim, handle scale, handle bias) {
        constexpr std::string_view kOp = "logsumexp";
        return nb::cast(detail::scaled_logsumexp(x, read_dims(kOp, dim), keepdim,
                                                 read_scale(kOp, scale),
                                                 read_optional_tensor(kOp, "bias", bias)));
      });
  define(
      module, "tensor_cross_entropy",
      +[](handle logits, handle target, handle weight, handle sample_weight, handle config,
          handle dtype) {
        constexpr std::string_view kOp = "cross_entropy";
        return nb::cast(detail::cross_entropy(
            read_tensor(kOp, "logits", logits), read_tensor(kOp, "target", target),
            read_optional_tensor(kOp, "weight", weight),
            read_optional_tensor(kOp, "sample_weight", sample_weight),
            read_loss_options(kOp, config), read_tensor_dtype(kOp, dtype)));
      });
  define(
      module, "tensor_distillation_loss",
      +[](const Tensor& student, handle teacher, handle sample_weight, handle config) {
        constexpr std::string_view kOp = "distillation_loss";
        return nb::cast(
            detail::distillation_loss(student, read_tensor(kOp, "teacher", teacher),
                                      read_optional_tensor(kOp, "sample_weight", sample_weight),
                                      read_distillation_options(kOp, config)));
      });
  define(
      module, "tensor_token_logprobs",
      +[](const Tensor& logits, handle target, handle config) -> nb::object {
        constexpr std::string_view kOp = "token_logprobs";
        const detail::TokenLogprobs scores = detail::token_logprobs(
            logits, read_tensor(kOp, "target", target), read_loss_options(kOp, config));
        return nb::make_tuple(scores.logprob, scores.entropy, scores.correct);
      });
}

void define_layers(nb::module_& module) {
  define(
      module, "linear", +[](handle x, handle weight, handle bias) {
        return nb::cast(linear(read_tensor("linear", "input", x),
                               read_tensor("linear", "weight", weight),
                               read_optional_tensor("linear", "bias", bias)));
      });
  define(
      module, "move_in_place", +[](const Tensor& x, handle device, handle dtype) -> nb::object {
        detail::move_in_place(x, read_device(device), read_tensor_dtype("to", dtype));
        return nb::none();
      });
  module.def("load_parameters", [](const nb::dict& own, const nb::dict& given, bool strict) {
    const auto named = [](const nb::dict& tensors) {
      std::vector<std::pair<std::string, Tensor>> result;
      for (const auto& [key, value] : tensors) {
        const std::string name = nb::str(key).c_str();
        result.emplace_back(name, read_tensor("load_state_dict", name, value));
      }
      return result;
    };
    const auto state = named(given);
    const auto [missing, unexpected] =
        detail::load_parameters(named(own), {state.begin(), state.end()}, strict);
    return nb::make_tuple(missing, unexpected);
  });
}

Tensor stored_tensor(const nb::dict& state, const char* name) {
  return read_optional_tensor("step", name, state.get(name, nb::none()));
}

/// The options of a group of parameters, checked. Python keeps each parameter's state.
void define_optimizers(nb::module_& module) {
  using optim::AdamOptions;
  using optim::GradScaler;
  using optim::SGDOptions;
  nb::class_<SGDOptions>(module, "SGD")
      .def("__init__",
           [](SGDOptions* self, handle parameters, double lr, double momentum, double dampening,
              double weight_decay, bool nesterov) {
             detail::check_leaves(read_tensors("SGD", "a parameter", parameters));
             detail::check_options(*new (self)
                                       SGDOptions{lr, momentum, dampening, weight_decay, nesterov});
           })
      .def("step", [](const SGDOptions& self, const Tensor& parameter, const nb::dict& state) {
        Tensor velocity = stored_tensor(state, "momentum_buffer");
        detail::sgd_step(parameter, velocity, self);
        state["momentum_buffer"] = to_python(velocity);
      });
  nb::class_<AdamOptions>(module, "Adam")
      .def("__init__",
           [](AdamOptions* self, handle parameters, double lr, double beta1, double beta2,
              double eps, double weight_decay) {
             detail::check_leaves(read_tensors("Adam", "a parameter", parameters));
             detail::check_options(*new (self) AdamOptions{lr, beta1, beta2, eps, weight_decay});
           })
      .def("step", [](const AdamOptions& self, const Tensor& parameter, const nb::dict& state) {
        Tensor mean = stored_tensor(state, "exp_avg");
        Tensor square = stored_tensor(state, "exp_avg_sq");
        auto steps = nb::cast<std::int64_t>(state.get("step", nb::int_(0)));
        detail::adam_step(parameter, mean, square, steps, self);
        state["step"] = steps;
        state["exp_avg"] = to_python(mean);
        state["exp_avg_sq"] = to_python(square);
      });
  using ScalerFields = std::tuple<double, double, double, std::int64_t, std::int64_t, bool>;
  nb::class_<GradScaler>(module, "GradScaler")
      .def(
          "__init__",
          [](GradScaler* self, double scale, double growth, double backoff, std::int64_t interval) {
            new (self) GradScaler({scale, growth, backoff, interval});
          })
      .def("__getstate__",
           [](GradScaler& self) { return ScalerFields(detail::GradScalerState::fields(self)); })
      .def("__setstate__",
           [](GradScaler* self, const ScalerFields& fields) {
             detail::GradScalerState::fields(*new (self) GradScaler) = fields;
           })
      .def("get_scale", &GradScaler::get_scale)
      .def("unscale",
           [](GradScaler& self, handle parameters) {
             return self.unscale(read_tensors("GradScaler", "a parameter", parameters));
           })
      .def("update", &GradScaler::update);
}

}  // namespace

void define_tensor_functions(nb::module_& module) {
  define_creation(module);
  define_modes(module);
  define_softmax_family(module);
  define_layers(module);
  define_optimizers(module);
  define(
      module, "where", +[](handle condition, handle a, handle b) {
        return nb::cast(where(read_tensor("where", "condition", condition),
                              read_operand("where", "input", a),
                              read_operand("where", "other", b)));
      });
  module.def("set_blas_path", arrays::on_cpu::set_blas_path);
}

}  // namespace softlane::python
