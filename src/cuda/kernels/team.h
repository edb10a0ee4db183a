// A team is the threads that share one row: part of a warp, a block, or a cluster of blocks. This
// file has their reductions and broadcasts.
#pragma once

#include <cstring>

#include "cuda/kernels/device.h"

namespace softlane::cuda {

/// Part of a warp, a block, or a cluster of blocks. Every thread of a block must make the same
/// calls, whether or not its team has a row.
class Team {
 public:
  /// `fits_warp` is for a caller that knows at compile time that the team has at most 32 threads.
  SOFTLANE_INLINE Team(int threads, int blocks, bool fits_warp = false)
      : threads_(threads), blocks_(blocks), spans_warps_(!fits_warp && threads > kWarpSize) {}

  /// The team's threads in this block, and this thread's place among them.
  SOFTLANE_INLINE int threads() const { return threads_; }
  SOFTLANE_INLINE int rank() const { return device::thread_index() & (threads_ - 1); }
  /// This block's place in the team.
  SOFTLANE_INLINE int block() const { return device::block_index() & (blocks_ - 1); }
  SOFTLANE_INLINE int blocks() const { return blocks_; }
  SOFTLANE_INLINE bool is_leader() const { return rank() == 0 && block() == 0; }

  // For a team of whole warps.

  SOFTLANE_INLINE int warps() const { return divide(threads_, kWarpSize); }
  SOFTLANE_INLINE int warp() const { return divide(rank(), kWarpSize); }
  SOFTLANE_INLINE static int lane() { return device::thread_index() & (kWarpSize - 1); }

  /// The team's number in the grid. A block's teams have neighbouring numbers.
  SOFTLANE_INLINE std::int64_t number() const {
    return std::int64_t{divide(device::block_index(), blocks_)} *
               divide(device::block_threads(), threads_) +
           divide(device::thread_index(), threads_);
  }

  /// Whether this thread is in the first of the team's warps in its block. Only that warp gets the
  /// result of reduce(), and so only it works out what a row's statistics come to.
  SOFTLANE_INLINE bool is_first_warp() const { return !spans_warps_ || rank() < kWarpSize; }

  /// What reduce() does, for a team of `lanes` threads within a warp.
  template <class T, class Join>
  SOFTLANE_INLINE static void reduce_lanes(T& value, int lanes, Join join) {
    // For a small value, the loop would cost twice as much as its body.
    if (sizeof(T) <= kPackBytes && lanes == kWarpSize) {
      SOFTLANE_UNROLL
      for (int step = 1; step < kWarpSize; step *= 2) join(value, device::shuffle_xor(value, step));
      return;
    }
    SOFTLANE_NO_UNROLL
    for (int step = 1; step < lanes; step *= 2) join(value, device::shuffle_xor(value, step));
  }

  /// Joins the `value` of the team's threads in this block with `join(value, other)`, in an order
  /// that the team's size fixes. If `join` commutes, all threads of the first warp get the same
  /// bits, and with kEveryWarp all others do too.
  template <bool kEveryWarp = false, class T, class Join>
  SOFTLANE_INLINE void reduce(T& value, Join join) {
    reduce_lanes(value, spans_warps_ ? kWarpSize : threads_, join);
    if (!spans_warps_) return;
    const int area = post(value);
    if (!kEveryWarp && !is_first_warp()) return;
    value = of_warp<T>(area);
    reduce_lanes(value, warps(), join);
  }

  /// For a `value` that is the same throughout a warp: lane i gets that of warp i % warps().
  template <class T>
  SOFTLANE_INLINE T gather_warps(const T& value) {
    return spans_warps_ ? of_warp<T>(post(value)) : value;
  }

  /// Gives the first warp's `value` to the block's other warps. No thread of the team in this block
  /// goes on before the first warp's earlier reads are complete.
  template <class T>
  SOFTLANE_INLINE void broadcast(T& value) {
    static_assert(sizeof(T) <= kExchangeBytes / 2);
    if (!spans_warps_) return device::sync_warp();
    const int area = next_area();
    if (rank() == 0) store(area, value);
    device::sync_block();
    value = load<T>(area);
  }

  // A cluster's blocks first open their mailboxes, in two steps that are for every thread. Whatever
  // is done between them hides the wait for the other blocks to start.
  //
  // An exchange is then for the first warp of each block, or for all warps, but for the same ones
  // each time. Exchanges take two mailboxes in turn, and need a barrier of the block between them.
  // A block that has got this block's part of one thus knows that the one before has been read.

  SOFTLANE_INLINE bool is_cluster() const { return blocks_ > 1; }

  /// One mailbox is enough for one exchange.
  SOFTLANE_INLINE void open_mailboxes(const Geometry& geometry, int count) const {
    if (rank() == 0) {
      SOFTLANE_UNROLL
      for (int i = 0; i < count; ++i) device::open_mailbox(mailbox_for(geometry, i));
    }
    device::arrive_at_cluster();
  }

  SOFTLANE_INLINE static void await_open_mailboxes() { device::wait_for_cluster(); }

