// The library's ops: their signatures, their attributes and what they run.
#pragma once

#include <optional>
#include <span>

#include "api.h"
#include "softlane/ops.h"

namespace softlane::ort {

class Run;

inline constexpr const char* kOwnDomain = "softlane";
/// The losses again, with log_prob a required output. Shape inference is not told which outputs a
/// node has, and ONNX Runtime writes out of bounds if it is given the shape of one that is missing.
inline constexpr const char* kLogProbDomain = "softlane.log_prob";
inline constexpr const char* kMicrosoftDomain = "com.microsoft";

/// A node's attributes. Each op reads its own.
struct Attributes {
  std::int64_t axis = -1;
  /// Whether the classes are all dims from `axis` on, as before opset 13.
  bool flatten = false;
  ops::Reduction reduction = ops::Reduction::kMean;
  std::optional<std::int64_t> ignore_index;
};

enum class Result : std::uint8_t {
  /// One output, in the shape of the logits.
  kElements,
  /// A loss, and then the log-probabilities if they are asked for.
  kLoss,
};

struct Operator {
  static constexpr std::size_t kNoLabels = ~std::size_t{0};

  /// Where the training build has it, if at all. Every op is in kOwnDomain too.
  const char* original_domain;
  const char* name;
  std::size_t required_inputs;
  std::size_t inputs;
  /// The input that is the logits, or has their shape.
  std::size_t logits;
  /// The input that holds integers. All other inputs and outputs have one floating type.
  std::size_t labels;
  Result result;
  Attributes (*read_attributes)(const Operator& op, const Api& api, const OrtKernelInfo* info);
  void (*run)(const Run& run);

  std::size_t outputs() const { return result == Result::kLoss ? 2 : 1; }
};

std::span<const Operator> operators();

/// One op, for one provider and one choice of types.
struct Variant {
  Api api;
  const Operator& op;
  DeviceType device;
  DType real;
  DType label;
  std::size_t required_outputs;

  DType input_type(std::size_t i) const { return i == op.labels ? label : real; }
};

}  // namespace softlane::ort
