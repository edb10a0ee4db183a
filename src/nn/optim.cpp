#include "softlane/optim.h"

#include <cmath>
#include <map>

#include "nn/steps.h"
#include "tensor/graph.h"

namespace softlane::optim {

using namespace detail;

Optimizer::Optimizer(std::vector<Tensor> parameters) : parameters_(std::move(parameters)) {
  if (parameters_.empty())
    fail<ValueError>("Optimizer", "there are no parameters, but must be one or more");
  check_leaves(parameters_);
}

void Optimizer::zero_grad() const {
  for (const Tensor& parameter : parameters_) parameter.set_grad({});
}

SGD::SGD(std::vector<Tensor> parameters, const SGDOptions& options)
    : Optimizer(std::move(parameters)), velocities_(this->parameters().size()) {
  set_options(options);
}

void SGD::set_options(const SGDOptions& options) {
  check_options(options);
  options_ = options;
}

void SGD::step() {
  for (std::size_t i = 0; i < velocities_.size(); ++i)
    sgd_step(parameters()[i], velocities_[i], options_);
}

Adam::Adam(std::vector<Tensor> parameters, const AdamOptions& options)
    : Optimizer(std::move(parameters)), moments_(this->parameters().size()) {
  set_options(options);
}

void Adam::set_options(const AdamOptions& options) {
  check_options(options);
  options_ = options;
}

void Adam::step() {
  for (std::size_t i = 0; i < moments_.size(); ++i) {
    auto& [mean, square, steps] = moments_[i];
    adam_step(parameters()[i], mean, square, steps, options_);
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
