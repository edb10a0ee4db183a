// softlane's kernels in the place of PyTorch's own for softmax, log-softmax and their gradients.
//
// They sit below autograd and every transform, which therefore work as before, and they never
// enter Python.
#include <algorithm>
#include <atomic>
#include <memory>

#include "arrays/cpu/block_cache.h"
#include "core/layout.h"
#include "core/message.h"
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
Owned new_result(std::string_view op, const View& like, std::int32_t dtype) {
  const Dims& shape = like.shape();
  const Dims strides = core::row_major_strides(shape);
  const auto rank = static_cast<std::int64_t>(shape.size());
  const std::size_t bytes =
      like.numel() == 0 ? 0 : like.numel() * size_of(floating_type(op, dtype));
  const bool is_cuda = like.device().type == DeviceType::kCuda;
  Handle result = nullptr;
  if (is_cuda || bytes < kCachedResultBytes) {
    abi.empty_strided(rank, shape.begin(), strides.begin(), dtype, is_cuda ? abi.cuda : abi.cpu,
                      is_cuda ? like.device().index : -1, &result);
  } else {
    auto block = std::make_unique<arrays::ResultBlock>(op, bytes, like.data());
    const auto release = [](void* /*data*/, void* owner) {
      delete static_cast<arrays::ResultBlock*>(owner);
    };
    abi.from_blob(block->data(), rank, shape.begin(), strides.begin(), 0, dtype, abi.cpu, -1,
                  &result, abi.strided, nullptr, 0, release, block.get());
    if (result != nullptr) static_cast<void>(block.release());
  }
  if (result == nullptr)
    core::fail<MemoryError>(op, "out of memory for a result of ", bytes, " bytes");
  return Owned(result);
}

/// Lets PyTorch throw for a dim out of range, as no exception of softlane's becomes an IndexError.
std::int64_t checked_dim(std::uint64_t value, const View& x) {
  const auto dim = static_cast<std::int64_t>(value);
  const auto rank = static_cast<std::int64_t>(x.rank());
  return (dim < -rank || dim >= rank) && abi.wrap_dim != nullptr ? abi.wrap_dim(dim, rank, true)
                                                                 : dim;
}

/// (Tensor self, int dim, bool half_to_float) -> Tensor
template <bool kIsLog>
void forward_kernel(std::uint64_t* stack, std::uint64_t /*inputs*/, std::uint64_t /*outputs*/) {
  constexpr std::string_view kOp = kIsLog ? "log_softmax" : "softmax";
  const Owned tensor = take(stack[0]);
  const MutableView x = view_on(kOp, tensor);
  const bool widens = (stack[2] & 0xffU) != 0;
  const std::int64_t dim = checked_dim(stack[1], x);
  Owned result = new_result(
      kOp, x, widens ? abi.dtypes[static_cast<int>(DType::kFloat32)] : ask(abi.get_dtype, tensor));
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
  const MutableView grad = view_on(kOp, upstream);
  const MutableView output = view_on(kOp, saved);
  const std::int64_t dim = checked_dim(stack[2], output);
  // As in PyTorch, the input's dtype counts only where the forward pass has widened it.
  const auto input_type = static_cast<std::int32_t>(stack[3]);
  const bool narrows = grad.dtype() == DType::kFloat32 &&
                       input_type == abi.dtypes[static_cast<int>(DType::kFloat16)];
  Owned result = new_result(kOp, output, narrows ? input_type : ask(abi.get_dtype, upstream));
  (kIsLog ? ops::log_softmax_backward : ops::softmax_backward)(grad, output, view_on(kOp, result),
                                                               dim, context_for(output.device()));
  stack[0] = reinterpret_cast<std::uint64_t>(result.release());
}

/// Registers the kernels for a dispatch key, until the capsule is dropped.
nb::capsule override_kernels(const char* key) {
  void* library = nullptr;
  Status status = abi.library_init_impl("aten", key, "softlane.torch", 0, &library);
  if (status != 0) core::fail<Error>("enable", "PyTorch refused a library for ", key);
  nb::capsule owner(library, [](void* own) noexcept { abi.delete_library(own); });
  status |= abi.library_impl(library, "_softmax", forward_kernel<false>);
  status |= abi.library_impl(library, "_log_softmax", forward_kernel<true>);
  status |= abi.library_impl(library, "_softmax_backward_data", backward_kernel<false>);
  status |= abi.library_impl(library, "_log_softmax_backward_data", backward_kernel<true>);
  if (status != 0) core::fail<Error>("enable", "PyTorch refused the kernels for ", key);
  return owner;
}

}  // namespace

void define_overrides(nb::module_& module) {
  module.def("torch_override", override_kernels);
  module.def("torch_forward_calls", [] { return forward_calls.load(); });
}

}  // namespace softlane::python::torch
