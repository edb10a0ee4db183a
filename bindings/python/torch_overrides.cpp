// softlane's kernels in the place of PyTorch's own for softmax, log-softmax and their gradients.
//
// They sit below autograd and every transform, which therefore work as before, and they never
// enter Python.
#include <algorithm>
#include <atomic>
#include <memory>

#include "core/layout.h"
#include "core/message.h"
#include "softlane/cuda.h"
#include "softlane/ops.h"
#include "torch_abi.h"

namespace softlane::python::torch {
namespace {

std::atomic<std::int64_t> forward_calls = 0;

struct Release {
  void operator()(Handle tensor) const { abi.delete_tensor(tensor); }
};

/// A kernel owns the tensors on its stack.
using Owned = std::unique_ptr<OpaqueTensor, Release>;

Owned take(std::uint64_t value) {
  return Owned(reinterpret_cast<Handle>(value));  // NOLINT(performance-no-int-to-ptr)
}

template <class T>
T ask(Status (*getter)(Handle, T*), const Owned& tensor) {
  T value{};
  if (getter(tensor.get(), &value) != 0)
    core::fail<Error>("softlane.torch", "a tensor could not be read");
  return value;
}

DType floating_type(std::string_view op, std::int32_t code) {
  const auto* const found = std::find(abi.dtypes.begin(), abi.dtypes.end(), code);
  if (found == abi.dtypes.end()) {
    core::fail<TypeError>(
        op, "not implemented for this dtype; it must be float16, bfloat16, float32 or float64");
  }
  return static_cast<DType>(found - abi.dtypes.begin());
}

/// An empty tensor may have any dtype.
MutableView view_on(std::string_view op, const Owned& tensor) {
  const auto rank = static_cast<std::size_t>(ask(abi.get_dim, tensor));
  const Dims shape(std::span(ask(abi.get_sizes, tensor), rank));
  const bool is_empty = std::count(shape.begin(), shape.end(), 0) > 0;
  const bool is_cuda = ask(abi.get_device_type, tensor) == abi.cuda;
  return {const_cast<void*>(ask(abi.get_const_data_ptr, tensor)),
          is_empty ? DType::kFloat32 : floating_type(op, ask(abi.get_dtype, tensor)), shape,
          Dims(std::span(ask(abi.get_strides, tensor), rank)),
          is_cuda ? Device{DeviceType::kCuda, ask(abi.get_device_index, tensor)} : Device{}};
}

/// Contiguous, as PyTorch's own results are and as what is traced from them expects.
Owned new_tensor(std::string_view op, const Dims& shape, std::int32_t dtype, const Owned& like) {
  const Dims strides = core::row_major_strides(shape);
  Handle result = nullptr;
  abi.empty_strided(static_cast<std::int64_t>(shape.size()), shape.begin(), strides.begin(), dtype,
                    ask(abi.get_device_type, like), ask(abi.get_device_index, like), &result);
  if (result == nullptr) core::fail<MemoryError>(op, "out of memory for a result of shape ", shape);
  return Owned(result);
}

Owned new_result(std::string_view op, const Owned& like, const View& input, std::int32_t dtype) {
  Owned result = new_tensor(op, input.shape(), dtype, like);
  // A handle points to an at::Tensor, whose one member points to its TensorImpl.
  if (input.numel() * sizeof(double) >= kCachedResultBytes)
    move_to_cache(*reinterpret_cast<void**>(result.get()), view_on(op, result), input.data());
  return result;
}

/// Whether the kernels may be used on the tensor's device. If not, Python warns of it once.
bool has_passed_self_check(const Owned& x) {
  if (ask(abi.get_device_type, x) != abi.cuda) return true;
  const int device = ask(abi.get_device_index, x);
  const auto& checks = cuda::self_check(device);
  if (std::ranges::find(checks, "softmax", &cuda::FamilyCheck::family)->failure.empty())
    return true;
  const nb::gil_scoped_acquire acquired;
  nb::module_::import_("softlane.torch._arguments").attr("works_on_gpu")(device, "softmax");
  return false;
}

/// PyTorch's own kernels get those calls, and the ones with a bad dtype or dim, for which they
/// raise PyTorch's own errors.
OwnKernels pytorchs_kernels_for(const Owned& x, std::int64_t dim, bool is_log) {
  const std::int64_t rank = std::max<std::int64_t>(ask(abi.get_dim, x), 1);
  const bool is_floating = std::ranges::count(abi.dtypes, ask(abi.get_dtype, x)) > 0;
  if (is_floating && dim >= -rank && dim < rank && has_passed_self_check(x)) return {};
  return abi.own_kernels.at(ask(abi.get_device_type, x) == abi.cuda ? 1 : 0).at(is_log ? 1 : 0);
}

/// (Tensor self, int dim, bool half_to_float) -> Tensor
template <bool kIsLog>
void forward_kernel(std::uint64_t* stack, std::uint64_t /*inputs*/, std::uint64_t /*outputs*/) {
  constexpr std::string_view kOp = kIsLog ? "log_softmax" : "softmax";
  const Owned tensor = take(stack[0]);
  const auto dim = static_cast<std::int64_t>(stack[1]);
  const bool widens = (stack[2] & 0xffU) != 0;
  const std::int32_t dtype =
      widens ? abi.dtypes[static_cast<int>(DType::kFloat32)] : ask(abi.get_dtype, tensor);
  if (const auto own = pytorchs_kernels_for(tensor, dim, kIsLog).forward) {
    Owned result = new_tensor(kOp, 0, dtype, tensor);
    own(result.get(), tensor.get(), dim, widens);
    stack[0] = reinterpret_cast<std::uint64_t>(result.release());
    return;
  }
  const MutableView x = view_on(kOp, tensor);
  Owned result = new_result(kOp, tensor, x, dtype);
  (kIsLog ? ops::log_softmax : ops::softmax)(x, view_on(kOp, result), dim, context_for(x.device()));
  forward_calls.fetch_add(1, std::memory_order_relaxed);
  stack[0] = reinterpret_cast<std::uint64_t>(result.release());
}

/// (Tensor grad_output, Tensor output, int dim, ScalarType input_dtype) -> Tensor
template <bool kIsLog>
void backward_kernel(std::uint64_t* stack, std::uint64_t /*inputs*/, std::uint64_t /*outputs*/) {
  constexpr std::string_view kOp = kIsLog ? "log_softmax_backward" : "softmax_backward";
  const Owned upstream = take(stack[0]);
  const Owned saved = take(stack[1]);
  const auto dim = static_cast<std::int64_t>(stack[2]);
  const auto input_type = static_cast<std::int32_t>(stack[3]);
  // As in PyTorch, the input's dtype counts only where the forward pass has widened it.
  const bool narrows =
      ask(abi.get_dtype, upstream) == abi.dtypes[static_cast<int>(DType::kFloat32)] &&
      input_type == abi.dtypes[static_cast<int>(DType::kFloat16)];
  const std::int32_t dtype = narrows ? input_type : ask(abi.get_dtype, upstream);
  if (const auto own = pytorchs_kernels_for(upstream, dim, kIsLog).backward) {
    Owned result = new_tensor(kOp, 0, dtype, upstream);
    own(result.get(), upstream.get(), saved.get(), dim, static_cast<std::int8_t>(input_type));
    stack[0] = reinterpret_cast<std::uint64_t>(result.release());
    return;
  }
  const MutableView grad = view_on(kOp, upstream);
  const MutableView output = view_on(kOp, saved);
  Owned result = new_result(kOp, saved, output, dtype);
  (kIsLog ? ops::log_softmax_backward : ops::softmax_backward)(grad, output, view_on(kOp, result),
                                                               dim, context_for(output.device()));
  stack[0] = reinterpret_cast<std::uint64_t>(result.release());
}

/// Null if the kernel has run.
[[gnu::noinline]] const char* error_of(BoxedKernel kernel, std::uint64_t* stack) {
  thread_local std::string message;
  try {
    kernel(stack, 0, 0);
    return nullptr;
  } catch (const Error& error) {
    return (message = error.what()).c_str();
  }
}

/// Under Zig, softlane has a C++ runtime of its own, and neither it nor PyTorch's can handle the
/// other's exceptions. So PyTorch throws the error, through a frame that has nothing to clean up.
template <BoxedKernel kKernel>
void guarded(std::uint64_t* stack, std::uint64_t /*inputs*/, std::uint64_t /*outputs*/) {
  if (const char* const error = error_of(kKernel, stack))
    abi.check(false, "enable", "softlane", 0, error);
}

/// Registers the kernels for a dispatch key, until the capsule is dropped.
nb::capsule override_kernels(const char* key) {
  void* library = nullptr;
  Status status = abi.library_init_impl("aten", key, "softlane.torch", 0, &library);
  if (status != 0) core::fail<Error>("enable", "PyTorch refused a library for ", key);
  nb::capsule owner(library, [](void* own) noexcept { abi.delete_library(own); });
  status |= abi.library_impl(library, "_softmax", guarded<forward_kernel<false>>);
  status |= abi.library_impl(library, "_log_softmax", guarded<forward_kernel<true>>);
  status |= abi.library_impl(library, "_softmax_backward_data", guarded<backward_kernel<false>>);
  status |= abi.library_impl(library, "_log_softmax_backward_data", guarded<backward_kernel<true>>);
  if (status != 0) core::fail<Error>("enable", "PyTorch refused the kernels for ", key);
  return owner;
}

}  // namespace

void define_overrides(nb::module_& module) {
  module.def("torch_override", override_kernels);
  module.def("torch_forward_calls", [] { return forward_calls.load(); });
}

}  // namespace softlane::python::torch
