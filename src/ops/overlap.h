// Whether views share memory. The answers are exact, except that strides too tangled to settle
// quickly count as overlapping.
#pragma once

#include "softlane/view.h"

namespace softlane::ops {

/// Whether two elements of `view` have the same place.
bool may_overlap_itself(const View& view);

/// Whether a byte belongs to both.
bool may_overlap(const View& a, const View& b);

/// Whether each element of `a` has exactly the bytes of the element of `b` at its index.
bool is_same_memory(const View& a, const View& b);

}  // namespace softlane::ops
