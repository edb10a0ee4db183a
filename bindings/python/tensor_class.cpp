// The class softlane.Tensor. softlane/_tensor adds the methods that only call others.
#include <nanobind/stl/string.h>

#include "arguments.h"
#include "tensor/graph.h"
#include "tensor_arguments.h"

namespace softlane::python {
namespace {

using nb::handle;
using namespace nb::literals;
using Class = nb::class_<Tensor>;

nb::object not_implemented() { return nb::borrow(Py_NotImplemented); }

/// The same Python object for the same tensor, as `x.to(x.device) is x`.
nb::object same_or(handle self, const Tensor& result) {
  return result.is(nb::cast<const Tensor&>(self)) ? nb::borrow(self) : to_python(result);
}

template <class T>
nb::object nested_list(const std::vector<T>& values, const Dims& shape, std::size_t dim,
                       std::size_t& next) {
  if (dim == shape.size()) return nb::cast(static_cast<T>(values[next++]));
  nb::list list;
  for (std::int64_t i = 0; i < shape[dim]; ++i)
    list.append(nested_list(values, shape, dim + 1, next));
  return list;
}

nb::object to_list(const Tensor& x, const Dims& shape) {
  std::size_t next = 0;
  if (is_floating(x.dtype())) return nested_list(x.to_vector<double>(), shape, 0, next);
  if (x.dtype() == DType::kBool) return nested_list(x.to_vector<bool>(), shape, 0, next);
  return nested_list(x.to_vector<std::int64_t>(), shape, 0, next);
}

void define_attributes(Class& tensor) {
  tensor.def_prop_ro("shape", [](const Tensor& x) { return kind("Size")(to_python(x.shape())); })
      .def_prop_ro("dtype", [](const Tensor& x) { return to_python(x.dtype()); })
      .def_prop_ro("device", [](const Tensor& x) { return to_python(x.device()); })
      .def_prop_ro("ndim", &Tensor::ndim)
      .def("dim", &Tensor::ndim)
      .def("numel", &Tensor::numel)
      .def("is_contiguous", &Tensor::is_contiguous)
      .def(
          "size",
          [](const Tensor& x, handle dim) {
            return dim.is_none() ? kind("Size")(to_python(x.shape()))
                                 : nb::cast(x.size(read_dim("size", dim)));
          },
          "dim"_a = nb::none())
      .def(
          "stride",
          [](const Tensor& x, handle dim) {
            return dim.is_none() ? nb::object(to_python(x.strides()))
                                 : nb::cast(x.stride(read_dim("stride", dim)));
          },
          "dim"_a = nb::none())
      .def("__repr__", [](const Tensor& x) { return to_string(x); })
      .def("tolist", [](const Tensor& x) { return to_list(x, x.shape()); })
      .def("item",
           [](const Tensor& x) {
             if (x.numel() != 1) x.item();  // Throws.
             return to_list(x, {});
           })
      .def(
          "_to",
          [](handle self, handle device, handle dtype) {
            const Tensor& x = read_tensor("to", "self", self);
            const DType wanted = read_tensor_dtype("to", dtype).value_or(x.dtype());
            return same_or(self, x.to(read_device(device).value_or(x.device())).to(wanted));
          },
          nb::arg().none(), nb::arg().none());
}

void define_views(Class& tensor) {
  tensor
      .def("view",
           [](const Tensor& x, const nb::args& shape) { return x.view(read_sizes("view", shape)); })
      .def("reshape", [](const Tensor& x,
                         const nb::args& shape) { return x.reshape(read_sizes("reshape", shape)); })
      .def("permute", [](const Tensor& x,
                         const nb::args& dims) { return x.permute(read_sizes("permute", dims)); })
      .def(
          "transpose",
          [](const Tensor& x, handle first, handle second) {
            return x.transpose(read_dim("transpose", first), read_dim("transpose", second));
          },
          "dim0"_a, "dim1"_a)
      .def_prop_ro("T", &Tensor::t)
      .def(
          "squeeze",
          [](const Tensor& x, handle dim) { return x.squeeze(read_optional_dims("squeeze", dim)); },
          "dim"_a = nb::none())
      .def(
          "unsqueeze",
          [](const Tensor& x, handle dim) { return x.unsqueeze(read_dim("unsqueeze", dim)); },
          "dim"_a)
      .def("contiguous",
           [](handle self) {
             return same_or(self, read_tensor("contiguous", "self", self).contiguous());
           })
      .def("clone", &Tensor::clone)
      .def("detach", &Tensor::detach)
      .def(
          "__getitem__", [](const Tensor& x, handle index) { return x.index(read_indices(index)); },
          nb::arg().none())
      .def(
          "__setitem__",
          [](const Tensor& x, handle index, handle value) {
            x.index_put_(read_indices(index), read_operand("index_put_", "the value", value));
          },
          nb::arg().none(), nb::arg().none());
}

using BinaryFunction = Tensor (*)(const Operand&, const Operand&);
using InPlaceMethod = const Tensor& (Tensor::*)(const Operand&) const;

void define_operator(Class& tensor, const char* name, BinaryFunction function,
                     bool is_reflected = false) {
  tensor.def(
      name,
      [function, is_reflected](const Tensor& x, handle other) {
        const std::optional<Operand> operand = try_operand(other);
        if (!operand) return not_implemented();
        return nb::cast(is_reflected ? function(*operand, x) : function(x, *operand));
      },
      nb::arg().none());
}

void define_in_place(Class& tensor, const char* name, const char* argument, InPlaceMethod method) {
  tensor.def(
      name,
      [name, argument, method](handle self, handle other) {
        (read_tensor(name, "self", self).*method)(read_operand(name, argument, other));
        return nb::borrow(self);
      },
      nb::arg(argument).none());
}

void define_sum(Class& tensor, const char* name, const char* in_place,
                Tensor (*function)(const Operand&, const Operand&, const Operand&),
                const Tensor& (Tensor::*method)(const Operand&, const Operand&) const) {
  tensor.def(
      name,
      [name, function](const Tensor& x, handle other, handle alpha) {
        return function(x, read_operand(name, "other", other), read_operand(name, "alpha", alpha));
      },
      "other"_a.none(), nb::kw_only(), "alpha"_a = 1);
  tensor.def(
      in_place,
      [in_place, method](handle self, handle other, handle alpha) {
        (read_tensor(in_place, "self", self).*method)(read_operand(in_place, "other", other),
                                                      read_operand(in_place, "alpha", alpha));
        return nb::borrow(self);
      },
      "other"_a.none(), nb::kw_only(), "alpha"_a = 1);
}

void define_arithmetic(Class& tensor) {
  const std::initializer_list<std::tuple<const char*, const char*, BinaryFunction>> operators = {
      {"__add__", "__radd__", softlane::operator+ },
       {"__sub__", "__rsub__", softlane::operator- },
        {"__mul__", "__rmul__", softlane::operator* },
         {"__truediv__", "__rtruediv__", softlane::operator/ },
          {"__lt__", "__gt__", softlane::operator<}, {"__le__", "__ge__", softlane::operator<= } };
  for (const auto& [name, reflected, function] : operators) {
    define_operator(tensor, name, function);
    define_operator(tensor, reflected, function, true);
  }
  define_operator(tensor, "__eq__", softlane::operator==);
  define_operator(tensor, "__ne__", softlane::operator!=);
  for (const bool is_reflected : {false, true}) {
    define_operator(tensor, is_reflected ? "__rpow__" : "__pow__", softlane::pow, is_reflected);
    define_operator(tensor, is_reflected ? "__rand__" : "__and__", softlane::operator&,
                    is_reflected);
    define_operator(tensor, is_reflected ? "__ror__" : "__or__", softlane::operator|, is_reflected);
  }
  define_sum(tensor, "add", "add_", add, &Tensor::add_);
  define_sum(tensor, "sub", "sub_", sub, &Tensor::sub_);
  define_in_place(tensor, "__iadd__", "other", &Tensor::add_);
  define_in_place(tensor, "__isub__", "other", &Tensor::sub_);
  for (const char* name : {"mul_", "__imul__"})
    define_in_place(tensor, name, "other", &Tensor::mul_);
  for (const char* name : {"div_", "__itruediv__"})
    define_in_place(tensor, name, "other", &Tensor::div_);
  define_in_place(tensor, "fill_", "value", &Tensor::fill_);
  for (const char* name : {"matmul", "__matmul__"}) {
    tensor.def(
        name,
        [](const Tensor& x, handle other) {
          return matmul(x, read_tensor("matmul", "other", other));
        },
        "other"_a.none());
  }
  tensor
      .def(
          "mul",
          [](const Tensor& x, handle other) { return x * read_operand("mul", "other", other); },
          "other"_a.none())
      .def(
          "div",
          [](const Tensor& x, handle other) { return x / read_operand("div", "other", other); },
          "other"_a.none())
      .def("__neg__", [](const Tensor& x) { return -x; })
      .def("__invert__", [](const Tensor& x) { return ~x; })
      .def("sqrt", &Tensor::sqrt)
      .def("abs", &Tensor::abs)
      .def("_round", &Tensor::round)
      .def("sigmoid", &Tensor::sigmoid)
      .def("tanh", &Tensor::tanh)
      .def("exp", &Tensor::exp)
      .def("log", &Tensor::log)
      .def("relu", &Tensor::relu)
      .def("zero_",
           [](handle self) { return same_or(self, read_tensor("zero_", "self", self).zero_()); })
      .def(
          "copy_",
          [](handle self, handle source) {
            return same_or(self, read_tensor("copy_", "self", self)
                                     .copy_(read_operand("copy_", "src", source).tensor()));
          },
          "src"_a.none())
      .def(
          "normal_",
          [](handle self, double mean, double std) {
            return same_or(self, read_tensor("normal_", "self", self).normal_(mean, std));
          },
          "mean"_a = 0.0, "std"_a = 1.0);
}

void define_reductions(Class& tensor) {
  const auto dims_and_keepdim = [&](const char* name, auto function) {
    tensor.def(name, function, "dim"_a = nb::none(), "keepdim"_a = false);
  };
  dims_and_keepdim("sum", [](const Tensor& x, handle dim, bool keepdim) {
    return x.sum(read_optional_dims("sum", dim), keepdim);
  });
  dims_and_keepdim("mean", [](const Tensor& x, handle dim, bool keepdim) {
    return x.mean(read_optional_dims("mean", dim), keepdim);
  });
  dims_and_keepdim("argmax", [](const Tensor& x, handle dim, bool keepdim) {
    return x.argmax(dim.is_none() ? std::nullopt : std::optional(read_dim("argmax", dim)), keepdim);
  });
  for (const char* name : {"max", "min"}) {
    dims_and_keepdim(
        name, [name, is_max = name[1] == 'a'](const Tensor& x, handle dim, bool keepdim) {
          if (dim.is_none()) return nb::cast(is_max ? x.max() : x.min());
          if (nb::isinstance<Tensor>(dim))
            core::fail<TypeError>(name, "dim is a Tensor, but must be an integer");
          const auto [values, indices] =
              is_max ? x.max(read_dim(name, dim), keepdim) : x.min(read_dim(name, dim), keepdim);
          return kind(is_max ? "Max" : "Min")(to_python(values), to_python(indices));
        });
  }
  tensor.def(
      "logsumexp",
      [](const Tensor& x, handle dim, bool keepdim) {
        return x.logsumexp(read_dims("logsumexp", dim), keepdim);
      },
      "dim"_a, "keepdim"_a = false);
  for (const auto& [name, method] :
       {std::pair("softmax", &Tensor::softmax), std::pair("log_softmax", &Tensor::log_softmax)}) {
    tensor.def(
        name,
        [name = name, method = method](const Tensor& x, handle dim, handle dtype) {
          return (x.*method)(read_dims(name, dim), read_tensor_dtype(name, dtype));
        },
        "dim"_a, "dtype"_a = nb::none());
  }
}

void define_autograd(Class& tensor) {
  tensor
      .def_prop_rw("requires_grad", &Tensor::requires_grad,
                   [](const Tensor& x, bool value) { x.requires_grad_(value); })
      .def(
          "requires_grad_",
          [](handle self, bool value) {
            return same_or(self, read_tensor("requires_grad_", "self", self).requires_grad_(value));
          },
          "requires_grad"_a = true)
      .def("_history",
           [](const Tensor& x) {
             const std::shared_ptr<detail::Node>& node = detail::history_of(x);
             return std::string(node != nullptr ? node->name : "");
           })
      .def_prop_ro("is_leaf", &Tensor::is_leaf)
      .def_prop_rw(
          "grad", [](const Tensor& x) { return to_python(x.grad()); },
          [](const Tensor& x, handle grad) {
            x.set_grad(read_optional_tensor("grad", "the gradient", grad));
          },
          nb::for_setter(nb::arg().none()))
      .def(
          "backward",
          [](const Tensor& x, handle gradient, handle retain_graph) {
            x.backward(read_optional_tensor("backward", "gradient", gradient),
                       nb::cast<bool>(nb::bool_(retain_graph)));
          },
          "gradient"_a = nb::none(), "retain_graph"_a = nb::none());
}

}  // namespace

void define_tensor(nb::module_& module) {
  detail::wait_hooks = {
      []() -> void* { return holds_gil() ? PyEval_SaveThread() : nullptr; },
      [](void* state) noexcept { PyEval_RestoreThread(static_cast<PyThreadState*>(state)); }};
  Class tensor(module, "Tensor",
               "An array with autograd, on the CPU or a GPU. Make one with softlane.tensor().",
               nb::is_weak_referenceable());
  tensor.attr("__module__") = "softlane";
  tensor.def(
      "__init__",
      [](Tensor* self, handle data) {
        const nb::object source =
            nb::module_::import_("softlane._tensor.creation").attr("constructed")(data);
        new (self) Tensor(nb::cast<const Tensor&>(source).detach());
      },
      "data"_a);
  define_attributes(tensor);
  define_views(tensor);
  define_arithmetic(tensor);
  define_reductions(tensor);
  define_autograd(tensor);
}

}  // namespace softlane::python
