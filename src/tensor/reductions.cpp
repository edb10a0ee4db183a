// Sums and extremes.
#include "ops/checks.h"
#include "tensor/graph.h"

namespace softlane {

using namespace detail;
using arrays::ReduceOp;

namespace {

/// The dims that an op reduces, and the shapes that come of it.
struct Reduced {
  Reduced(std::string_view op, const Tensor& x, const ReducedDims& chosen, bool keepdim) {
    const MutableView input = x.data();
    dims = chosen && !chosen->empty() ? ops::check_dims(op, *chosen, {"the tensor", &input})
                                      : ~core::DimSet{0};
    kept = ops::reduced_shape(x.shape(), dims, true);
    shape = ops::reduced_shape(x.shape(), dims, keepdim);
    for (std::size_t d = 0; d < kept.size(); ++d)
      count *= core::contains(dims, d) ? x.shape()[d] : 1;
  }

  /// A new result, with the reduced dims in their places.
  Tensor as_kept(const Tensor& result) const {
    return alias(result, {kept, row_major_strides(kept)});
  }

  core::DimSet dims;
  Dims kept;
  Dims shape;
  std::int64_t count = 1;
};

Tensor add_up(const Tensor& x, const Reduced& reduced, double divisor, const char* name) {
  Tensor result =
      allocate(reduced.shape, is_floating(x.dtype()) ? x.dtype() : DType::kInt64, x.device());
  reduce_into(reduced.as_kept(result), {}, ReduceOp::kSum, x, reduced.dims, divisor);
  if (!is_tracked({x})) return result;
  record(result, name, {x},
         [kept = reduced.kept, divisor](const Tensor& grad, std::size_t, const Node& node) {
           const Tensor each = (divisor == 1 ? grad : grad / divisor).reshape(kept);
           Tensor spread = allocate(Dims(node.inputs[0].shape), grad.dtype(), grad.device());
           copy_into(spread, each);
           return spread;
         });
  return result;
}

ValuesAndIndices find_extreme(std::string_view op, ReduceOp kind, const Tensor& x,
                              const Reduced& reduced, bool with_indices) {
  if (reduced.count == 0) {
    const std::string message =
        "the tensor has shape " + core::text(x.shape()) + ", but needs an element to choose";
    if (reduced.dims == ~core::DimSet{0}) fail<ShapeError>(op, message);
    fail<IndexError>(op, message);
  }
  ValuesAndIndices found{allocate(reduced.shape, x.dtype(), x.device()), {}};
  if (with_indices) found.indices = allocate(reduced.shape, DType::kInt64, x.device());
  reduce_into(reduced.as_kept(found.values),
              with_indices ? reduced.as_kept(found.indices) : Tensor(), kind, x, reduced.dims);
  return found;
}

Tensor extreme(std::string_view op, ReduceOp kind, const Tensor& x) {
  Tensor result = find_extreme(op, kind, x, {op, x, std::nullopt, false}, false).values;
  if (!is_tracked({x})) return result;
  // Equal extremes share the gradient.
  record(result, kind == ReduceOp::kMax ? "MaxBackward1" : "MinBackward1", {x},
         [](const Tensor& grad, std::size_t, const Node& node) {
           const Tensor& values = node.saved(0);
           const Tensor is_extreme =
               (values == node.saved(1)) + (values != values);  // NOLINT(misc-redundant-expression)
           const Tensor each = grad / is_extreme.sum();
           return map_like(values, {MapOp::kMask, grad.dtype()}, {is_extreme, each});
         })
      .save(x)
      .save(result);
  return result;
}

ValuesAndIndices extreme_along(std::string_view op, ReduceOp kind, const Tensor& x,
                               std::int64_t dim, bool keepdim) {
  const Reduced reduced(op, x, dim, keepdim);
  ValuesAndIndices found = find_extreme(op, kind, x, reduced, true);
  if (!is_tracked({x})) return found;
  Dims along = x.shape();
  for (std::size_t d = 0; d < along.size(); ++d)
    along[d] = core::contains(reduced.dims, d) ? along[d] : 1;
  record(found.values, kind == ReduceOp::kMax ? "MaxBackward0" : "MinBackward0", {x},
         [along](const Tensor& grad, std::size_t, const Node& node) {
           const Tensor& indices = node.saved(0);
           const Tensor is_chosen =
               arange(0, count_of(along), 1, {.device = grad.device()}).view(along) == indices;
           const Tensor each = grad.reshape(indices.shape());
           return map_like(is_chosen, {MapOp::kMask, grad.dtype()}, {is_chosen, each});
         })
      .save(reduced.as_kept(found.indices));
  return found;
}

}  // namespace

Tensor Tensor::sum(const ReducedDims& dims, bool keepdim) const {
  return add_up(*this, {"sum", *this, dims, keepdim}, 1, dims ? "SumBackward1" : "SumBackward0");
}

Tensor Tensor::mean(const ReducedDims& dims, bool keepdim) const {
  if (!is_floating(dtype())) {
    fail<DTypeError>("mean", "the tensor has dtype ", dtype(),
                     ", but must have a floating one; use .float() first");
  }
  const Reduced reduced("mean", *this, dims, keepdim);
  return add_up(*this, reduced, static_cast<double>(reduced.count),
                dims ? "MeanBackward1" : "MeanBackward0");
}

Tensor Tensor::max() const { return extreme("max", ReduceOp::kMax, *this); }
Tensor Tensor::min() const { return extreme("min", ReduceOp::kMin, *this); }

ValuesAndIndices Tensor::max(std::int64_t dim, bool keepdim) const {
  return extreme_along("max", ReduceOp::kMax, *this, dim, keepdim);
}
ValuesAndIndices Tensor::min(std::int64_t dim, bool keepdim) const {
  return extreme_along("min", ReduceOp::kMin, *this, dim, keepdim);
}

Tensor Tensor::argmax(std::optional<std::int64_t> dim, bool keepdim) const {
  if (dtype() == DType::kBool)
    fail<DTypeError>("argmax", "the tensor has dtype bool, but must have a number's");
  const Reduced reduced("argmax", *this, dim ? ReducedDims(*dim) : std::nullopt, keepdim);
  // Dims are walked in their order in memory, and the index of the whole must be row-major.
  return find_extreme("argmax", ReduceOp::kMax, dim ? *this : detach().contiguous(), reduced, true)
      .indices;
}

}  // namespace softlane
