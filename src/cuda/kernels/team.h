// The threads that share a row, and how they combine what each has found.
#pragma once

#include "cuda/kernels/device.h"

namespace softlane::cuda {

/// Part of a warp, a block, or a cluster of blocks. Every thread of a block must make the same
/// calls, whether or not its team has a row.
class Team {
 public:
  SOFTLANE_INLINE Team(int threads, int blocks) : threads_(threads), blocks_(blocks) {}

  /// The team's threads in this block, and this thread's place among them.
  SOFTLANE_INLINE int threads() const { return threads_; }
  SOFTLANE_INLINE int rank() const { return device::thread_index() & (threads_ - 1); }
  /// This block's place in the team.
  SOFTLANE_INLINE int block() const { return device::block_index() & (blocks_ - 1); }
  SOFTLANE_INLINE bool is_leader() const { return rank() == 0 && block() == 0; }

  /// The team's number in the grid. A block's teams have neighbouring numbers.
  SOFTLANE_INLINE std::int64_t number() const {
    return std::int64_t{divide(device::block_index(), blocks_)} *
               divide(device::block_threads(), threads_) +
           divide(device::thread_index(), threads_);
  }

  /// Call last: a block's shared memory ends with it, and the others may still be reading there.
  SOFTLANE_INLINE void leave() const {
    if (blocks_ > 1) device::meet_cluster();
  }

  /// Orders this block's part of the team's accesses to memory.
  SOFTLANE_INLINE void sync() const {
    threads_ > kWarpSize ? device::sync_block() : device::sync_warp();
  }

  /// What reduce() does, for a team of `lanes` threads within a warp.
  template <class T, class Join>
  SOFTLANE_INLINE static void reduce_lanes(T& value, int lanes, Join join) {
    SOFTLANE_NO_UNROLL
    for (int step = 1; step < lanes; step *= 2) join(value, device::shuffle_xor(value, step));
  }

  /// Joins every thread's `value` with `join(value, other)`, in an order that the team's size
  /// fixes. If `join` commutes, all threads get the same bits. `nothing` changes no value.
  template <class T, class Join>
  SOFTLANE_INLINE void reduce(T& value, const T& nothing, Join join) {
    static_assert(sizeof(T) <= kExchangeSlotBytes);
    int lanes = threads_ < kWarpSize ? threads_ : kWarpSize;
    SOFTLANE_NO_UNROLL
    for (bool is_last = threads_ <= kWarpSize;; is_last = true) {
      reduce_lanes(value, lanes, join);
      if (is_last) return;
      lanes = exchange(value, nothing, join);
    }
  }

 private:
  /// By a power of two.
  SOFTLANE_INLINE static int divide(int x, int divisor) { return x >> device::log2(divisor); }

  /// Deals the results of the team's warps out to the lanes of each warp. Returns after how many
  /// lanes they repeat.
  template <class T, class Join>
  SOFTLANE_INLINE int exchange(T& value, const T& nothing, Join join) {
    // Exchanges take two areas in turn, so that each one's barrier also ends the last one's reads.
    area_ = kExchangeBytes / 2 - area_;
    const auto slot = [&](int warp) { return area_ + warp * kExchangeSlotBytes; };
    const int lane = device::thread_index() % kWarpSize;
    if (lane == 0) device::store_shared(slot(device::thread_index() / kWarpSize), value);
    const int warps = threads_ / kWarpSize;
    if (blocks_ == 1) {
      device::sync_block();
      value = device::load_shared<T>(slot(lane & (warps - 1)));
      return warps;
    }
    device::sync_cluster();
    const int all = warps * blocks_;
    value = nothing;
    SOFTLANE_NO_UNROLL
    for (int i = lane & (all - 1); i < all; i += kWarpSize) {
      join(value, device::load_cluster<T>(divide(i, warps), slot(i & (warps - 1))));
    }
    return all < kWarpSize ? all : kWarpSize;
  }

  int threads_;
  int blocks_;
  int area_ = 0;
};

}  // namespace softlane::cuda
