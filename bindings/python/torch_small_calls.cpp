// The commonest calls of softlane.torch on the CPU, where checking and allocating in Python would
// take longer than PyTorch's whole op.
//
// Each function returns None for whatever it is not sure of, and the general route then takes the
// call. A forward pass returns True if it has a gradient: see softlane/torch/_small.py.
#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "arguments.h"
#include "core/layout.h"
#include "cpu/row_values.h"
#include "torch_tensors.h"

namespace softlane::python::torch {
namespace {

using nb::handle;

/// PyTorch's objects, from softlane/torch/_compat.py.
struct Names {
  std::array<nb::object, 2> plain_types;
  /// Functions that return whether something traces, transforms or counts calls.
  std::vector<nb::object> watchers;
  nb::object is_grad_enabled;
  nb::object is_autocast_enabled;
  nb::object is_neg;
  nb::object get_requires_grad;
};

/// Never destroyed, as Python ends first.
const Names* names = nullptr;

bool is_true(const nb::object& value) { return static_cast<bool>(nb::bool_(value)); }

bool is_watched() {
  return std::ranges::any_of(names->watchers, [](handle watcher) { return is_true(watcher()); });
}

bool learns(handle tensor) {
  return is_true(names->get_requires_grad(tensor)) && is_true(names->is_grad_enabled());
}

/// The view of an ordinary tensor on the CPU that has elements.
std::optional<MutableView> plain_view(handle tensor) {
  const auto is_its_type = [&](handle type) { return type.is(tensor.type()); };
  if (!std::ranges::any_of(names->plain_types, is_its_type)) return {};
  nb::dlpack::dltensor found;
  if (abi.exchange->borrow(tensor.ptr(), &found) != 0) {
    PyErr_Clear();
    return {};
  }
  const bool is_plain = found.device.device_type == nb::device::cpu::value &&
                        found.data != nullptr && found.ndim < static_cast<int>(kMaxRank) &&
                        std::count(found.shape, found.shape + found.ndim, 0) == 0;
  if (!is_plain || is_true(names->is_neg(tensor))) return {};
  return view_of("softlane.torch", "a tensor", found, Role::kTensor);
}

/// The same for logits whose gradient is too small for softlane's cache, if nothing watches.
std::optional<MutableView> small_logits(handle tensor) {
  std::optional<MutableView> x =
      abi.to_python == nullptr || is_watched() ? std::nullopt : plain_view(tensor);
  if (x && (x->rank() == 0 || !is_floating(x->dtype()) ||
            x->numel() * size_of(x->dtype()) >= kCachedResultBytes)) {
    x.reset();
  }
  return x;
}

/// A gradient that nothing will differentiate.
std::optional<MutableView> plain_gradient(handle tensor) {
  return is_true(names->is_grad_enabled()) ? std::nullopt : plain_view(tensor);
}

/// An int that is not too large for any of its uses.
std::optional<std::int64_t> plain_integer(handle value) {
  std::int64_t number = 0;
  if (!PyLong_CheckExact(value.ptr()) || !nb::try_cast(value, number)) return {};
  return number;
}

std::optional<std::int64_t> plain_dim(handle value, const View& x) {
  const auto rank = static_cast<std::int64_t>(x.rank());
  const std::optional<std::int64_t> dim = plain_integer(value);
  if (!dim || *dim < -rank || *dim >= rank) return {};
  return *dim < 0 ? *dim + rank : *dim;
}

/// A new tensor on the CPU, which has not passed through the dispatcher.
struct Result {
  Result(DType dtype, const Dims& shape, const Dims& strides)
      : tensor(allocate(dtype, shape, strides)), view(borrow(tensor)) {}

  Result(DType dtype, const Dims& shape) : Result(dtype, shape, core::row_major_strides(shape)) {}

  /// As `empty_like` makes it.
  explicit Result(const View& like) : Result(like.dtype(), like.shape(), strides_for(like)) {}

  nb::object tensor;
  MutableView view;

 private:
  static nb::object allocate(DType dtype, const Dims& shape, const Dims& strides) {
    Handle handle = nullptr;
    abi.empty_strided(static_cast<std::int64_t>(shape.size()), shape.begin(), strides.begin(),
                      abi.dtypes.at(static_cast<int>(dtype)), abi.cpu, -1, &handle);
    if (handle == nullptr) throw std::bad_alloc();
    void* object = nullptr;
    abi.to_python(handle, nullptr, &object);
    abi.delete_tensor(handle);
    if (object == nullptr) throw std::bad_alloc();
    return nb::steal(static_cast<PyObject*>(object));
  }

