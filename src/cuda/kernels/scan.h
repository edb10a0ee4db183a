// Running sums over the lanes of a warp, and the choice of a lane by them.
#pragma once

#include "cuda/kernels/team.h"

namespace softlane::cuda {

template <class T>
SOFTLANE_INLINE T sum_over_warp(T value) {
  Team::reduce_lanes(value, kWarpSize, [](T& x, const T& other) { x += other; });
  return value;
}

template <class T>
SOFTLANE_INLINE T value_in_lane(const T& value, int lane) {
  return device::shuffle_xor(value, lane ^ Team::lane());
}

template <class T>
struct Scan {
  /// The sum over the lanes before this one.
  T before;
  T total;
};

template <class T>
SOFTLANE_INLINE Scan<T> scan_warp(T value) {
  Scan<T> scan{0, value};
  SOFTLANE_UNROLL
  for (int step = 1; step < kWarpSize; step *= 2) {
    const T other = device::shuffle_xor(scan.total, step);
    if ((Team::lane() & step) != 0) scan.before += other;
    scan.total += other;
  }
  return scan;
}

template <class T>
struct Choice {
  int lane;
  T mass;
};

/// With the lanes' masses laid end to end, finds the one that has the point `left`, and makes that
/// relative to it. A point past the end gets the last lane that has mass, or else lane 0.
template <class T>
SOFTLANE_INLINE Choice<T> choose_lane(T mass, T& left) {
  const T before = scan_warp(mass).before;
  const std::uint32_t begun = device::ballot(mass > 0 && before <= left);
  const int lane = device::bit_width(begun | 1U) - 1;
  left -= value_in_lane(before, lane);
  return {lane, value_in_lane(mass, lane)};
}

}  // namespace softlane::cuda
