#include "nn/steps.h"

#include <cmath>

#include "tensor/graph.h"

namespace softlane::detail {
namespace {

void check_range(std::string_view op, std::string_view name, double value,
                 double below = HUGE_VAL) {
  if (value >= 0 && value < below) return;
  fail<ValueError>(op, name, " is ", value, ", but must be 0 or more",
                   std::isfinite(below) ? ", and less than " + core::text(below) : "");
}

/// The gradient, with the weight decay's.
Tensor decayed_gradient(const Tensor& parameter, double weight_decay) {
  check_writable("step", parameter);
  return weight_decay == 0 ? parameter.grad() : add(parameter.grad(), parameter, weight_decay);
}

/// Brings state along with a parameter that has been moved.
void follow(Tensor& state, const Tensor& parameter) {
  if (state.shape() != parameter.shape()) {
    fail<ShapeError>("step", "a parameter has shape ", parameter.shape(), ", but must have ",
                     state.shape(), ", as its state has");
  }
  state = state.to(parameter.device()).to(parameter.dtype());
}

}  // namespace

void check_leaves(const std::vector<Tensor>& parameters) {
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (!parameters[i].is_leaf()) {
      fail<ValueError>("Optimizer", "parameter ", i,
                       " was computed from others, but must be a leaf");
    }
  }
}

void check_options(const optim::SGDOptions& options) {
  check_range("SGD", "lr", options.lr);
  check_range("SGD", "momentum", options.momentum);
  check_range("SGD", "weight_decay", options.weight_decay);
  if (options.nesterov && (options.momentum == 0 || options.dampening != 0)) {
    fail<ValueError>("SGD", "nesterov is set, which needs a momentum above 0 and a dampening of 0");
  }
}

void check_options(const optim::AdamOptions& options) {
  check_range("Adam", "lr", options.lr);
  check_range("Adam", "betas[0]", options.beta1, 1);
  check_range("Adam", "betas[1]", options.beta2, 1);
  check_range("Adam", "eps", options.eps);
  check_range("Adam", "weight_decay", options.weight_decay);
}

void sgd_step(const Tensor& parameter, Tensor& velocity, const optim::SGDOptions& options) {
  if (!parameter.grad().defined()) return;
  const NoGrad no_grad;
  Tensor direction = decayed_gradient(parameter, options.weight_decay);
  if (options.momentum != 0) {
    if (velocity.defined()) {
      follow(velocity, parameter);
      map_into(velocity,
               {MapOp::kBlend, velocity.dtype(), {options.momentum, 1 - options.dampening}},
               {velocity, direction});
    } else {
      velocity = direction.clone();
    }
    direction = options.nesterov ? add(direction, velocity, options.momentum) : velocity;
  }
  parameter.sub_(direction, options.lr);
}

void adam_step(const Tensor& parameter, Tensor& mean, Tensor& square, std::int64_t& steps,
               const optim::AdamOptions& options) {
  if (!parameter.grad().defined()) return;
  const NoGrad no_grad;
  const auto& [lr, beta1, beta2, eps, weight_decay] = options;
  const Tensor grad = decayed_gradient(parameter, weight_decay);
  const DType dtype = parameter.dtype();
  for (Tensor* moment : {&mean, &square}) {
    if (steps == 0) *moment = allocate_like(parameter, dtype).zero_();
    follow(*moment, parameter);
  }
  const auto count = static_cast<double>(++steps);
  map_into(mean, {MapOp::kBlend, dtype, {beta1, 1 - beta1}}, {mean, grad});
  map_into(square, {MapOp::kBlendSquare, dtype, {beta2, 1 - beta2}}, {square, grad});
  const double rate = lr / (1 - std::pow(beta1, count));
  map_into(parameter,
           {MapOp::kAdamStep, dtype, {rate, 1 / std::sqrt(1 - std::pow(beta2, count)), eps}},
           {parameter, mean, square});
  ++parameter.state().storage->version;
}

}  // namespace softlane::detail
