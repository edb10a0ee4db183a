// softlane._native: the ops on Python arrays. The typed, documented signatures are in
// softlane/_functions.py, which passes every argument by position.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <optional>

#include "arguments.h"
#include "array.h"
#include "arrays/cpu/block_cache.h"
#include "core/message.h"
#include "ops/checks.h"
#include "ops/cross_entropy.h"
#include "tensor_arguments.h"
#include "torch_abi.h"

namespace softlane::python {
namespace {

using nb::handle;

Dims read_class_dims(std::string_view op, handle dim, handle axis) {
  return read_dims(op, axis.is_none() ? dim : dim_or_axis(op, dim, axis, nb::int_(-1)));
}

/// The caller's `out`, or a new array shaped as `like`.
Array output_for(Call& call, const Array& like, DType dtype, handle out) {
  if (out.is_none()) return {call, like, dtype, like.view().shape()};
  return {call, "out", out, Role::kOut};
}

template <auto kForward>
nb::object forward(std::string_view op, handle x, handle dim, handle axis, handle dtype,
                   handle out) {
  Call call(op);
  const Array input(call, "x", x);
  const Dims dims = read_class_dims(op, dim, axis);
  const DType wanted = read_dtype(op, dtype, input.view().dtype());
  Array output = output_for(call, input, wanted, out);
  if (!dtype.is_none() && output.view().dtype() != wanted) {
    core::fail<TypeError>(op, "out has dtype ", output.view().dtype(), ", but must have dtype ",
                          wanted, ", which was asked for");
  }
  call.run(input.view(),
           [&](const Context& context) { kForward(input.view(), output.view(), dims, context); });
  return output.result();
}

template <auto kBackward>
nb::object backward(std::string_view op, handle grad, handle output, handle dim, handle axis,
                    handle out) {
  Call call(op);
  const Array upstream(call, "grad", grad);
  const Array saved(call, "output", output);
  const Dims dims = read_class_dims(op, dim, axis);
  Array result = output_for(call, saved, saved.view().dtype(), out);
  call.run(saved.view(), [&](const Context& context) {
    kBackward(upstream.view(), saved.view(), result.view(), dims, context);
  });
  return result.result();
}

nb::object logsumexp(handle x, handle dim, handle axis, bool keepdim) {
  constexpr std::string_view kOp = "logsumexp";
  Call call(kOp);
  const Array input(call, "x", x);
  const Dims dims = read_class_dims(kOp, dim, axis);
  const core::DimSet reduced = ops::check_dims(kOp, dims, {"x", &input.view()});
  Array output(call, input, input.view().dtype(),
               ops::reduced_shape(input.view().shape(), reduced, keepdim));
  call.run(input.view(), [&](const Context& context) {
    ops::logsumexp(input.view(), output.view(), dims, context);
  });
  return output.reduced_result();
}

/// Borrows an argument that may be None into `array`, and returns its view.
std::optional<View> borrow_optional(Call& call, std::string_view name, handle object,
                                    std::optional<Array>& array) {
  if (object.is_none()) return std::nullopt;
  return array.emplace(call, name, object).view();
}

nb::object cross_entropy(bool with_grad, handle logits, handle target, handle weight,
                         handle ignore_index, handle reduction, handle label_smoothing,
                         handle sample_weight, handle dim, handle axis, handle dtype,
                         handle grad_output, handle out) {
  const std::string_view op = with_grad ? "cross_entropy_with_grad" : "cross_entropy";
  Call call(op);
  const Array input(call, "logits", logits);
  const Array labels(call, "target", target, Role::kTarget);
  std::optional<Array> class_weights;
  std::optional<Array> sample_weights;
  std::optional<Array> upstream;
  const handle class_dim = dim_or_axis(op, dim, axis, nb::none());
  const ops::LossOptions options{
      .weight = borrow_optional(call, "weight", weight, class_weights),
      .ignore_index = read_integer(op, "ignore_index", ignore_index),
      .reduction = read_reduction(op, reduction),
      .label_smoothing = read_number(op, "label_smoothing", label_smoothing),
      .sample_weight = borrow_optional(call, "sample_weight", sample_weight, sample_weights),
      .dim = class_dim.is_none() ? std::nullopt : std::optional(read_dim(op, class_dim))};
  if (!grad_output.is_none()) upstream.emplace(call, "grad_output", grad_output);

  const DType own = input.view().dtype();
  Array loss(call, input, read_dtype(op, dtype, own), ops::loss_shape(op, input.view(), options));
  ops::LossCall arguments{.op = op,
                          .logits = input.view(),
                          .target = labels.view(),
                          .options = options,
                          .loss = &loss.view(),
                          .grad_output = upstream ? &upstream->view() : nullptr,
                          .names = {.grad = "out"}};
  if (!with_grad) {
    call.run(input.view(), [&](const Context& context) { ops::run(arguments, context); });
    return loss.reduced_result();
  }
  Array grad = output_for(call, input, own, out);
  arguments.grad = &grad.view();
  call.run(input.view(), [&](const Context& context) { ops::run(arguments, context); });
  return nb::make_tuple(loss.reduced_result(), grad.result());
}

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
  module.def("cuda_synchronize", cuda::synchronize, waits);
  module.def("cuda_check_errors", cuda::check_errors, waits);
  module.def("cuda_empty_cache", cuda::empty_cache, waits);
  module.def("cuda_memory_allocated", cuda::memory_allocated);
  module.def("cuda_memory_reserved", cuda::memory_reserved);
}

void define_module(nb::module_& module) {
  import_numpy();
  nb::register_exception_translator(translate_error);

  define(
      module, "softmax", +[](handle x, handle dim, handle axis, handle dtype, handle out) {
        return forward<ops::softmax>("softmax", x, dim, axis, dtype, out);
      });
  define(
      module, "log_softmax", +[](handle x, handle dim, handle axis, handle dtype, handle out) {
        return forward<ops::log_softmax>("log_softmax", x, dim, axis, dtype, out);
      });
  define(
      module, "softmax_backward",
      +[](handle grad, handle output, handle dim, handle axis, handle out) {
        return backward<ops::softmax_backward>("softmax_backward", grad, output, dim, axis, out);
      });
  define(
      module, "log_softmax_backward",
      +[](handle grad, handle output, handle dim, handle axis, handle out) {
        return backward<ops::log_softmax_backward>("log_softmax_backward", grad, output, dim, axis,
                                                   out);
      });
  define(module, "logsumexp", logsumexp);
  define(module, "cross_entropy", cross_entropy);

  define(
      module, "set_num_threads", +[](handle count) -> nb::object {
        const std::int64_t value = read_integer("set_num_threads", "the count", count);
        set_num_threads(static_cast<int>(std::clamp<std::int64_t>(value, INT_MIN, INT_MAX)));
        return nb::none();
      });
  module.def("get_num_threads", get_num_threads);
  module.def("isa", isa);
  module.def("version", version);
  module.def("empty_cache", arrays::empty_cache);
  module.def("cache_limit", arrays::cache_limit);
  define_cuda(module);
  define_tensor(module);
  define_tensor_functions(module);
  define_tensor_exchange(module);
  torch::define_calls(module);
  torch::define_overrides(module);
  // Tensors that a program still holds when it ends are no leak worth a report.
  nb::set_leak_warnings(false);
  module.attr("compiler") = SOFTLANE_COMPILER;
  module.attr("has_openmp") = SOFTLANE_HAS_OPENMP != 0;
}

}  // namespace
}  // namespace softlane::python

NB_MODULE(_native, module) { softlane::python::define_module(module); }
