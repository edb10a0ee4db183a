// A row of logits whose passes visit only the packs that matter to them.
//
// Each warp has a run of the slice's packs, and a list of those in it that reach a threshold. A
// sampler's thresholds mostly rise, so each list is made from the one before. Lists are in the
// order of the classes, and so are the warps and the blocks.
#pragma once

#include "cuda/kernels/held_row.h"

namespace softlane::cuda {

template <class T>
class ListedRow {
  using Real = core::ComputeType<T>;
  using Held = HeldRow<T, 1>;
  static constexpr int kSize = Pack<T>::kSize;

 public:
  /// `lists` is where they lie in shared memory.
  SOFTLANE_INLINE ListedRow(const RowArguments& a, const Team& team, std::int64_t row, int lists)
      : held_(a, team, row),
        run_(a.geometry.plane_bytes / kPackBytes >> device::log2(team.warps())),
        first_(team.warp() * run_),
        list_(device::shared_start() + lists + first_ * kEntryBytes) {}

  SOFTLANE_INLINE Held& held() { return held_; }
  SOFTLANE_INLINE int slices() const { return held_.slices(); }
  SOFTLANE_INLINE const Span& span() const { return held_.holder().span; }

  /// Every thread of the block must make the same calls of this and of enter().
  SOFTLANE_INLINE void hold(int slice) {
    if (held_.holds(slice)) return;
    if (slices() > 1) device::sync_block();
    held_.hold(slice);
    device::sync_block();
    list_all();
  }

  /// Turns to a slice, and lists at least its packs that have a logit from `lowest` up.
  SOFTLANE_INLINE void enter(int slice, Real lowest) {
    hold(slice);
    if (lowest < floor_) list_all();
    if (lowest > floor_ && lowest > -core::Constants<Real>::kLargest) narrow(lowest);
  }

  /// The length of this warp's list.
  SOFTLANE_INLINE int listed() const { return listed_; }

  /// The number in the slice of the pack that is i-th on it.
  SOFTLANE_INLINE int entry(int i) const {
    return is_whole() ? first_ + i : device::load_shared<std::uint16_t>(list_ + i * kEntryBytes);
  }

  SOFTLANE_INLINE static Pack<T> logits(int pack) { return decode<T>(Held::Holder::pack_at(pack)); }

  /// Calls `f(logits)` for this thread's share of the list.
  template <class F>
  SOFTLANE_INLINE void for_each_listed(F&& f) const {
    SOFTLANE_NO_UNROLL
    for (int i = Team::lane(); i < listed_; i += kWarpSize) f(logits(entry(i)));
  }

  /// The same, for a list that has all packs.
  template <class F>
  SOFTLANE_INLINE void for_each_of_all(F&& f) const {
    const int end = first_ + listed_;
    SOFTLANE_NO_UNROLL
    for (int pack = first_ + Team::lane(); pack < end; pack += kWarpSize) f(logits(pack));
  }

  /// As for_each_listed(), in every slice.
  template <class F>
  SOFTLANE_INLINE void for_each_from(Real lowest, F&& f) {
    SOFTLANE_NO_UNROLL
    for (int slice = 0; slice < slices(); ++slice) {
      enter(slice, lowest);
      for_each_listed(f);
    }
  }

 private:
  static constexpr int kEntryBytes = sizeof(std::uint16_t);

  /// If so, the list is not written down.
  SOFTLANE_INLINE bool is_whole() const { return floor_ == -core::infinity<Real>(); }

  SOFTLANE_INLINE void list_all() {
    const int left = (span().end + kSize - 1) / kSize - first_;
    listed_ = left < run_ ? left : run_;
    floor_ = -core::infinity<Real>();
  }

  SOFTLANE_INLINE void narrow(Real lowest) {
    const auto earlier_lanes =
        static_cast<std::uint32_t>(device::in_register(static_cast<int>((1U << Team::lane()) - 1)));
    int kept = 0;
    const auto keep_if = [&](bool stays, int pack) SOFTLANE_INLINE_LAMBDA {
      const std::uint32_t votes = device::ballot(stays);
      const int place = kept + device::popcount(votes & earlier_lanes);
      if (stays)
        device::store_shared(list_ + place * kEntryBytes, static_cast<std::uint16_t>(pack));
      kept += device::popcount(votes);
    };
    const auto reaches = [&](int pack) SOFTLANE_INLINE_LAMBDA {
      return largest_in<T>(Held::Holder::pack_at(pack)) >= lowest;
    };
    // Other lanes may still be reading the list.
    device::sync_warp();
    int first = 0;
    if (is_whole()) {
      SOFTLANE_NO_UNROLL
      for (; first + kWarpSize <= listed_; first += kWarpSize) {
        const int pack = first_ + Team::lane() + first;
        keep_if(reaches(pack), pack);
      }
    }
    SOFTLANE_NO_UNROLL
    for (; first < listed_; first += kWarpSize) {
      const bool exists = first + Team::lane() < listed_;
      const int pack = entry(exists ? first + Team::lane() : first);
      device::sync_warp();
      keep_if(exists && reaches(pack), pack);
    }
    device::sync_warp();
    listed_ = kept;
    floor_ = lowest;
  }

  Held held_;
  /// This warp's run of packs, and the address of its list.
  int run_;
  int first_;
  int list_;
  int listed_ = 0;
  /// The threshold that the list was made for.
  Real floor_ = -core::infinity<Real>();
};

}  // namespace softlane::cuda
