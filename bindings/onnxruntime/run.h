// One run of one node: its tensors as views, and ONNX Runtime's threads or stream.
#pragma once

#include "operators.h"

namespace softlane::ort {

class Run final : private ThreadPool {
 public:
  Run(const Variant& variant, const Attributes& attributes, OrtKernelContext* kernel_context);

  const char* op() const { return variant_.op.name; }
  const Attributes& attributes() const { return attributes_; }
  const Context& context() const { return context_; }

  View input(std::size_t i) const { return view_of(value_of_input(i), i); }
  std::optional<View> optional_input(std::size_t i) const;

  /// Each allocates the output.
  MutableView output(std::size_t i, const Dims& shape) const;
  std::optional<MutableView> optional_output(std::size_t i, const Dims& shape) const;

  /// A GPU finds a bad label only as it works. This waits for it, so that the error belongs to the
  /// run that caused it. A run that is being captured leaves the error to a later one.
  void check_labels() const;

 private:
  int size() const override;
  void run(int count, Task task, void* state) override;

  const OrtValue* value_of_input(std::size_t i) const;
  View view_of(const OrtValue* value, std::size_t i) const;

  const Variant& variant_;
  const Api& api_;
  const Attributes& attributes_;
  OrtKernelContext* kernel_context_;
  Device device_;
  Context context_;
};

/// The shape of a tensor. Unknown sizes are -1.
Dims shape_of(const Api& api, const abi::TensorInfo* info, std::string_view op);

}  // namespace softlane::ort
