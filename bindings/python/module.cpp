// softlane._native: its errors and settings, and the parts that the other files define.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include "arguments.h"
#include "array.h"
#include "cpu/block_cache.h"
#include "cuda/devices.h"
#include "cuda/memory.h"
#include "tensor_arguments.h"
#include "torch_abi.h"

namespace softlane::python {
namespace {

using nb::handle;

void translate_error(const std::exception_ptr& error, void* /*payload*/) {
  try {
    std::rethrow_exception(error);
  } catch (const IndexError& e) {
    PyErr_SetString(PyExc_IndexError, e.what());
  } catch (const ShapeError& e) {
    PyErr_SetString(kind("ShapeError").ptr(), e.what());
  } catch (const DTypeError& e) {
    PyErr_SetString(kind("DTypeError").ptr(), e.what());
  } catch (const ValueError& e) {
    PyErr_SetString(PyExc_ValueError, e.what());
  } catch (const TypeError& e) {
    PyErr_SetString(PyExc_TypeError, e.what());
  } catch (const MemoryError& e) {
    PyErr_SetString(PyExc_MemoryError, e.what());
  }
}

void define_cuda(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> waits;
  module.def("cuda_status", cuda::status);
  module.def("cuda_device_count", cuda::device_count);
  module.def("cuda_current_device", cuda::current_device);
  module.def("cuda_self_check", [](int device) {
    {
      const nb::gil_scoped_release released;
      cuda::self_check(device);
    }
    nb::dict failures;
    for (const auto& [family, failure] : cuda::self_check(device)) {
      failures[nb::cast(family)] =
          failure.empty() ? nb::none() : nb::object(nb::str(failure.c_str()));
    }
    return failures;
  });
  cuda::set_capture_probe([](int device) {
    const nb::gil_scoped_acquire acquired;
    return nb::cast<bool>(interop().attr("is_capturing")(device));
  });
  module.def("cuda_stream_is_capturing", [](int device, std::uintptr_t stream) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return cuda::runtime().is_capturing({device, reinterpret_cast<void*>(stream)});
  });
  module.def("cuda_synchronize", cuda::synchronize, waits);
  module.def("cuda_check_errors", cuda::check_errors, waits);
  module.def("cuda_empty_cache", cuda::empty_cache, waits);
  module.def("cuda_memory_allocated", cuda::memory_allocated);
  module.def("cuda_memory_reserved", cuda::memory_reserved);
}

void define_module(nb::module_& module) {
  import_numpy();
  nb::register_exception_translator(translate_error);

  define_array_functions(module);
  define_capsules(module);
  define_distillation_functions(module);
  define_head_functions(module);
  define_sampling_functions(module);
  define_decoding_head(module);

  define(
      module, "set_num_threads", +[](handle count) -> nb::object {
        const std::int64_t value = read_integer("set_num_threads", "the count", count);
        set_num_threads(static_cast<int>(std::clamp<std::int64_t>(value, INT_MIN, INT_MAX)));
        return nb::none();
      });
  module.def("get_num_threads", get_num_threads);
  module.def("isa", isa);
  module.def("version", version);
  module.def("empty_cache", cpu::empty_cache);
  module.def("cache_limit", cpu::cache_limit);
  define_cuda(module);
  define_tensor(module);
  define_tensor_functions(module);
  define_tensor_exchange(module);
  torch::define_calls(module);
  torch::define_small_calls(module);
  torch::define_heads(module);
  torch::define_overrides(module);
  // Tensors that a program still holds when it ends are no leak worth a report.
  nb::set_leak_warnings(false);
  module.attr("compiler") = SOFTLANE_COMPILER;
  module.attr("has_openmp") = SOFTLANE_HAS_OPENMP != 0;
}

}  // namespace
}  // namespace softlane::python

NB_MODULE(_native, module) { softlane::python::define_module(module); }
