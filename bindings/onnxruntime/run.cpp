#include "run.h"

#include "core/message.h"
#include "core/os.h"
#include "cuda/devices.h"

namespace softlane::ort {

Dims shape_of(const Api& api, const abi::TensorInfo* info, std::string_view op) {
  const auto rank = api.get<std::size_t>(abi::GetDimensionsCount, info);
  if (rank > kMaxRank) {
    core::fail<ValueError>(op, "an input has ", rank, " dims, but may have at most ", kMaxRank);
  }
  std::array<std::int64_t, kMaxRank> sizes;
  api.check(abi::GetDimensions, info, sizes.data(), rank);
  return Dims(std::span(sizes.data(), rank));
}

Run::Run(const Variant& variant, const Attributes& attributes, OrtKernelContext* kernel_context)
    : variant_(variant),
      api_(variant.api),
      attributes_(attributes),
      kernel_context_(kernel_context),
      device_{variant.device},
      context_{.threads = this} {
  if (device_.type == DeviceType::kCpu) return;
  const auto* memory =
      api_.get<const OrtMemoryInfo*>(abi::GetTensorMemoryInfo, value_of_input(variant.op.logits));
  device_.index = api_.get<int>(abi::MemoryInfoGetId, memory);
  context_.stream = api_.get<void*>(abi::KernelContext_GetGPUComputeStream, kernel_context);
}

const OrtValue* Run::value_of_input(std::size_t i) const {
  return api_.get<const OrtValue*>(abi::KernelContext_GetInput, kernel_context_, i);
}

View Run::view_of(const OrtValue* value, std::size_t i) const {
  const auto info = api_.own(api_.get<abi::TensorInfo*>(abi::GetTensorTypeAndShape, value));
  return {api_.get<void*>(abi::GetTensorMutableData, const_cast<OrtValue*>(value)),
          variant_.input_type(i), shape_of(api_, info.get(), op()), Dims(), device_};
}

std::optional<View> Run::optional_input(std::size_t i) const {
  if (i >= api_.get<std::size_t>(abi::KernelContext_GetInputCount, kernel_context_)) return {};
  const OrtValue* const value = value_of_input(i);
  return value != nullptr ? std::optional(view_of(value, i)) : std::nullopt;
}

MutableView Run::output(std::size_t i, const Dims& shape) const {
  std::optional<MutableView> view = optional_output(i, shape);
  if (!view) core::fail<ValueError>(op(), "output ", i, " has no name, but is not optional");
  return *view;
}

std::optional<MutableView> Run::optional_output(std::size_t i, const Dims& shape) const {
  if (i >= api_.get<std::size_t>(abi::KernelContext_GetOutputCount, kernel_context_)) return {};
  auto* const value = api_.get<OrtValue*>(abi::KernelContext_GetOutput, kernel_context_, i,
                                          shape.begin(), shape.size());
  if (value == nullptr) return {};
  return MutableView(api_.get<void*>(abi::GetTensorMutableData, value), variant_.real, shape, {},
                     device_);
}

void Run::check_labels() const {
  const cuda::Stream stream{device_.index, context_.stream};
  if (device_.type == DeviceType::kCpu || cuda::runtime().is_capturing(stream)) return;
  cuda::runtime().synchronize(stream);
  cuda::throw_if_label_was_bad(stream);
}

// ONNX Runtime does not say how many threads its pool has. If it has fewer than this, the first
// tasks take over the shares of the others, which then find nothing left.
int Run::size() const {
  static const int cpus = os::usable_cpus();
  return cpus;
}

void Run::run(int count, Task task, void* state) {
  std::pair call(task, state);
  const auto run_one = [](void* pointer, std::size_t i) {
    const auto& [function, argument] = *static_cast<std::pair<Task, void*>*>(pointer);
    function(argument, static_cast<int>(i));
  };
  api_.check(abi::KernelContext_ParallelFor, kernel_context_, +run_one, count, 0, &call);
}

}  // namespace softlane::ort
