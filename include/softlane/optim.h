// Optimizers, by PyTorch's formulas, and loss scaling for float16.
#pragma once

#include <vector>

#include "softlane/tensor.h"

namespace softlane::detail {
struct GradScalerState;
}

namespace softlane::optim {

// Set the fields of options by name: later releases may add more.

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

struct AdamOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
};

class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// Moves each parameter that has a gradient.
  virtual void step() = 0;

  /// Drops the gradients.
  void zero_grad() const;

  const std::vector<Tensor>& parameters() const { return parameters_; }

 protected:
  /// Throws ValueError unless there are parameters, and all are leaves.
  explicit Optimizer(std::vector<Tensor> parameters);

 private:
  std::vector<Tensor> parameters_;
};

class SGD : public Optimizer {
 public:
  explicit SGD(std::vector<Tensor> parameters, const SGDOptions& options = {});

  const SGDOptions& options() const { return options_; }
  void set_options(const SGDOptions& options);
  void step() override;

 private:
  SGDOptions options_;
  std::vector<Tensor> velocities_;
};

class Adam : public Optimizer {
 public:
  explicit Adam(std::vector<Tensor> parameters, const AdamOptions& options = {});

  const AdamOptions& options() const { return options_; }
  void set_options(const AdamOptions& options);
  void step() override;

 private:
  struct Moments {
    Tensor mean;
    Tensor square;
    std::int64_t steps = 0;
  };

  AdamOptions options_;
  std::vector<Moments> moments_;
};

struct GradScalerOptions {
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  std::int64_t growth_interval = 2000;
};

/// Scales a loss up so that float16 gradients do not underflow, and down again when they overflow.
/// For each batch: `scale(loss).backward()`, `step(optimizer)`, `update()`.
class GradScaler {
 public:
  explicit GradScaler(const GradScalerOptions& options = {});

  double get_scale() const { return scale_; }
  Tensor scale(const Tensor& loss) const { return loss * scale_; }

  /// Divides the parameters' gradients by the scale, and returns whether all are finite.
  bool unscale(const std::vector<Tensor>& parameters);

  /// Unscales, and takes the step unless a gradient has overflowed.
  void step(Optimizer& optimizer);

  void update();

 private:
  friend detail::GradScalerState;

  GradScalerOptions options_;
  double scale_;
  std::int64_t good_steps_ = 0;
  bool has_overflowed_ = false;
};

}  // namespace softlane::optim