  static Dims strides_for(const View& like) {
    const Dims dense = core::strides_like(like);
    for (std::size_t d = 0; d < like.rank(); ++d) {
      if (like.shape()[d] > 1 && like.strides()[d] != dense[d]) return dense;
    }
    return like.strides();
  }
};

Dims without(const View& x, std::int64_t dim, bool keepdim = false) {
  Dims shape;
  for (std::int64_t d = 0; d < std::ssize(x.shape()); ++d) {
    if (d != dim || keepdim) shape.push_back(d != dim ? x.shape()[d] : 1);
  }
  return shape;
}

nb::object softmax_of(const View& x, std::int64_t dim, bool is_log) {
  const Result out(x);
  run_with_torch(x, [&](const Context& context) {
    (is_log ? ops::log_softmax : ops::softmax)(x, out.view, dim, context);
  });
  return out.tensor;
}

nb::object small_softmax(handle input, handle dim, bool is_log) {
  const std::optional<MutableView> x = small_logits(input);
  const std::optional<std::int64_t> classes = x ? plain_dim(dim, *x) : std::nullopt;
  if (!classes) return nb::none();
  return learns(input) ? nb::bool_(true) : softmax_of(*x, *classes, is_log);
}

nb::object small_softmax_backward(handle grad, handle output, std::int64_t dim, bool is_log) {
  const std::optional<MutableView> saved = small_logits(output);
  const std::optional<MutableView> upstream = plain_gradient(grad);
  if (!saved || !upstream) return nb::none();
  const Result out(*saved);
  run_with_torch(*saved, [&](const Context& context) {
    (is_log ? ops::log_softmax_backward : ops::softmax_backward)(*upstream, *saved, out.view, dim,
                                                                 context);
  });
  return out.tensor;
}

nb::object small_logsumexp(handle input, handle dim, handle keepdim) {
  const std::optional<MutableView> x = small_logits(input);
  const std::optional<std::int64_t> classes = x ? plain_dim(dim, *x) : std::nullopt;
  if (!classes || !PyBool_Check(keepdim.ptr())) return nb::none();
  if (learns(input)) return nb::bool_(true);
  const Result out(x->dtype(), without(*x, *classes, keepdim.is(Py_True)));
  run_with_torch(*x,
                 [&](const Context& context) { ops::logsumexp(*x, out.view, *classes, context); });
  return out.tensor;
}

/// Returns the softmax, which the gradient is still to be multiplied by, unless a row is all -inf.
nb::object small_logsumexp_backward(handle grad, handle input, handle output, std::int64_t dim) {
  const std::optional<MutableView> x = small_logits(input);
  const std::optional<MutableView> saved = plain_view(output);
  if (!x || !saved || !plain_gradient(grad)) return nb::none();
  core::Line rows;
  core::flatten(*saved, rows);
  std::vector<double> values(saved->numel());
  cpu::read_doubles(rows, 0, static_cast<int>(values.size()), values.data());
  if (std::ranges::count(values, -std::numeric_limits<double>::infinity()) > 0) return nb::none();
  return softmax_of(*x, dim, false);
}

/// The arguments of PyTorch's loss operator.
class SmallLoss {
 public:
  SmallLoss(const View& x, const View& target) : x_(x), target_(target) {}

  /// Returns whether PyTorch would not refuse them, and would give the loss the logits' dtype.
  bool read(handle target, handle weight, const nb::tuple& options) {
    return read_options(options) && read_weight(weight) && fits(target);
  }

  /// With the statistics that the backward pass needs, or alone.
  nb::object forward(bool with_statistics) const {
    Dims batch = without(x_, dim());
    const Result loss(x_.dtype(), options_.reduction == ops::Reduction::kNone ? batch : Dims());
    batch.push_back(2);
    std::optional<Result> statistics;
    if (with_statistics) {
      statistics.emplace(x_.dtype() == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32, batch);
    }
    const ops::LossResults results{.loss = &loss.view,
                                   .statistics = statistics ? &statistics->view : nullptr};
    run_with_torch(x_, [&](const Context& context) {
      ops::loss_forward(x_, target_, results, options_, {}, context);
    });
    return statistics ? nb::make_tuple(loss.tensor, statistics->tensor) : loss.tensor;
  }

