#include "core/layout.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <utility>

namespace softlane::core {
namespace {

template <class Array>
std::int64_t attach(const View& view, Array& array) {
  // Inputs and outputs share these types; the back ends write only to what came as a MutableView.
  array.data = static_cast<std::byte*>(const_cast<void*>(view.data()));
  array.dtype = view.dtype();
  return static_cast<std::int64_t>(size_of(view.dtype()));
}

}  // namespace

void Axis::nest(std::int64_t size, std::int64_t byte_stride) {
  if (inner_.size == 1) {
    inner_ = {size, byte_stride};
  } else if (inner_.stride == size * byte_stride) {
    inner_ = {inner_.size * size, byte_stride};
  } else {
    outer_[outer_dims_++] = std::exchange(inner_, {size, byte_stride});
  }
}

Axis::Place Axis::nested_place(std::int64_t index) const {
  const std::int64_t within = index % inner_.size;
  std::int64_t offset = within * inner_.stride;
  index /= inner_.size;
  const std::int64_t runs = outer_[outer_dims_ - 1].size;
  const std::int64_t more_runs = runs - 1 - (outer_dims_ > 1 ? index % runs : index);
  for (int d = outer_dims_ - 1; d > 0; --d) {
    offset += index % outer_[d].size * outer_[d].stride;
    index /= outer_[d].size;
  }
  return {offset + index * outer_[0].stride, inner_.size - within, more_runs};
}

Dims memory_order(const View& view) {
  const auto step = [&](std::int64_t d) {
    return view.shape()[d] > 1 ? std::abs(view.strides()[d]) : 0;
  };
  Dims order;
  for (std::size_t d = 0; d < view.rank(); ++d) {
    order.push_back(static_cast<std::int64_t>(d));
    if (step(order[d]) == 0) continue;
    for (std::size_t place = d, other = d; other-- > 0;) {
      if (step(order[other]) == 0) continue;
      if (step(order[other]) >= step(order[place])) break;
      std::swap(order[other], order[place]);
      place = other;
    }
  }
  return order;
}

Folding::Folding(const View& lead, DimSet class_dims)
    : shape_(lead.shape()), class_dims_(class_dims) {
  for (const std::int64_t d : memory_order(lead)) {
    (contains(class_dims, d) ? classes_ : rows_) *= shape_[d];
    if (shape_[d] > 1) order_.push_back(d);
  }
}

void Folding::fold(const View& view, Matrix& matrix) const {
  const std::int64_t size = attach(view, matrix);
  for (const std::int64_t d : order_) {
    Axis& axis = contains(class_dims_, d) ? matrix.classes : matrix.rows;
    axis.nest(shape_[d], view.strides()[d] * size);
  }
}

void Folding::fold(const View& view, Line& line, bool keepdim) const {
  const std::int64_t size = attach(view, line);
  if (view.numel() == 1) return;
  for (const std::int64_t d : order_) {
    if (contains(class_dims_, d)) continue;
    const int removed = keepdim ? 0 : std::popcount(class_dims_ & ((DimSet{1} << d) - 1));
    line.axis.nest(shape_[d], view.strides()[d - removed] * size);
  }
}

Dims row_major_strides(const Dims& shape) {
  Dims strides = shape;
  std::int64_t step = 1;
  for (std::size_t d = shape.size(); d-- > 0; step *= std::max<std::int64_t>(shape[d], 1)) {
    strides[d] = step;
  }
  return strides;
}

Dims strides_like(const View& like) {
  const Dims order = memory_order(like);
  Dims strides = like.shape();
  std::int64_t step = 1;
  for (std::size_t i = order.size(); i-- > 0;) {
    strides[order[i]] = step;
    step *= std::max<std::int64_t>(like.shape()[order[i]], 1);
  }
  return strides;
}

void flatten(const View& view, Line& line) {
  const std::int64_t size = attach(view, line);
  for (std::size_t d = 0; d < view.rank(); ++d) {
    if (view.shape()[d] > 1) line.axis.nest(view.shape()[d], view.strides()[d] * size);
  }
}

}  // namespace softlane::core
