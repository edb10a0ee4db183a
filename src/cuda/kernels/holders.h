// The two places where a team holds a slice: in registers and in shared memory.
//
// Of a team of n threads, thread t has the packs t, t + n, t + 2 n and so on, so that a warp's
// accesses are adjacent. No thread touches another's packs, and so none of this needs a barrier.
// Each holder has:
//
//   span                           the slice at hand
//   for_each_input(f)              calls f(i) for each input
//   load(i, memory, padding)       starts to fetch the slice of input i
//   await()                        ends the fetches
//   for_each_pack(f)               calls f(slot, position) for this thread's packs
//   for_each_end_pack(f)           the same, at least for those that the row does not fill
//   input(i, slot)                 a pack as it was loaded
//   keep(slot, values), kept(slot) a pack in the compute type, which may take the place of input 0
//   store(memory, position, values)
#pragma once

#include "cuda/kernels/row_memory.h"
#include "cuda/kernels/team.h"

namespace softlane::cuda {

/// For whole rows of Access::kPacks with no skew, and teams within a warp.
template <class T, int kInputs>
class InRegisters {
  using V = Pack<T>;

 public:
  using Element = T;
  static constexpr bool kHoldsWholeRows = true;

  SOFTLANE_INLINE InRegisters(const Geometry& /*geometry*/, const Team& team) : team_(team) {}

  Span span;

  template <class F>
  SOFTLANE_INLINE void for_each_pack(F&& f) const {
    SOFTLANE_UNROLL
    for (int slot = 0; slot < kRegisterPacks; ++slot) {
      const int position = (slot * team_.threads() + team_.rank()) * V::kSize;
      if (position < span.end) f(slot, position);
    }
  }

  template <class F>
  SOFTLANE_INLINE void for_each_end_pack(F&& f) const {
    for_each_pack(f);
  }

  template <class F>
  SOFTLANE_INLINE static void for_each_input(F&& f) {
    SOFTLANE_UNROLL
    for (int i = 0; i < kInputs; ++i) f(i);
  }

  SOFTLANE_INLINE void load(int i, const RowMemory<T>& memory, typename V::Real padding) {
    for_each_pack(
        [&](int slot, int position) { inputs_[i][slot] = memory.load(position, padding); });
  }

  SOFTLANE_INLINE static void await() {}
  SOFTLANE_INLINE Raw input(int i, int slot) const { return inputs_[i][slot]; }
  SOFTLANE_INLINE void keep(int slot, const V& values) { kept_[slot] = values; }
  SOFTLANE_INLINE V kept(int slot) const { return kept_[slot]; }

  SOFTLANE_INLINE static void store(const RowMemory<T>& memory, int position, const V& values) {
    memory.store(position, values);
  }

 private:
  Team team_;
  Raw inputs_[kInputs][kRegisterPacks];
  V kept_[kRegisterPacks];
};

/// For any rows. Each input has a *plane*, in which the block's threads lie side by side, so that
/// no access meets a bank conflict. Kept values replace input 0. For half types they are twice its
/// size, and the rest has one more plane.
template <class T, int kInputs>
class InSharedMemory {
  using V = Pack<T>;
  using Real = typename V::Real;

 public:
  using Element = T;
  static constexpr bool kHoldsWholeRows = false;

  SOFTLANE_INLINE InSharedMemory(const Geometry& geometry, const Team& team)
      : first_slot_(device::in_register(device::shared_start() + kExchangeBytes +
                                        device::thread_index() * kPackBytes)),
        plane_bytes_(geometry.plane_bytes),
        team_(team) {}

  Span span;

  template <class F>
  SOFTLANE_INLINE void for_each_pack(F&& f) const {
    SOFTLANE_NO_UNROLL
    for (Cursor at = first(); at.position < span.end; advance(at)) f(at.slot, at.position);
  }

  template <class F>
  SOFTLANE_INLINE void for_each_end_pack(F&& f) const {
    if (span.begin == 0 && span.end % V::kSize == 0) return;
    Cursor at = first();
    if (at.position >= span.end) return;
    f(at.slot, at.position);
    advance(at, (span.end - 1 - at.position) >> device::log2(team_.threads() * V::kSize));
    f(at.slot, at.position);
  }

  template <class F>
  SOFTLANE_INLINE static void for_each_input(F&& f) {
    SOFTLANE_NO_UNROLL
    for (int i = 0; i < kInputs; ++i) f(i);
  }

  SOFTLANE_INLINE void load(int i, const RowMemory<T>& memory, Real padding) const {
    const int plane = i * plane_bytes_;
    if (memory.access() == Access::kAnyhow) {
      return for_each_pack([&](int slot, int position) {
        device::store_shared(plane + slot, memory.gather_anyhow(position, padding));
      });
    }
    // The packs that move in one piece go first, as those loads need not be waited for.
    Cursor at = first();
    Cursor resume = at;
    const int skew = memory.skew();
    const int margin = skew != 0 ? V::kSize : 0;
    if (memory.access() == Access::kPacks) {
      while (at.position < span.begin + margin) advance(at);
      resume = at;
      const int last = span.end - margin - V::kSize;
      if (skew == 0) {
        copy(plane, memory, resume, last);
      } else {
        load_skewed(plane, memory, resume, last);
      }
    }
    gather(plane, memory, padding, at.position, resume);
  }

