// What decides how operations on tensors are recorded and computed. Each thread has its own modes.
#pragma once

#include <optional>
#include <vector>

#include "softlane/tensor.h"

namespace softlane {

bool is_grad_enabled();
void set_grad_enabled(bool enabled);

/// While it lives, results do not require a gradient, and leaves may be changed in place.
class NoGrad {
 public:
  NoGrad() { set_grad_enabled(false); }
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;
  ~NoGrad() { set_grad_enabled(was_enabled_); }

 private:
  bool was_enabled_ = is_grad_enabled();
};

/// The gradient of `output` with respect to each of `inputs`, leaving every grad() alone. That of
/// an input which `output` does not depend on is not defined().
std::vector<Tensor> grad(const Tensor& output, const std::vector<Tensor>& inputs,
                         const Tensor& gradient = {}, bool retain_graph = false);

/// The type that matrix products on a kind of device run in: float16, bfloat16, or none for their
/// own. While there is one, the softmax family and the losses give float32. float64 is left alone.
std::optional<DType> autocast_dtype(DeviceType type);
void set_autocast_dtype(DeviceType type, std::optional<DType> dtype);

/// Sets the autocast dtype for as long as it lives.
class Autocast {
 public:
  Autocast(DeviceType type, std::optional<DType> dtype)
      : type_(type), previous_(autocast_dtype(type)) {
    set_autocast_dtype(type, dtype);
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): that dtype has been accepted before
  ~Autocast() { set_autocast_dtype(type_, previous_); }

 private:
  DeviceType type_;
  std::optional<DType> previous_;
};

}  // namespace softlane
