// The loops that a tensor needs beside the softmax family, as they are handed to a back end.
#pragma once

#include <array>
#include <span>

#include "arrays/formulas.h"
#include "arrays/move_element.h"
#include "core/layout.h"
#include "cuda/cublas.h"

namespace softlane::arrays {

/// A constant in whichever type the arithmetic is done in.
struct Number {
  Number(double value = 0) : real(value), integer(cast<std::int64_t>(value)) {}
  Number(std::int64_t value) : real(static_cast<double>(value)), integer(value) {}

  template <class T>
  T as() const {
    return std::is_integral_v<T> ? static_cast<T>(integer) : static_cast<T>(real);
  }

  double real;
  std::int64_t integer;
};

struct Formula {
  MapOp op;
  /// The arithmetic is done in this dtype's compute type.
  DType dtype;
  std::array<Number, 3> k = {};
  std::uint64_t seed = 0;
  std::uint64_t call = 0;

  template <class T>
  MapConstants<T> constants() const {
    return {{k[0].as<T>(), k[1].as<T>(), k[2].as<T>()}, seed, call};
  }
};

struct MapProblem {
  explicit MapProblem(const Formula& how) : formula(how) {}

  const Formula& formula;
  std::int64_t count = 0;
  int input_count = 0;
  core::Line inputs[3];
  /// Which inputs are one number in host memory.
  std::array<bool, 3> is_on_host{};
  core::Line output;
};

/// Each row's classes are reduced. Results that have no data are not wanted.
struct ReduceProblem {
  ReduceProblem(ReduceOp kind, double divided_by) : op(kind), divisor(divided_by) {}

  ReduceOp op;
  /// Of a floating result.
  double divisor;
  std::int64_t rows = 0;
  std::int64_t classes = 0;
  core::Matrix input;
  core::Line values;
  core::Line indices;
};

struct MoveProblem {
  Move move;
  /// For a scatter, rows with one offset are together and in order.
  std::span<const Placed> rows;
  std::byte* dense;
  /// The row at offset 0, which has `row_size` elements.
  core::Line indexed;
  std::int64_t row_size;
};

using cuda::cublas::Factor;

/// A dense batch of m x n products. Strides count elements, and sizes fit an int.
struct ProductProblem {
  DType dtype;
  std::int64_t batch;
  int m;
  int n;
  int k;
  Factor a;
  Factor b;
  void* output;
};

namespace on_cpu {
void run(const MapProblem& problem);
void run(const ReduceProblem& problem);
void run(const MoveProblem& problem);
/// In float32 or float64.
void run(const ProductProblem& problem);
/// Where to look for OpenBLAS first.
void set_blas_path(const char* path);
}  // namespace on_cpu

/// Each is queued on the device's default stream.
namespace on_gpu {
void run(const MapProblem& problem, int device);
void run(const ReduceProblem& problem, int device);
void run(const MoveProblem& problem, int device);
void run(const ProductProblem& problem, int device);
}  // namespace on_gpu

}  // namespace softlane::arrays
