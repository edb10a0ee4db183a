#include "softlane/optim.h"

#include <cmath>
#include <map>

#include "tensor/graph.h"

namespace softlane::optim {

using namespace detail;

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
  state = state.to(parameter.device()).to(parameter.dtype());
}

}  // namespace

Optimizer::Optimizer(std::vector<Tensor> parameters) : parameters_(std::move(parameters)) {
  if (parameters_.empty())
    fail<ValueError>("Optimizer", "there are no parameters, but must be one or more");
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    if (!parameters_[i].is_leaf()) {
      fail<ValueError>("Optimizer", "parameter ", i,
                       " was computed from others, but must be a leaf");
    }
  }
}

void Optimizer::zero_grad() const {
  for (const Tensor& parameter : parameters_) parameter.set_grad({});
}

SGD::SGD(std::vector<Tensor> parameters, const SGDOptions& options)
    : Optimizer(std::move(parameters)), velocities_(this->parameters().size()) {
  set_options(options);
}

void SGD::set_options(const SGDOptions& options) {
  check_range("SGD", "lr", options.lr);
  check_range("SGD", "momentum", options.momentum);
  check_range("SGD", "weight_decay", options.weight_decay);
  if (options.nesterov && (options.momentum == 0 || options.dampening != 0)) {
    fail<ValueError>("SGD", "nesterov is set, which needs a momentum above 0 and a dampening of 0");
  }
  options_ = options;
}

void SGD::step() {
  const NoGrad no_grad;
  for (std::size_t i = 0; i < velocities_.size(); ++i) {
    const Tensor& parameter = parameters()[i];
    if (!parameter.grad().defined()) continue;
    Tensor direction = decayed_gradient(parameter, options_.weight_decay);
    if (Tensor& velocity = velocities_[i]; options_.momentum != 0) {
      if (velocity.defined()) {
        follow(velocity, parameter);
        map_into(velocity,
                 {MapOp::kBlend, velocity.dtype(), {options_.momentum, 1 - options_.dampening}},
                 {velocity, direction});
      } else {
        velocity = direction.clone();
      }
      direction = options_.nesterov ? add(direction, velocity, options_.momentum) : velocity;
    }
    parameter.sub_(direction, options_.lr);
  }
}

Adam::Adam(std::vector<Tensor> parameters, const AdamOptions& options)
    : Optimizer(std::move(parameters)), moments_(this->parameters().size()) {
  set_options(options);
}

void Adam::set_options(const AdamOptions& options) {
  check_range("Adam", "lr", options.lr);
  check_range("Adam", "betas[0]", options.beta1, 1);
  check_range("Adam", "betas[1]", options.beta2, 1);
  check_range("Adam", "eps", options.eps);
  check_range("Adam", "weight_decay", options.weight_decay);
  options_ = options;
}

void Adam::step() {
  const NoGrad no_grad;
  const auto& [lr, beta1, beta2, eps, weight_decay] = options_;
  for (std::size_t i = 0; i < moments_.size(); ++i) {
    const Tensor& parameter = parameters()[i];
    if (!parameter.grad().defined()) continue;
    const Tensor grad = decayed_gradient(parameter, weight_decay);
    const DType dtype = parameter.dtype();
    auto& [mean, square, steps] = moments_[i];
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
}

GradScaler::GradScaler(const GradScalerOptions& options)
    : options_(options), scale_(options.init_scale) {
  if (!(scale_ > 0 && options.growth_factor > 1 && options.backoff_factor > 0 &&
        options.backoff_factor < 1 && options.growth_interval > 0)) {
    fail<ValueError>(
        "GradScaler", "init_scale, growth_factor, backoff_factor and growth_interval are ", scale_,
        ", ", options.growth_factor, ", ", options.backoff_factor, " and ", options.growth_interval,
        ", but must be above 0, above 1, between 0 and 1, and above 0");
  }
}

bool GradScaler::unscale(const std::vector<Tensor>& parameters) {
  const NoGrad no_grad;
  for (const Tensor& parameter : parameters) {
    if (parameter.dtype() == DType::kFloat16 && parameter.grad().defined()) {
      fail<ValueError>("GradScaler",
                       "a parameter is float16, whose gradient would underflow again; keep it "
                       "float32 and use autocast");
    }
  }
  // Times 0, all but infinities and NaN give 0. One sum for each device means one wait for each.
  std::map<std::pair<DeviceType, int>, Tensor> probes;
  for (const Tensor& parameter : parameters) {
    if (!parameter.grad().defined()) continue;
    const Tensor own = (parameter.grad().mul_(1 / scale_) * 0).sum();
    Tensor& probe = probes[{own.device().type, own.device().index}];
    probe = probe.defined() ? probe + own : own;
  }
  const bool are_finite = std::all_of(probes.begin(), probes.end(),
                                      [](const auto& probe) { return probe.second.item() == 0; });
  has_overflowed_ = has_overflowed_ || !are_finite;
  return are_finite;
}

void GradScaler::step(Optimizer& optimizer) {
  if (unscale(optimizer.parameters())) optimizer.step();
}

void GradScaler::update() {
  if (std::exchange(has_overflowed_, false)) {
    scale_ *= options_.backoff_factor;
    good_steps_ = 0;
  } else if (++good_steps_ == options_.growth_interval) {
    if (std::isfinite(static_cast<float>(scale_ * options_.growth_factor)))
      scale_ *= options_.growth_factor;
    good_steps_ = 0;
  }
}

}  // namespace softlane::optim
