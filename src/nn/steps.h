// One step of an optimizer for one parameter. The caller keeps the state between steps.
#pragma once

#include <tuple>

#include "softlane/optim.h"

namespace softlane::detail {

// These throw ValueError.
void check_leaves(const std::vector<Tensor>& parameters);
void check_options(const optim::SGDOptions& options);
void check_options(const optim::AdamOptions& options);

// The state is not defined before the first step. A parameter without a gradient is left alone.
void sgd_step(const Tensor& parameter, Tensor& velocity, const optim::SGDOptions& options);
void adam_step(const Tensor& parameter, Tensor& mean, Tensor& square, std::int64_t& steps,
               const optim::AdamOptions& options);

/// Lets a language binding copy and store a GradScaler.
struct GradScalerState {
  static auto fields(optim::GradScaler& scaler) {
    return std::tie(scaler.scale_, scaler.options_.growth_factor, scaler.options_.backoff_factor,
                    scaler.options_.growth_interval, scaler.good_steps_, scaler.has_overflowed_);
  }
};

}  // namespace softlane::detail