  /// For the `value` of each block's first warp: lane i gets that of block i % blocks().
  template <class T>
  SOFTLANE_INLINE T gather_blocks(const Geometry& geometry, const T& value) {
    static_assert(sizeof(T) <= kMailSlotBytes);
    constexpr int kBytes = sizeof(Packs<T>);
    const int slots = exchange(geometry, kBytes, [&](int mailbox, int slot) SOFTLANE_INLINE_LAMBDA {
      if (rank() >= blocks_) return;
      for_each_pack(value, [&](int offset, const Raw& pack) {
        device::send(rank(), mailbox, slot + offset, pack);
      });
    });
    return load<T>(slots + (rank() & (blocks_ - 1)) * kBytes);
  }

  /// Joins those values. Each block's first thread gets the same bits, whether or not `join`
  /// commutes.
  template <class T, class Join>
  SOFTLANE_INLINE void reduce_blocks(const Geometry& geometry, T& value, Join join) {
    value = gather_blocks(geometry, value);
    reduce_lanes(value, blocks_, join);
  }

  /// For all warps: each lane gets the sum of that lane's `count` in the blocks' first warps. It
  /// has its own barrier.
  SOFTLANE_INLINE std::uint64_t add_over_blocks(const Geometry& geometry, std::uint64_t count) {
    if (!is_cluster()) return count;
    device::sync_block();
    const int own = lane() * int{sizeof(count)};
    const int slots =
        exchange(geometry, kWideMailSlotBytes, [&](int mailbox, int slot) SOFTLANE_INLINE_LAMBDA {
          SOFTLANE_NO_UNROLL
          for (int to = 0; is_first_warp() && to < blocks_; ++to) {
            device::send(to, mailbox, slot + own, count);
          }
        });
    std::uint64_t sum = 0;
    SOFTLANE_NO_UNROLL
    for (int from = 0; from < blocks_; ++from) {
      sum += device::load_shared<std::uint64_t>(slots + from * kWideMailSlotBytes + own);
    }
    return sum;
  }

 private:
  /// The bytes of a T in whole packs, which move 128 bits at a time.
  template <class T>
  struct Packs {
    static constexpr int kCount = (sizeof(T) + kPackBytes - 1) / kPackBytes;

    Raw pack[kCount];
  };

  /// Calls `f(offset, pack)` for each pack of the value.
  template <class T, class F>
  SOFTLANE_INLINE static void for_each_pack(const T& value, F&& f) {
    Packs<T> packs{};
    memcpy(&packs, &value, sizeof(T));
    SOFTLANE_UNROLL
    for (int i = 0; i < Packs<T>::kCount; ++i) f(i * kPackBytes, packs.pack[i]);
  }

  template <class T>
  SOFTLANE_INLINE static void store(int address, const T& value) {
    for_each_pack(
        value, [&](int offset, const Raw& pack) { device::store_shared(address + offset, pack); });
  }

  template <class T>
  SOFTLANE_INLINE static T load(int address) {
    Packs<T> packs;
    SOFTLANE_UNROLL
    for (int i = 0; i < Packs<T>::kCount; ++i) {
      packs.pack[i] = device::load_shared(address + i * kPackBytes);
    }
    T value;
    memcpy(static_cast<void*>(&value), &packs, sizeof(T));
    return value;
  }

  /// Leaves each warp's value in an area, which it returns once all are there.
  template <class T>
  SOFTLANE_INLINE int post(const T& value) {
    static_assert(sizeof(T) <= kExchangeSlotBytes);
    const int area = next_area();
    if (lane() == 0) store(area + warp() * kExchangeSlotBytes, value);
    device::sync_block();
    return area;
  }

  template <class T>
  SOFTLANE_INLINE T of_warp(int area) const {
    return load<T>(area + (lane() & (warps() - 1)) * kExchangeSlotBytes);
  }

  SOFTLANE_INLINE static int mailbox_for(const Geometry& geometry, int exchange) {
    return device::shared_start() + geometry.mailbox + exchange % 2 * geometry.mailbox_bytes;
  }

  /// `send(mailbox, slot)` fills this block's slot in every block. Returns the first slot, once
  /// all are filled here.
  template <class Send>
  SOFTLANE_INLINE int exchange(const Geometry& geometry, int slot_bytes, Send&& send) {
    const int mailbox = mailbox_for(geometry, exchanges_);
    if (rank() == 0) device::expect_mail(mailbox, blocks_ * slot_bytes);
    send(mailbox, mailbox + kPackBytes + block() * slot_bytes);
    device::await_mail(mailbox, exchanges_++ / 2);
    return mailbox + kPackBytes;
  }

  /// By a power of two.
  SOFTLANE_INLINE static int divide(int x, int divisor) { return x >> device::log2(divisor); }

  /// Exchanges take two areas in turn, so that each one's barrier also ends the last one's reads.
  SOFTLANE_INLINE int next_area() {
    area_ = kExchangeBytes / 2 - area_;
    return device::shared_start() + area_;
  }

  int threads_;
  int blocks_;
  bool spans_warps_;
  int area_ = 0;
  int exchanges_ = 0;
};

}  // namespace softlane::cuda
