// The innermost loops, over a block of adjacent values. blocks.cpp is compiled for each ISA.
#pragma once

#include <cstddef>

#include "arrays/formulas.h"

namespace softlane::arrays::on_cpu {

/// The most values in a block. Four blocks of doubles fit L1.
inline constexpr int kBlock = 1024;

inline constexpr int kHalfStep = 64;

template <class T>
struct BlockLoops {
  /// Convert between T and elements of `dtype` that are `stride` bytes apart.
  void (*load)(DType dtype, const std::byte* from, std::ptrdiff_t stride, int count, T* to);
  void (*store)(DType dtype, const T* from, int count, std::byte* to, std::ptrdiff_t stride);
  /// For the ops up to kLog. `to` may be one of the inputs.
  void (*map)(MapOp op, const T* const* inputs, const MapConstants<T>& constants, int count, T* to);
  /// The sum or the extreme of one or more values, with no index.
  Partial<T> (*reduce)(ReduceOp op, const T* from, int count);
  /// The same for adjacent elements of a half type, and a multiple of kHalfStep of them.
  Partial<T> (*reduce_halves)(ReduceOp op, DType dtype, const std::byte* from, int count);
  /// The sums of `count` short rows that lie end to end.
  void (*sum_each)(const T* from, int classes, int count, Partial<T>* sums);
  /// Takes class `index` of `count` rows into their running results.
  void (*add_rows)(const T* from, int count, typename Partial<T>::Value* sums);
  void (*compare_rows)(ReduceOp op, const T* from, int count, int index, T* best, int* indices);
};

struct AllBlockLoops : BlockLoops<float>, BlockLoops<double>, BlockLoops<std::int64_t> {};

/// Those of the instruction set that isa() names.
const AllBlockLoops* find_loops();

}  // namespace softlane::arrays::on_cpu
