// Tensors to and from other libraries, by DLPack.
#include <nanobind/stl/string_view.h>

#include "arguments.h"
#include "array.h"
#include "cuda/devices.h"
#include "tensor/state.h"
#include "tensor_arguments.h"

namespace softlane::python {
namespace {

using core::fail;

/// `capsule_for()` gives the array's capsule, and is called with the array's device current.
Tensor import_tensor(std::string_view op, nb::handle capsule_for, int gpu, bool is_read_only) {
  std::optional<cuda::DeviceScope> scope;
  if (gpu >= 0) {
    cuda::check_device(op, "the array is on", gpu);
    scope.emplace(gpu);
    cuda::release_pending(gpu);
  }
  const nb::object capsule = capsule_for();
  nb::ndarray<nb::ro> array;
  if (nb::ndarray<> writable; nb::try_cast(capsule, writable, false)) {
    array = nb::ndarray<nb::ro>(writable);
  } else if (nb::try_cast(capsule, array, false)) {
    is_read_only = true;
  } else {
    fail<TypeError>(op, "the array could not be read by DLPack");
  }
  const std::optional<MutableView> view = view_of(op, "the array", array, Role::kTensor);
  if (!view)
    fail<TypeError>(op,
                    "the array's dtype must be float16, bfloat16, float32, float64, int64 or bool");
  const auto release = [array, gpu](void* /*unused*/) {
    // Its library knows nothing of the work that is still queued here.
    if (gpu >= 0) cuda::release_later(gpu, std::make_shared<nb::ndarray<nb::ro>>(array));
  };
  Tensor result = from_view(*view, std::shared_ptr<void>(nullptr, release));
  result.state().storage->is_read_only = is_read_only;
  return result;
}

/// `stream` is the consumer's, 0 for the default one, or -1 for one that is not known.
nb::object export_tensor(const Tensor& x, std::intptr_t stream) {
  struct Loan {
    Tensor tensor;
    bool is_used_elsewhere;
  };
  const Device device = x.device();
  const bool is_used_elsewhere = device.type == DeviceType::kCuda && stream != 0;
  if (is_used_elsewhere) cuda::release_pending(device.index);
  if (is_used_elsewhere && stream != -1) {
    cuda::runtime().order(
        {device.index},
        {device.index, reinterpret_cast<void*>(stream)});  // NOLINT(performance-no-int-to-ptr)
  }
  const nb::capsule owner(new Loan{x.detach(), is_used_elsewhere}, [](void* pointer) noexcept {
    std::unique_ptr<Loan> loan(static_cast<Loan*>(pointer));
    const int gpu = loan->tensor.device().index;
    if (loan->is_used_elsewhere) cuda::release_later(gpu, std::move(loan));
  });
  return export_view(x.data(), owner, x.state().storage->is_read_only);
}

}  // namespace

void define_tensor_exchange(nb::module_& module) {
  module.def("import_tensor", import_tensor);
  module.def("export_tensor", export_tensor);
  // NumPy has no bfloat16 that DLPack knows, so that travels as float16.
  module.def("swap_half_type", [](const Tensor& x) {
    const DType other = x.dtype() == DType::kFloat16 ? DType::kBFloat16 : DType::kFloat16;
    return detail::make_tensor(x.state().storage, size_of(x.dtype()) == 2 ? other : x.dtype(),
                               x.state().geometry);
  });
  module.def("address_of",
             [](const Tensor& x) { return reinterpret_cast<std::uintptr_t>(x.data().data()); });
  module.def("data_of", detail::data_of);
  define(
      module, "set_data", +[](const Tensor& x, nb::handle values) {
        detail::set_data(x, read_tensor("data", "the value", values));
      });
  module.def("note_change", [](const Tensor& x) { ++x.state().storage->version; });
}

}  // namespace softlane::python