  SOFTLANE_INLINE static void await() { device::await_copies(); }

  SOFTLANE_INLINE Raw input(int i, int slot) const {
    return device::load_shared(i * plane_bytes_ + slot);
  }

  /// For a team that is the whole block, and after a barrier: any thread's pack of input 0.
  SOFTLANE_INLINE static Raw pack_at(int index) {
    return device::load_shared(device::shared_start() + kExchangeBytes + index * kPackBytes);
  }

  SOFTLANE_INLINE void keep(int slot, const V& values) const {
    SOFTLANE_UNROLL
    for (int piece = 0; piece < kKeptPieces; ++piece) {
      const auto part = Kept::generate([&](int i) { return values.lane[piece * Kept::kSize + i]; });
      device::store_shared(kept_plane(piece) + slot, encode<Real>(part));
    }
  }

  SOFTLANE_INLINE V kept(int slot) const {
    return join_pieces<V, Kept>([&](int piece) SOFTLANE_INLINE_LAMBDA {
      return decode<Real>(device::load_shared(kept_plane(piece) + slot));
    });
  }

  /// An output of Access::kPacks has no skew, as it is what the row was cut by.
  SOFTLANE_INLINE void store(const RowMemory<T>& memory, int position, const V& values) const {
    if (memory.access() == Access::kPacks && span.has_all(position, V::kSize)) [[likely]] {
      return device::store_global(memory.address(position), encode<T>(values));
    }
    memory.scatter(position, values);
  }

 private:
  using Kept = Pack<Real>;
  static constexpr int kKeptPieces = V::kSize / Kept::kSize;
  /// The packs that are fetched through registers at once, to have enough bytes in flight.
  static constexpr int kBatch = 2;

  /// One of this thread's packs. Its slot is its address in the first plane.
  struct Cursor {
    int slot;
    int position;
  };

  SOFTLANE_INLINE Cursor first() const { return {first_slot_, team_.rank() * V::kSize}; }

  SOFTLANE_INLINE void advance(Cursor& at, int packs = 1) const {
    at.slot += packs * device::block_threads() * kPackBytes;
    at.position += packs * team_.threads() * V::kSize;
  }

  SOFTLANE_INLINE int kept_plane(int piece) const { return piece * kInputs * plane_bytes_; }

  // These two load from `at` on, up to position `last`, and move `at` past those packs.

  SOFTLANE_INLINE void copy(int plane, const RowMemory<T>& memory, Cursor& at, int last) const {
    constexpr int kUnroll = 4;
    const int step = team_.threads() * V::kSize;
    const std::byte* from = memory.address(at.position);
    const auto copy_next = [&]() SOFTLANE_INLINE_LAMBDA {
      device::copy_pack(plane + at.slot, from);
      from += static_cast<unsigned>(team_.threads() * kPackBytes);
      advance(at);
    };
    SOFTLANE_NO_UNROLL
    while (at.position <= last - (kUnroll - 1) * step) {
      SOFTLANE_UNROLL
      for (int i = 0; i < kUnroll; ++i) copy_next();
    }
    SOFTLANE_NO_UNROLL
    while (at.position <= last) copy_next();
  }

  SOFTLANE_INLINE void load_skewed(int plane, const RowMemory<T>& memory, Cursor& at,
                                   int last) const {
    Cursor second = at;
    SOFTLANE_NO_UNROLL
    for (advance(second); second.position <= last; advance(at, 2), advance(second, 2)) {
      const Raw packs[] = {memory.load_skewed(at.position), memory.load_skewed(second.position)};
      device::store_shared(plane + at.slot, packs[0]);
      device::store_shared(plane + second.slot, packs[1]);
    }
    if (at.position <= last) {
      device::store_shared(plane + at.slot, memory.load_skewed(at.position));
      advance(at);
    }
  }

  /// Gathers this thread's packs, but for those from position `skip` up to `resume`.
  SOFTLANE_INLINE void gather(int plane, const RowMemory<T>& memory, Real padding, int skip,
                              const Cursor& resume) const {
    Cursor at = first();
    if (at.position == skip) at = resume;
    SOFTLANE_NO_UNROLL
    while (at.position < span.end) {
      int slots[kBatch];
      int positions[kBatch];
      SOFTLANE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        slots[i] = at.slot;
        positions[i] = at.position;
        advance(at);
        if (at.position == skip) at = resume;
      }
      Raw packs[kBatch];
      memory.gather(positions, padding, packs);
      SOFTLANE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (positions[i] < span.end) device::store_shared(plane + slots[i], packs[i]);
      }
    }
  }

  int first_slot_;
  int plane_bytes_;
  Team team_;
};

}  // namespace softlane::cuda
