// Other shapes for the same memory.
#include "tensor/views.h"

#include "ops/checks.h"

namespace softlane {

using namespace detail;

namespace {

/// Replaces a size of -1.
Dims complete_shape(std::string_view op, const Dims& shape, const Tensor& x) {
  Dims result = shape;
  std::int64_t* const unknown = std::find(result.begin(), result.end(), -1);
  if (unknown != result.end()) *unknown = 1;
  if (std::count(result.begin(), result.end(), -1) > 0) {
    fail<ShapeError>(op, "the shape is ", shape, ", but only one size may be -1");
  }
  check_creation(op, result, x.dtype(), {});
  const std::int64_t known = count_of(result);
  if (unknown != result.end() && known > 0) *unknown = x.numel() / known;
  if (count_of(result) != x.numel() || (unknown != result.end() && known == 0)) {
    fail<ShapeError>(op, "the shape is ", shape, ", but must hold the tensor's ", x.numel(),
                     " elements");
  }
  return result;
}

/// The strides that give the same elements in another shape, if there are any.
std::optional<Dims> strides_for(const Geometry& x, const Dims& shape) {
  Dims strides = row_major_strides(shape);
  if (count_of(shape) == 0) return strides;
  // From the last dim on, each new dim is cut from a run of old dims that continue each other.
  std::size_t old = x.shape.size();
  std::int64_t left = 1;
  std::int64_t stride = 1;
  for (std::size_t d = shape.size(); d-- > 0;) {
    while (left % shape[d] != 0) {
      if (x.shape[--old] == 1) continue;
      if (left > 1 && x.strides[old] != stride * left) return std::nullopt;
      if (left == 1) stride = x.strides[old];
      left *= x.shape[old];
    }
    strides[d] = stride;
    stride *= shape[d];
    left /= shape[d];
  }
  return strides;
}

/// A view with the same elements in the same order.
Tensor reshaped(const Tensor& x, const Geometry& geometry, const char* name) {
  if (!is_tracked({x})) return make_view(x, geometry, name);
  return make_view(x, geometry, name, [](const Tensor& grad, std::size_t, const Node& node) {
    return grad.reshape(Dims(node.inputs[0].shape)).detach();
  });
}

Tensor permuted(const Tensor& x, const Dims& order, const char* name) {
  Geometry geometry = x.state().geometry;
  std::vector<std::int64_t> inverse(order.size());
  for (std::size_t d = 0; d < order.size(); ++d) {
    geometry.shape[d] = x.shape()[order[d]];
    geometry.strides[d] = x.strides()[order[d]];
    inverse[order[d]] = static_cast<std::int64_t>(d);
  }
  return make_view(x, geometry, name,
                   [inverse = std::move(inverse)](const Tensor& grad, std::size_t, const Node&) {
                     return permuted(grad, Dims(inverse), "").detach();
                   });
}

Dims dims_in_order(const Tensor& x) {
  Dims order;
  for (std::int64_t d = 0; d < x.ndim(); ++d) order.push_back(d);
  return order;
}

}  // namespace

Tensor detail::make_view(const Tensor& x, const Geometry& geometry, const char* name,
                         Derivative derivative) {
  Tensor view = alias(x, geometry);
  const TensorState& source = x.state();
  TensorState& state = view.state();
  state.base = root_of(x);
  state.is_untracked_view = source.is_untracked_view || !is_grad_enabled();
  state.history_version = state.storage->version.load();
  if (!is_tracked({x})) return view;
  if (derivative == nullptr) {
    derivative = [geometry, whole = source.geometry](const Tensor& grad, std::size_t, const Node&) {
      return embed(grad, geometry, whole);
    };
  }
  record(view, name, {x}, std::move(derivative));
  return view;
}

Tensor Tensor::view(const Dims& shape) const {
  const Dims complete = complete_shape("view", shape, *this);
  const std::optional<Dims> steps = strides_for(state().geometry, complete);
  if (!steps) {
    fail<ShapeError>("view", "a tensor of shape ", this->shape(), " and strides ", strides(),
                     " has no view of shape ", complete,
                     "; use reshape(), which copies if it must");
  }
  return reshaped(*this, {complete, *steps, state().geometry.offset}, "ViewBackward0");
}

Tensor Tensor::reshape(const Dims& shape) const {
  const Dims complete = complete_shape("reshape", shape, *this);
  return (strides_for(state().geometry, complete) ? *this : contiguous()).view(complete);
}

Tensor Tensor::permute(const Dims& dims) const {
  Dims order = dims;
  if (dims.size() == shape().size()) {
    for (std::int64_t& dim : order)
      dim = static_cast<std::int64_t>(wrap_dim("permute", dim, shape()));
  }
  const Dims all = dims_in_order(*this);
  if (!std::is_permutation(order.begin(), order.end(), all.begin(), all.end())) {
    fail<ShapeError>("permute", "dims is ", dims, ", but must name each of the tensor's ", ndim(),
                     " dims once");
  }
  return permuted(*this, order, "PermuteBackward0");
}

Tensor Tensor::transpose(std::int64_t first, std::int64_t second) const {
  Dims order = dims_in_order(*this);
  const std::size_t a = wrap_dim("transpose", first, shape());
  const std::size_t b = wrap_dim("transpose", second, shape());
  if (a != b) std::swap(order[a], order[b]);
  return permuted(*this, order, "TransposeBackward0");
}

Tensor Tensor::t() const {
  Dims order = dims_in_order(*this);
  std::reverse(order.begin(), order.end());
  return permuted(*this, order, "PermuteBackward0");
}

Tensor Tensor::squeeze(const std::optional<Dims>& dims) const {
  const MutableView own = data();
  const core::DimSet chosen =
      dims ? ops::check_dims("squeeze", *dims, {"the tensor", &own}) : ~core::DimSet{0};
  Geometry geometry{{}, {}, state().geometry.offset};
  for (std::size_t d = 0; d < shape().size(); ++d) {
    if (shape()[d] == 1 && core::contains(chosen, d)) continue;
    geometry.shape.push_back(shape()[d]);
    geometry.strides.push_back(strides()[d]);
  }
  return reshaped(*this, geometry, dims ? "SqueezeBackward1" : "SqueezeBackward0");
}

Tensor Tensor::unsqueeze(std::int64_t dim) const {
  const std::size_t place = wrap_dim("unsqueeze", dim, shape(), 1);
  Geometry geometry = state().geometry;
  geometry.shape.push_back(1);
  geometry.strides.push_back(place < shape().size() ? shape()[place] * strides()[place] : 1);
  for (Dims* dims : {&geometry.shape, &geometry.strides}) {
    std::rotate(dims->begin() + place, dims->end() - 1, dims->end());
  }
  return reshaped(*this, geometry, "UnsqueezeBackward0");
}

}  // namespace softlane
