// What the modules of C++ and of Python both do with their parameters.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "softlane/nn.h"

namespace softlane::detail {

/// A new parameter of a linear layer.
Tensor linear_parameter(const Dims& shape, std::int64_t in_features, const TensorOptions& options);

struct UnmatchedNames {
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
};

/// Copies each of `state` into the parameter of its name. Throws, with nothing changed, if a shape
/// differs, or if it is `strict` and a name has no match.
UnmatchedNames load_parameters(const std::vector<std::pair<std::string, Tensor>>& parameters,
                               const nn::StateDict& state, bool strict);

}  // namespace softlane::detail
