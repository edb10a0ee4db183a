// What the host hands to the tensor kernels.
#pragma once

#include "arrays/formulas.h"
#include "arrays/move_element.h"
#include "cuda/arguments.h"
#include "cuda/kernel.h"

namespace softlane::arrays::on_gpu {

/// The elements that a thread of the elementwise kernel has in flight.
inline constexpr int kMapElements = 4;

template <class T>
struct MapArguments {
  MapOp op;
  MapConstants<T> constants;
  std::int64_t count;
  /// An input without data is its `number`.
  cuda::Line inputs[3];
  T numbers[3];
  cuda::Line output;
};

/// A team of threads takes one part of a row. With more than one part, a second launch `joins`.
struct ReduceArguments {
  ReduceOp op;
  double divisor;
  std::int64_t rows;
  std::int64_t classes;
  int team;
  int parts;
  bool joins;
  std::byte* partials;
  cuda::Matrix input;
  cuda::Line values;
  cuda::Line indices;
};

struct MoveArguments {
  Move move;
  const Placed* rows;
  std::int64_t count;
  std::byte* dense;
  cuda::Line indexed;
  std::int64_t row_size;
};

/// Each strides over its work with a grid of any size.
struct Kernels {
  cuda::Kernel map;
  cuda::Kernel reduce;
  cuda::Kernel move;
};

/// For the compute type of `dtype`.
Kernels find_kernels(DType dtype);

}  // namespace softlane::arrays::on_gpu
