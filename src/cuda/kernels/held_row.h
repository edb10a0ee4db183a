// A row that a team goes through several times. It is read from memory once if its block or its
// cluster has room for it, and otherwise a slice at a time in each pass.
#pragma once

#include "cuda/kernels/holders.h"

namespace softlane::cuda {

template <class T, int kInputs>
class HeldRow {
  using V = Pack<T>;

 public:
  using Holder = InSharedMemory<T, kInputs>;

  SOFTLANE_INLINE HeldRow(const RowArguments& a, const Team& team, std::int64_t row)
      : a_(a), row_(row), holder_(a.geometry, team) {
    const int before =
        elements_before<T>(a, start_in(a.inputs[0]), start_in(a.output), a.has_output);
    origin_ = std::int64_t{team.block()} * slice_size() - before;
  }

  SOFTLANE_INLINE int slices() const { return a_.geometry.slices; }
  SOFTLANE_INLINE const Holder& holder() const { return holder_; }
  SOFTLANE_INLINE bool holds(int slice) const { return slice == held_; }

  /// Turns to a slice without reading it. With no classes, no thread has a pack in it.
  SOFTLANE_INLINE void enter(int slice, bool has_classes) {
    holder_.span = Span::of_slice(origin_ + std::int64_t{slice} * slice_size(), slice_size(),
                                  has_classes ? a_.classes : 0);
  }

  /// Brings this thread's packs of a slice onto the chip. They have -inf outside the row.
  SOFTLANE_INLINE void hold(int slice, bool has_classes = true) {
    if (holds(slice)) return;
    held_ = slice;
    enter(slice, has_classes);
    // A run-time index would put a lean kernel's copy of its arguments in local memory.
    SOFTLANE_UNROLL
    for (int i = 0; i < kInputs; ++i) {
      holder_.load(i, RowMemory<T>(a_.inputs[i], start_in(a_.inputs[i]), holder_.span),
                   -core::infinity<typename V::Real>());
    }
    Holder::await();
  }

  /// For the slice at hand.
  SOFTLANE_INLINE RowMemory<T> output() const {
    return {a_.output, start_in(a_.output), holder_.span};
  }

  SOFTLANE_INLINE void fill_output(typename V::Real value) {
    SOFTLANE_NO_UNROLL
    for (int slice = 0; slice < slices(); ++slice) {
      enter(slice, true);
      const RowMemory<T> memory = output();
      holder_.for_each_pack([&](int /*slot*/, int position) SOFTLANE_INLINE_LAMBDA {
        holder_.store(memory, position, V(value));
      });
    }
  }

 private:
  SOFTLANE_INLINE int slice_size() const { return a_.geometry.slice_packs * V::kSize; }

  SOFTLANE_INLINE std::byte* start_in(const Matrix& matrix) const {
    return matrix.data + offset_of(matrix.rows, row_);
  }

  const RowArguments& a_;
  std::int64_t row_;
  /// That of this block's first slice.
  std::int64_t origin_;
  int held_ = -1;
  Holder holder_;
};

}  // namespace softlane::cuda