  nb::object backward(const View& statistics, const View& upstream) const {
    const Result out(x_);
    run_with_torch(x_, [&](const Context& context) {
      ops::loss_backward(x_, target_, {statistics, nullptr}, {.loss = &upstream}, out.view,
                         options_, context);
    });
    return out.tensor;
  }

 private:
  std::int64_t dim() const { return x_.rank() > 1 ? 1 : 0; }

  /// The reduction as a number, the ignored index and the smoothing.
  bool read_options(const nb::tuple& given) {
    using enum ops::Reduction;
    const std::int64_t reduction = plain_integer(given[0]).value_or(-1);
    const std::optional<std::int64_t> ignore_index = plain_integer(given[1]);
    const handle smoothing = given[2];
    if (reduction < 0 || reduction > 2 || !ignore_index || !PyFloat_CheckExact(smoothing.ptr())) {
      return false;
    }
    options_.reduction = std::array{kNone, kMean, kSum}.at(reduction);
    options_.ignore_index = *ignore_index;
    options_.label_smoothing = nb::cast<double>(smoothing);
    return options_.label_smoothing >= 0 && options_.label_smoothing <= 1;
  }

  bool read_weight(handle weight) {
    if (weight.is_none()) return true;
    options_.weight = plain_view(weight);
    return options_.weight && options_.weight->dtype() == x_.dtype() &&
           options_.weight->shape() == Dims(x_.shape()[dim()]) &&
           !is_true(names->get_requires_grad(weight));
  }

  bool fits(handle target) const {
    if (target_.dtype() == DType::kInt64) return target_.shape() == without(x_, dim());
    return target_.dtype() == x_.dtype() && target_.shape() == x_.shape() &&
           options_.ignore_index < 0 && !learns(target);
  }

  const View& x_;
  const View& target_;
  ops::LossOptions options_;
};

nb::object small_loss(handle input, handle target, handle weight, const nb::tuple& options,
                      bool with_statistics) {
  const std::optional<MutableView> x = small_logits(input);
  const std::optional<MutableView> labels = x ? plain_view(target) : std::nullopt;
  if (!x || !labels) return nb::none();
  SmallLoss loss(*x, *labels);
  if (!loss.read(target, weight, options) ||
      (size_of(x->dtype()) == 2 && is_true(names->is_autocast_enabled()))) {
    return nb::none();
  }
  return learns(input) ? nb::bool_(true) : loss.forward(with_statistics);
}

nb::object small_loss_backward(handle grad, handle input, handle target, handle weight,
                               handle statistics, const nb::tuple& options) {
  const std::optional<MutableView> x = small_logits(input);
  const std::optional<MutableView> labels = plain_view(target);
  const std::optional<MutableView> saved = plain_view(statistics);
  const std::optional<MutableView> upstream = plain_gradient(grad);
  if (!x || !labels || !saved || !upstream) return nb::none();
  SmallLoss loss(*x, *labels);
  return loss.read(target, weight, options) ? loss.backward(*saved, *upstream) : nb::none();
}

}  // namespace

void define_small_calls(nb::module_& module) {
  module.def("torch_set_names", [](const nb::kwargs& given) {
    const auto own = [&]<class T>(const char* name, T& to) { to = nb::cast<T>(given[name]); };
    auto all = std::make_unique<Names>();
    own("plain_types", all->plain_types);
    own("watchers", all->watchers);
    own("is_grad_enabled", all->is_grad_enabled);
    own("is_autocast_enabled", all->is_autocast_enabled);
    own("is_neg", all->is_neg);
    own("get_requires_grad", all->get_requires_grad);
    names = all.release();
  });
  define(module, "torch_small_softmax", small_softmax);
  define(module, "torch_small_softmax_backward", small_softmax_backward);
  define(module, "torch_small_logsumexp", small_logsumexp);
  define(module, "torch_small_logsumexp_backward", small_logsumexp_backward);
  define(module, "torch_small_loss", small_loss);
  define(module, "torch_small_loss_backward", small_loss_backward);
}

}  // namespace softlane::python::torch
