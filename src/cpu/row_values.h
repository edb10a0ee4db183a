// Reads the small per-row arguments of an op, whatever their dtype and strides.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace softlane::cpu {

/// Elements [first, first + count) of a floating line.
void read_doubles(const core::Line& line, std::int64_t first, int count, double* to);

/// Element `index` of a floating line, or `otherwise` if the line has no data.
inline double value_or(const core::Line& line, std::int64_t index, double otherwise) {
  if (line.data != nullptr) read_doubles(line, index, 1, &otherwise);
  return otherwise;
}

/// Elements [first, first + count) of an integer line. Values above the largest int64 come out as
/// that.
void read_labels(const core::Line& line, std::int64_t first, int count, std::int64_t* to);

/// Element `index` of an integer line. A uint64 keeps its bits.
std::int64_t read_integer(const core::Line& line, std::int64_t index);

inline double option_of(const core::RowOption<double>& option, std::int64_t row) {
  return value_or(option.line, row, option.number);
}

inline std::int64_t option_of(const core::RowOption<std::int64_t>& option, std::int64_t row) {
  return option.line.data != nullptr ? read_integer(option.line, row) : option.number;
}

inline core::Filters filters_of(const core::SelectionProblem& problem, std::int64_t row) {
  return {option_of(problem.temperature, row), option_of(problem.top_k, row),
          option_of(problem.top_p, row), option_of(problem.min_p, row)};
}

/// Element `index` of a floating or boolean line, unless the line has no data. `skip` bytes further
/// on lie the other values of an array that has several for each row.
void write_if_wanted(const core::Line& line, std::int64_t index, double value,
                     std::int64_t skip = 0);

/// The weight of each label's class. `table` holds all of them, or is null.
void read_label_weights(const core::Line& weights, const double* table, const std::int64_t* labels,
                        int count, double* to);

/// A weight that cannot spoil a bfloat16 result: see simd::round_to_upper_half.
double without_payload(double x);

}  // namespace softlane::cpu
