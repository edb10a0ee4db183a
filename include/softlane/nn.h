// Layers and the loss, as modules.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "softlane/functional.h"

namespace softlane {

namespace nn {

using StateDict = std::map<std::string, Tensor>;

/// A subclass registers its parameters and its modules, and overrides forward().
class Module {
 public:
  Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  virtual Tensor forward(const Tensor& x) = 0;
  Tensor operator()(const Tensor& x) { return forward(x); }

  /// In the order of registration, its own first, and each once.
  std::vector<Tensor> parameters() const;
  /// The parameters without their history, under names such as "0.weight".
  StateDict state_dict() const;
  /// Throws, with nothing changed, unless the names and shapes are those of state_dict().
  void load_state_dict(const StateDict& state) const;

  /// The parameters stay the same tensors, so an optimizer that has them keeps working.
  void to(Device device) const;
  void to(DType dtype) const;

  void train(bool mode = true);
  void eval() { train(false); }
  bool is_training() const { return is_training_; }

 protected:
  /// Makes `tensor` require a gradient, and returns it.
  Tensor register_parameter(std::string name, const Tensor& tensor);

  template <std::derived_from<Module> M>
  std::shared_ptr<M> register_module(const std::string& name, std::shared_ptr<M> module) {
    add_module(name, module);
    return module;
  }

  const std::vector<std::pair<std::string, std::shared_ptr<Module>>>& children() const {
    return children_;
  }

 private:
  using Named = std::vector<std::pair<std::string, Tensor>>;

  void add_module(std::string name, std::shared_ptr<Module> module);
  void collect(const std::string& prefix, Named& found) const;

  Named parameters_;
  std::vector<std::pair<std::string, std::shared_ptr<Module>>> children_;
  bool is_training_ = true;
};

/// Its parameters start uniform within 1 / sqrt(in_features) of 0.
class Linear : public Module {
 public:
  Linear(std::int64_t in_features, std::int64_t out_features, bool has_bias = true,
         const TensorOptions& options = {});
  Tensor forward(const Tensor& x) override { return linear(x, weight_, bias_); }

  const Tensor& weight() const { return weight_; }
  const Tensor& bias() const { return bias_; }

 private:
  Tensor weight_;
  Tensor bias_;
};

class ReLU : public Module {
 public:
  Tensor forward(const Tensor& x) override { return x.relu(); }
};

class Softmax : public Module {
 public:
  explicit Softmax(std::int64_t dim) : dim_(dim) {}
  Tensor forward(const Tensor& x) override { return x.softmax(dim_); }

 private:
  std::int64_t dim_;
};

class LogSoftmax : public Module {
 public:
  explicit LogSoftmax(std::int64_t dim) : dim_(dim) {}
  Tensor forward(const Tensor& x) override { return x.log_softmax(dim_); }

 private:
  std::int64_t dim_;
};

class Sequential : public Module {
 public:
  Sequential(std::initializer_list<std::shared_ptr<Module>> layers);
  Tensor forward(const Tensor& x) override;
};

class CrossEntropyLoss {
 public:
  explicit CrossEntropyLoss(CrossEntropyOptions options = {}) : options_(std::move(options)) {}
  Tensor operator()(const Tensor& logits, const Tensor& target) const {
    return cross_entropy(logits, target, options_);
  }

 private:
  CrossEntropyOptions options_;
};

}  // namespace nn
}  // namespace softlane
