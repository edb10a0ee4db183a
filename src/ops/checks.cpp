#include "ops/checks.h"

#include <algorithm>

#include "cuda/devices.h"
#include "ops/overlap.h"
#include "softlane/cuda.h"

namespace softlane::ops {

using core::fail;

core::DimSet check_dims(std::string_view op, const Dims& dims, Named x) {
  const auto rank = static_cast<std::int64_t>(std::max<std::size_t>(x.view->rank(), 1));
  core::DimSet set = 0;
  for (const std::int64_t dim : dims) {
    if (dim < -rank || dim >= rank) {
      fail<IndexError>(op, "dim is ", dim, ", but ", x.name, " has shape ", x.view->shape(),
                       " (valid: ", -rank, "..", rank - 1, ")");
    }
    const std::int64_t position = dim < 0 ? dim + rank : dim;
    if (core::contains(set, position)) {
      fail<ValueError>(op, "dim is ", dims, ", but may name dim ", position, " only once");
    }
    set |= core::DimSet{1} << position;
  }
  return set;
}

Dims reduced_shape(const Dims& shape, core::DimSet reduced, bool keepdim) {
  Dims result;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (!core::contains(reduced, d)) {
      result.push_back(shape[d]);
    } else if (keepdim) {
      result.push_back(1);
    }
  }
  return result;
}

std::string subscript(const Dims& shape, std::int64_t flat) {
  std::string text;
  for (std::size_t d = shape.size(); d-- > 0; flat /= shape[d]) {
    text.insert(0, (d == 0 ? "[" : ", ") + std::to_string(flat % shape[d]));
  }
  return shape.empty() ? text : text + "]";
}

void check_floating(std::string_view op, std::initializer_list<Named> arguments) {
  for (const auto& [name, view] : arguments) {
    if (view != nullptr && !is_floating(view->dtype())) {
      fail<TypeError>(op, name, " has dtype ", view->dtype(),
                      ", but must be float16, bfloat16, float32 or float64");
    }
  }
}

View broadcast(std::string_view op, Named argument, Named lead) {
  const View& own = *argument.view;
  const Dims& shape = lead.view->shape();
  Dims strides = shape;
  bool fits = own.rank() <= shape.size();
  for (std::size_t back = 1; fits && back <= shape.size(); ++back) {
    const std::int64_t size = back <= own.rank() ? own.shape()[own.rank() - back] : 1;
    fits = size == 1 || size == shape[shape.size() - back];
    strides[shape.size() - back] = size == 1 ? 0 : own.strides()[own.rank() - back];
  }
  if (!fits) {
    fail<ValueError>(op, argument.name, " has shape ", own.shape(), ", but must broadcast to ",
                     shape, ", the shape of ", lead.name);
  }
  return {own.data(), own.dtype(), shape, strides, own.device()};
}

void check_devices(std::string_view op, std::initializer_list<Named> arguments,
                   const Context& context) {
  const Named& first = *arguments.begin();
  const Device device = first.view->device();
  const bool is_cpu = device.type == DeviceType::kCpu;
  if (!is_cpu && (device.index < 0 || device.index >= cuda::device_count())) {
    cuda::check_device(op, std::string(first.name) + " is on", device.index);
  }
  for (const auto& [name, view] : arguments) {
    if (view == nullptr || (is_cpu && view->device().type == DeviceType::kCpu)) continue;
    if (view->device() != device) {
      fail<DeviceError>(op, name, " is on ", view->device(), ", but ", first.name, " is on ",
                        device, "; move ", name, " with .to('", device, "')");
    }
    // A kernel that touched the wrong memory would end all use of the device by this process. What
    // a graph allocates has no memory yet while it is being captured.
    if (view->numel() > 0 && !cuda::runtime().can_reach(device.index, view->data()) &&
        !cuda::runtime().is_capturing({device.index, context.stream})) {
      fail<DeviceError>(op, name, " is said to be on ", device,
                        ", but its data is not memory of that device");
    }
  }
}

void check_overlap(std::string_view op, Named output, std::initializer_list<Named> replaceable,
                   std::initializer_list<Named> others) {
  if (output.view == nullptr) return;
  const View& written = *output.view;
  if (may_overlap_itself(written)) {
    fail<ValueError>(op, output.name, " has shape ", written.shape(), " and strides ",
                     written.strides(), ", so its elements overlap; each needs a place of its own");
  }
  for (const auto& [name, view] : replaceable) {
    if (view != nullptr && !is_same_memory(written, *view) && may_overlap(written, *view)) {
      fail<ValueError>(op, output.name, " partly overlaps ", name, ", but must be ", name,
                       " itself or share no memory with it");
    }
  }
  for (const auto& [name, view] : others) {
    if (view != nullptr && may_overlap(written, *view)) {
      fail<ValueError>(op, output.name, " overlaps ", name, ", but must share no memory with it");
    }
  }
}

bool any_double(std::initializer_list<const View*> views) {
  return std::any_of(views.begin(), views.end(), [](const View* view) {
    return view != nullptr && view->dtype() == DType::kFloat64;
  });
}

}  // namespace softlane::ops
