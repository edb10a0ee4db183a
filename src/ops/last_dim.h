// For the ops whose classes are the last dim, and whose rows are numbered in row-major order.
#pragma once

#include "ops/checks.h"

namespace softlane::ops {

inline Dims without_last(const Dims& dims) {
  return Dims(std::span(dims.begin(), dims.size() - 1));
}

/// The first class of each row.
inline View rows_of(const View& view) {
  // A shard without classes still has rows, but may have no address.
  static constexpr double kNeverRead = 0;
  return {view.data() != nullptr ? view.data() : &kNeverRead, view.dtype(),
          without_last(view.shape()), without_last(view.strides()), view.device()};
}

/// For a view of the batch shape, with or without a last dim.
inline void fold_rows(const View& view, bool has_last_dim, core::Matrix& matrix) {
  core::Line rows;
  core::flatten(has_last_dim ? rows_of(view) : view, rows);
  matrix.data = rows.data;
  matrix.dtype = rows.dtype;
  for (int d = rows.axis.dims(); d-- > 0;)
    matrix.rows.nest(rows.axis.dim(d).size, rows.axis.dim(d).stride);
  if (!has_last_dim) return;
  const std::size_t last = view.rank() - 1;
  matrix.classes.nest(view.shape()[last],
                      view.strides()[last] * static_cast<std::int64_t>(size_of(view.dtype())));
}

inline void check_last_dim(std::string_view op, Named logits) {
  check_floating(op, {logits});
  const Dims& shape = logits.view->shape();
  if (shape.empty() || shape[shape.size() - 1] == 0) {
    core::fail<ValueError>(op, logits.name, " has shape ", shape,
                           ", but needs a last dim with at least one class");
  }
}

}  // namespace softlane::ops
