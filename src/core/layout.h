// Any view, folded into rows and classes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/lanes.h"
#include "softlane/view.h"

namespace softlane::core {

/// Maps a flat index to a byte offset through nested dims. Dims that continue each other are
/// joined, so most arrays need one and no division.
class Axis {
 public:
  struct Dim {
    std::int64_t size;
    std::int64_t stride;
  };

  // Not defaulted: `Axis{}` would then clear all of the storage.
  Axis() {}  // NOLINT(modernize-use-equals-default)

  /// Adds a dim inside those added before.
  void nest(std::int64_t size, std::int64_t byte_stride);

  /// Whether one stride describes the whole axis.
  SOFTLANE_INLINE bool is_uniform() const { return outer_dims_ == 0; }
  /// The size and the byte stride of the innermost dim.
  SOFTLANE_INLINE std::int64_t run() const { return inner_.size; }
  SOFTLANE_INLINE std::int64_t stride() const { return inner_.stride; }

  /// The dims from the innermost outwards, for d from 0 to dims() - 1.
  int dims() const { return outer_dims_ + 1; }
  Dim dim(int d) const { return d == 0 ? inner_ : outer_[outer_dims_ - d]; }

  SOFTLANE_INLINE std::int64_t offset(std::int64_t index) const {
    return is_uniform() ? index * inner_.stride : nested_place(index).offset;
  }

  /// Cuts [first, first + count) into runs that step by stride(), and calls
  /// `f(position, length, offset)` for each. `position` counts from `first`.
  template <class F>
  SOFTLANE_INLINE void for_each_run(std::int64_t first, int count, F&& f) const {
    Place place = is_uniform() ? Place{first * stride(), count, 0} : nested_place(first);
    for (int done = 0; done < count;) {
      const int length = place.room < count - done ? static_cast<int>(place.room) : count - done;
      f(done, length, place.offset);
      done += length;
      if (done == count) break;
      if (place.more_runs == 0) {
        place = nested_place(first + done);
      } else {
        const std::int64_t start = place.offset - (run() - place.room) * stride();
        place = {start + outer_[outer_dims_ - 1].stride, run(), place.more_runs - 1};
      }
    }
  }

 private:
  struct Place {
    std::int64_t offset;
    /// The elements from there to the end of the run.
    std::int64_t room;
    /// The runs that follow in the next dim out, which take no division to find.
    std::int64_t more_runs;
  };
  Place nested_place(std::int64_t index) const;

  Dim inner_{1, 0};
  int outer_dims_ = 0;
  Dim outer_[kMaxRank];
};

/// An array with one element per row, or per class. An argument that was left out has no data.
struct Line {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  Axis axis;
};

/// An array with one element per row and class.
struct Matrix {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  Axis rows;
  Axis classes;
};

/// A set of dims: bit d stands for dim d.
using DimSet = std::uint64_t;

constexpr bool contains(DimSet set, std::size_t dim) { return ((set >> dim) & 1U) != 0; }

/// The dims of `view` from the outermost in memory to the innermost. Dims that do not move through
/// memory keep their place.
Dims memory_order(const View& view);

/// Numbers the rows and the classes of an op's arguments alike, in the order that walks `lead`
/// through memory.
class Folding {
 public:
  Folding(const View& lead, DimSet class_dims);

  std::int64_t rows() const { return rows_; }
  std::int64_t classes() const { return classes_; }

  /// For a view of the lead's shape.
  void fold(const View& view, Matrix& matrix) const;

  /// For a view of the lead's shape with the class dims removed, or for one value for every row.
  /// With `keepdim` they are still there, with size 1. Further dims at the end are left at index 0.
  void fold(const View& view, Line& line, bool keepdim = false) const;

 private:
  const Dims& shape_;
  DimSet class_dims_;
  Dims order_;
  std::int64_t rows_ = 1;
  std::int64_t classes_ = 1;
};

Dims row_major_strides(const Dims& shape);

/// Dense strides that keep the dims of `like` in their order in memory.
Dims strides_like(const View& like);

/// The elements of `view` in row-major order.
void flatten(const View& view, Line& line);

}  // namespace softlane::core
