// Horizontal reductions for many rows at once. Each vector holds one row's partial results, and
// they are folded together so that each lane of the result holds one row's total.
#pragma once

#include "cpu/kernels/tile.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// With kSecond false, lane i is a[i] if bit kBit of i is clear and b[i - kBit] if it is set.
/// With kSecond true it is the lane kBit further on.
template <int kBit, bool kSecond, class Real>
SOFTLANE_INLINE Vec<Real> partners(const Vec<Real>& a, const Vec<Real>& b) {
  constexpr auto kPick = [](int i) {
    return ((i & kBit) != 0 ? kLanes<Real> + i - kBit : i) + (kSecond ? kBit : 0);
  };
  return shuffle<kPick>(a, b);
}

template <int kBit, bool kSecond, class V>
SOFTLANE_INLINE DoubleWord<V> partners(const DoubleWord<V>& a, const DoubleWord<V>& b) {
  return {partners<kBit, kSecond>(a.hi, b.hi), partners<kBit, kSecond>(a.lo, b.lo)};
}

/// Lane i of the result joins the lanes of items[i] in a binary tree, neighbours first. Each level
/// halves the number of vectors, so a row costs one `join`, not one per level. Overwrites `items`.
template <int kWidth, int kBit = 1, class Item, class Join>
SOFTLANE_INLINE Item fold_register(Item* items, int count, Join join) {
  if constexpr (kBit == kWidth) {
    return items[0];
  } else {
    for (int i = 0; i < count; i += 2) {
      const Item a = items[i];
      const Item b = items[i + 1 < count ? i + 1 : i];
      items[i / 2] = join(partners<kBit, false>(a, b), partners<kBit, true>(a, b));
    }
    return fold_register<kWidth, 2 * kBit>(items, (count + 1) / 2, join);
  }
}

/// The same for kCount items, without a trip through memory for each level.
template <int kCount, class Item, class Join>
SOFTLANE_INLINE Item fold_all(const Item* items, Join join) {
  if constexpr (kCount == 1) {
    return items[0];
  } else {
    constexpr int kHalf = kCount / 2;
    const Item a = fold_all<kHalf>(items, join);
    const Item b = fold_all<kHalf>(items + kHalf, join);
    return join(partners<kHalf, false>(a, b), partners<kHalf, true>(a, b));
  }
}

/// Folds up to a register's worth of items, in the quicker way if they are that many.
template <int kWidth, class Item, class Join>
SOFTLANE_INLINE Item fold_up_to(Item* items, int count, Join join) {
  return count >= kWidth ? fold_all<kWidth>(items, join)
                         : fold_register<kWidth>(items, count, join);
}

/// Sets one register of a tile's per-row values.
template <class Real>
SOFTLANE_INLINE void set_part(Quad<Real>& rows, int part, const Vec<Real>& value) {
  rows.part[part] = value.part[0];
}

template <class Real>
SOFTLANE_INLINE void set_part(DoubleWord<Quad<Real>>& rows, int part,
                              const DoubleWord<Vec<Real>>& value) {
  set_part(rows.hi, part, value.hi);
  set_part(rows.lo, part, value.lo);
}

/// The same for the `count` rows of a tile. Lanes beyond them hold copies, but if one register has
/// room for all, the others are left unset.
template <class Real, class Item, class Rows, class Join>
[[gnu::noinline]] void fold_tile(Item* items, int count, Rows& rows, Join join) {
  constexpr int kWidth = kLanes<Real>;
  Item folded{};
  for (int part = 0; part < (count > kWidth ? 4 : 1); ++part) {
    const int left = count - part * kWidth;
    if (left > 0) folded = fold_up_to<kWidth>(items + part * kWidth, left, join);
    set_part(rows, part, folded);
  }
}

struct JoinBySum {
  template <class Item>
  SOFTLANE_INLINE Item operator()(const Item& a, const Item& b) const {
    return a + b;
  }
};

struct JoinByMaximum {
  template <class Item>
  SOFTLANE_INLINE Item operator()(const Item& a, const Item& b) const {
    return maximum(a, b);
  }
};

}  // namespace softlane::cpu::SOFTLANE_ISA
