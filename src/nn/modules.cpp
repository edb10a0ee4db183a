#include <cmath>

#include "nn/parameters.h"
#include "tensor/graph.h"

namespace softlane {

using core::fail;

Tensor detail::linear_parameter(const Dims& shape, std::int64_t in_features,
                                const TensorOptions& options) {
  const DType dtype = options.dtype.value_or(DType::kFloat32);
  check_creation("Linear", shape, dtype, options.device);
  const double bound = in_features > 0 ? 1 / std::sqrt(static_cast<double>(in_features)) : 0;
  return rand(shape, {dtype, options.device}).sub_(0.5).mul_(2 * bound).requires_grad_();
}

detail::UnmatchedNames detail::load_parameters(
    const std::vector<std::pair<std::string, Tensor>>& parameters, const nn::StateDict& state,
    bool strict) {
  constexpr std::string_view kOp = "load_state_dict";
  const NoGrad no_grad;
  UnmatchedNames unmatched;
  nn::StateDict left = state;
  for (const auto& [name, parameter] : parameters) {
    const auto given = left.extract(name);
    if (given.empty()) {
      unmatched.missing.push_back(name);
    } else if (given.mapped().shape() != parameter.shape()) {
      fail<ShapeError>(kOp, "'", name, "' has shape ", given.mapped().shape(),
                       ", but the module's has shape ", parameter.shape());
    }
    check_writable(kOp, parameter);
  }
  for (const auto& entry : left) unmatched.unexpected.push_back(entry.first);
  if (strict && !(unmatched.missing.empty() && left.empty())) {
    const auto list = [](const std::vector<std::string>& names) {
      std::string text;
      for (const std::string& name : names)
        text.append(text.empty() ? "'" : ", '").append(name).append("'");
      return text;
    };
    fail<Error>(kOp, "the names must be those of the module's parameters; missing: [",
                list(unmatched.missing), "], unexpected: [", list(unmatched.unexpected), "]");
  }
  for (const auto& [name, parameter] : parameters) {
    if (state.contains(name)) parameter.copy_(state.at(name));
  }
  return unmatched;
}

namespace nn {

void Module::collect(const std::string& prefix, Named& found) const {
  for (const auto& [name, parameter] : parameters_) found.emplace_back(prefix + name, parameter);
  for (const auto& [name, child] : children_) child->collect(prefix + name + ".", found);
}

std::vector<Tensor> Module::parameters() const {
  Named found;
  collect("", found);
  std::vector<Tensor> result;
  for (const auto& entry : found) {
    const auto is_same = [&](const Tensor& other) { return other.is(entry.second); };
    if (std::none_of(result.begin(), result.end(), is_same)) result.push_back(entry.second);
  }
  return result;
}

StateDict Module::state_dict() const {
  Named found;
  collect("", found);
  StateDict state;
  for (const auto& [name, parameter] : found) state.emplace(name, parameter.detach());
  return state;
}

void Module::load_state_dict(const StateDict& state) const {
  Named found;
  collect("", found);
  detail::load_parameters(found, state, true);
}

void Module::to(Device device) const {
  for (const Tensor& parameter : parameters())
    detail::move_in_place(parameter, device, std::nullopt);
}

void Module::to(DType dtype) const {
  for (const Tensor& parameter : parameters())
    detail::move_in_place(parameter, std::nullopt, dtype);
}

void Module::train(bool mode) {
  is_training_ = mode;
  for (const auto& child : children_) child.second->train(mode);
}

Tensor Module::register_parameter(std::string name, const Tensor& tensor) {
  if (!tensor.is_leaf())
    fail<ValueError>("register_parameter", "'", name, "' is not a leaf; pass its detach()");
  return parameters_.emplace_back(std::move(name), tensor.requires_grad_()).second;
}

void Module::add_module(std::string name, std::shared_ptr<Module> module) {
  if (module == nullptr)
    fail<ValueError>("register_module", "'", name, "' is null, but must be a module");
  children_.emplace_back(std::move(name), std::move(module));
}

Linear::Linear(std::int64_t in_features, std::int64_t out_features, bool has_bias,
               const TensorOptions& options)
    : weight_(register_parameter(
          "weight", detail::linear_parameter({out_features, in_features}, in_features, options))) {
  if (has_bias)
    bias_ =
        register_parameter("bias", detail::linear_parameter(out_features, in_features, options));
}

Sequential::Sequential(std::initializer_list<std::shared_ptr<Module>> layers) {
  for (const std::shared_ptr<Module>& layer : layers)
    register_module(std::to_string(children().size()), layer);
}

Tensor Sequential::forward(const Tensor& x) {
  Tensor result = x;
  for (const auto& child : children()) result = child.second->forward(result);
  return result;
}

}  // namespace nn
}  // namespace softlane
