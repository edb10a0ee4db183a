// A tensor's attributes, and its copies.
#include "ops/overlap.h"
#include "tensor/graph.h"

namespace softlane {

using namespace detail;

namespace {

/// Records that `result` has the values of `x`.
Tensor recorded_copy(Tensor result, const Tensor& x, const char* name) {
  if (is_floating(result.dtype()) && is_tracked({x})) {
    record(result, name, {x}, [](const Tensor& grad, std::size_t, const Node&) { return grad; });
  }
  return result;
}

void take_memory(const Tensor& x, const Tensor& values) {
  TensorState& state = x.state();
  state.storage = values.state().storage;
  state.geometry = values.state().geometry;
  state.dtype = values.dtype();
  state.base = {};
}

}  // namespace

std::size_t detail::wrap_dim(std::string_view op, std::int64_t dim, const Dims& shape,
                             std::size_t more) {
  const auto rank = static_cast<std::int64_t>(std::max<std::size_t>(shape.size() + more, 1));
  if (dim < -rank || dim >= rank) {
    fail<IndexError>(op, "dim is ", dim, ", but the tensor has shape ", shape, " (valid: ", -rank,
                     "..", rank - 1, ")");
  }
  return dim < 0 ? dim + rank : dim;
}

void detail::move_in_place(const Tensor& x, std::optional<Device> device,
                           std::optional<DType> dtype) {
  if (dtype && !is_floating(*dtype)) {
    fail<TypeError>("to", "dtype is ", *dtype, ", but a module takes only floating ones");
  }
  const NoGrad no_grad;
  const auto moved = [&](const Tensor& from) {
    return from.to(device.value_or(from.device()))
        .to(is_floating(from.dtype()) ? dtype.value_or(from.dtype()) : from.dtype());
  };
  const Tensor values = moved(x);
  if (values.is(x)) return;
  if (x.state().grad.defined()) x.state().grad = moved(x.state().grad);
  take_memory(x, values);
}

void detail::set_data(const Tensor& x, const Tensor& values) {
  // This also brings a view's history up to date, while the view still has its base.
  if (x.requires_grad()) {
    if (!is_floating(values.dtype())) {
      fail<DTypeError>("data", "the values have dtype ", values.dtype(),
                       ", but must be floating, as the tensor requires a gradient");
    }
    if (!values.is_contiguous() && ops::may_overlap_itself(values.data())) {
      return take_memory(x, copy_of(values, values.dtype()));
    }
  }
  // After `x.data -= y` it keeps its version, and with that its views.
  const std::shared_ptr<Storage>& own = x.state().storage;
  const bool is_own = own->original() == values.state().storage->original();
  take_memory(x,
              is_own ? make_tensor(own, values.dtype(), values.state().geometry) : data_of(values));
}

void Tensor::throw_undefined() { fail<ValueError>("Tensor", "the tensor is not defined"); }

const Dims& Tensor::shape() const { return state().geometry.shape; }
const Dims& Tensor::strides() const { return state().geometry.strides; }
std::int64_t Tensor::numel() const { return count_of(shape()); }
DType Tensor::dtype() const { return state().dtype; }
Device Tensor::device() const { return state().storage->device; }

std::int64_t Tensor::size(std::int64_t dim) const {
  if (ndim() == 0) fail<IndexError>("size", "dim is ", dim, ", but the tensor has no dims");
  return shape()[wrap_dim("size", dim, shape())];
}

std::int64_t Tensor::stride(std::int64_t dim) const {
  if (ndim() == 0) fail<IndexError>("stride", "dim is ", dim, ", but the tensor has no dims");
  return strides()[wrap_dim("stride", dim, shape())];
}

bool Tensor::is_contiguous() const {
  const auto& [sizes, steps, offset] = state().geometry;
  std::int64_t expected = 1;
  for (std::size_t d = sizes.size(); d-- > 0; expected *= sizes[d]) {
    if (sizes[d] != 1 && steps[d] != expected) return numel() == 0;
  }
  return true;
}

MutableView Tensor::data() const {
  const TensorState& own = state();
  const std::int64_t bytes =
      numel() == 0 ? 0 : own.geometry.offset * static_cast<std::int64_t>(size_of(own.dtype));
  return {own.storage->data + bytes, own.dtype, own.geometry.shape, own.geometry.strides,
          own.storage->device};
}

void Tensor::check_one_element() const {
  if (numel() != 1)
    fail<ShapeError>("item", "the tensor has ", numel(), " elements, but must have one");
}

Tensor Tensor::host_copy(DType dtype) const {
  Tensor result = allocate(shape(), dtype, {});
  copy_into(result, *this);
  return result;
}

Tensor Tensor::to(Device device) const {
  if (device.type == DeviceType::kCpu) device.index = 0;
  if (device == this->device()) return *this;
  check_creation("to", shape(), dtype(), device);
  return recorded_copy(copy_on(*this, device), *this, "ToCopyBackward0");
}

Tensor Tensor::to(DType dtype) const {
  if (dtype == this->dtype()) return *this;
  check_creation("to", shape(), dtype, device());
  return recorded_copy(copy_of(*this, dtype), *this, "ToCopyBackward0");
}

Tensor Tensor::clone() const {
  return recorded_copy(copy_of(*this, dtype()), *this, "CloneBackward0");
}

Tensor Tensor::contiguous() const {
  if (is_contiguous()) return *this;
  Tensor result = allocate(shape(), dtype(), device());
  copy_into(result, *this);
  return recorded_copy(std::move(result), *this, "CloneBackward0");
}

}  // namespace softlane
