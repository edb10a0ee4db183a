// The ops on PyTorch's tensors, for softlane/torch/_kernels.py, which has allocated the results.
#include "arguments.h"
#include "array.h"
#include "core/layout.h"
#include "core/message.h"
#include "ops/checks.h"
#include "ops/cross_entropy.h"
#include "ops/softmax.h"
#include "torch_abi.h"

namespace softlane::python::torch {
namespace {

using nb::handle;

MutableView borrow(handle tensor) {
  nb::dlpack::dltensor found;
  if (abi.exchange->borrow(tensor.ptr(), &found) != 0) throw nb::python_error();
  std::optional<MutableView> view = view_of("softlane.torch", "a tensor", found, Role::kTensor);
  if (!view)
    core::fail<TypeError>("softlane.torch", "a tensor has a dtype that softlane does not take");
  return *view;
}

std::optional<MutableView> borrow_optional(handle tensor) {
  return tensor.is_none() ? std::nullopt : std::optional(borrow(tensor));
}

template <class F>
nb::object run_with_torch(const View& lead, F&& work) {
  const Context context = context_for(lead.device());
  std::optional<nb::gil_scoped_release> release;
  if (lead.numel() >= kReleaseGilFrom) release.emplace();
  work(context);
  release.reset();
  return nb::none();
}

template <auto kOp>
nb::object one_input(handle x, handle out, handle dim) {
  const MutableView input = borrow(x);
  const MutableView output = borrow(out);
  const Dims dims = read_dims("softlane.torch", dim);
  return run_with_torch(input, [&](const Context& context) { kOp(input, output, dims, context); });
}

template <auto kOp>
nb::object two_inputs(handle grad, handle saved, handle out, handle dim) {
  const MutableView upstream = borrow(grad);
  const MutableView forward = borrow(saved);
  const MutableView output = borrow(out);
  const Dims dims = read_dims("softlane.torch", dim);
  return run_with_torch(
      forward, [&](const Context& context) { kOp(upstream, forward, output, dims, context); });
}

nb::object masked_softmax(handle x, handle out, std::int64_t dim, double scale, handle mask,
                          bool causal) {
  const MutableView input = borrow(x);
  const MutableView output = borrow(out);
  const std::optional<MutableView> hidden = borrow_optional(mask);
  return run_with_torch(input, [&](const Context& context) {
    ops::masked_softmax(input, output, dim, {scale, ops::or_null(hidden), causal}, context);
  });
}

nb::object scaled_softmax_backward(handle grad, handle saved, handle out, std::int64_t dim,
                                   double scale) {
  const MutableView upstream = borrow(grad);
  const MutableView forward = borrow(saved);
  const MutableView output = borrow(out);
  return run_with_torch(forward, [&](const Context& context) {
    ops::scaled_softmax_backward(upstream, forward, output, dim, scale, context);
  });
}

/// From None, or from softlane.torch._kernels.Extras.
ops::LossExtras read_extras(handle extras) {
  if (extras.is_none()) return {};
  const auto number = [&](int i) { return nb::cast<double>(extras[i]); };
  const auto all_classes = nb::cast<std::int64_t>(extras[4]);
  return {{1 / number(2), number(0)},
          number(1),
          nb::cast<std::int64_t>(extras[3]),
          all_classes > 0 ? std::optional(all_classes) : std::nullopt,
          nb::cast<bool>(extras[5])};
}

/// The forward pass if there is a `loss`, and the backward pass if there is a `grad`.
nb::object loss_pass(handle logits, handle target, handle weight, std::int64_t ignore_index,
                     handle reduction, double smoothing, handle statistics, handle loss,
                     handle grad_output, handle grad, handle extras) {
  constexpr std::string_view kOp = "cross_entropy";
  const MutableView input = borrow(logits);
  const MutableView labels = borrow(target);
  const ops::LossOptions options{borrow_optional(weight), ignore_index,
                                 read_reduction(kOp, reduction), smoothing};
  const std::array views = {borrow_optional(loss), borrow_optional(grad),
                            borrow_optional(grad_output), borrow_optional(statistics)};
  const auto given = [&](int i) { return ops::or_null(views[i]); };
  const ops::LossCall call{kOp,      input,    labels, options, given(0),           given(1),
                           given(2), given(3), {},     {},      read_extras(extras)};
  return run_with_torch(input, [&](const Context& context) { ops::run(call, context); });
}

/// Whether these are a matrix of logits that is not empty, and an int64 label for each row.
bool are_rows_and_labels(handle logits, handle labels) {
  nb::dlpack::dltensor x;
  nb::dlpack::dltensor y;
  if (abi.exchange->borrow(logits.ptr(), &x) != 0 || abi.exchange->borrow(labels.ptr(), &y) != 0) {
    PyErr_Clear();
    return false;
  }
  const bool is_floating = x.dtype.code == nb::dtype<float>().code ||
                           x.dtype.code == static_cast<int>(nb::dlpack::dtype_code::Bfloat);
  return is_floating && y.dtype == nb::dtype<std::int64_t>() && x.ndim == 2 && y.ndim == 1 &&
         x.shape[0] == y.shape[0] && x.shape[0] > 0 && x.shape[1] > 0;
}

/// A DLPack array from the cache of blocks, with the shape of `like` and its order of dims.
nb::object cached_like(handle like, handle dtype) {
  const MutableView input = borrow(like);
  const DType wanted = read_dtype("softlane.torch", dtype, input.dtype());
  const auto [owner, data] =
      cached_memory("softlane.torch", input.numel() * size_of(wanted), input.data());
  return export_view({data, wanted, input.shape(), core::strides_like(input)}, owner);
}

}  // namespace

void define_calls(nb::module_& module) {
  module.def("torch_connect", connect);
  module.attr("torch_cached_result_bytes") = kCachedResultBytes;
  module.def("torch_are_rows_and_labels", are_rows_and_labels);
  define(module, "torch_cached_like", cached_like);
  define(module, "torch_softmax", one_input<ops::softmax>);
  define(module, "torch_log_softmax", one_input<ops::log_softmax>);
  define(module, "torch_logsumexp", one_input<ops::logsumexp>);
  define(module, "torch_softmax_backward", two_inputs<ops::softmax_backward>);
  define(module, "torch_log_softmax_backward", two_inputs<ops::log_softmax_backward>);
  define(module, "torch_masked_softmax", masked_softmax);
  define(module, "torch_scaled_softmax_backward", scaled_softmax_backward);
  define(module, "torch_loss_pass", loss_pass);
}

}  // namespace softlane::python::torch
