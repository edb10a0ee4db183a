// The running sums of a row, and the order of additions that every geometry keeps to.
#pragma once

#include "cpu/kernels/tile.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// One partial sum per lane, for each of an op's sums. Terms are added in pairs, and each pair
/// joins a compensated (Kahan) sum, so the error does not grow with the width.
///
/// The order is fixed by the width alone. With n accumulators, accumulator i takes every n-th class
/// from class i on: in pairs while every accumulator has four left (two, if n is 1), then singly.
/// The accumulators are joined in a binary tree.
template <class Op, class V = Vec<typename RowVector<Op>::Real>>
class Sums {
 public:
  using Real = typename RowVector<Op>::Real;

  SOFTLANE_INLINE explicit Sums(const Op& op) {
    for_each_sum(op, [&](int i) SOFTLANE_INLINE_LAMBDA { sums_[i] = {V(kSeed), V(0)}; });
  }

  SOFTLANE_INLINE void add(int i, const V& term) {
    using One = Vec<Real>;
    if constexpr (Op::kTraits.precision == core::ExpPrecision::kCoarse) {
      // An accumulator takes at most 1024 pairs, so this is off by less than a coarse term is.
      sums_[i].hi = sums_[i].hi + term;
      return;
    }
    // A register at a time: on AVX2, four at once would spill in the middle of the chain.
#pragma GCC unroll 4
    for (int k = 0; k < V::kRegisters; ++k) {
      const DoubleWord<One> next = core::fast_two_sum(One(sums_[i].hi.part[k]), One(term.part[k]));
      sums_[i].hi.part[k] = next.hi.part[0];
      sums_[i].lo.part[k] += next.lo.part[0];
    }
  }

  SOFTLANE_INLINE void add(int i, const Quad<Real>& terms) requires(V::kRegisters == 1) {
    add(i, V(terms.part[0] + terms.part[1]));
    add(i, V(terms.part[2] + terms.part[3]));
  }

  SOFTLANE_INLINE void add(int i, const Registers<Real, 0, 1>& pair) requires(V::kRegisters == 1) {
    add(i, V(pair.part[0] + pair.part[1]));
  }

  template <class Mask>
  SOFTLANE_INLINE void count(const Mask& mask) {
    tally_.add(mask);
  }

  SOFTLANE_INLINE DoubleWord<V> sum(int i) const {
    return {kSeed != 0 ? sums_[i].hi - V(kSeed) : sums_[i].hi, sums_[i].lo};
  }

  SOFTLANE_INLINE V count() const { return tally_.total(); }

  SOFTLANE_INLINE void get(const Op& op, Totals<V, Op::kTraits.sums>& totals) const {
    for_each_sum(op, [&](int i) SOFTLANE_INLINE_LAMBDA { totals.sum[i] = sum(i); });
    if (Op::kTraits.counts) totals.count = count();
  }

 private:
  static constexpr Real kSeed = Op::kTraits.seed;

  DoubleWord<V> sums_[core::array_size(Op::kTraits.sums)]{};
  Tally<V> tally_;
};

/// The same, but the pairs of the exponentials join their sum only at the next catch_up(). They
/// come at the end of a long chain, and a processor overlaps more of a loop if nothing waits for
/// them.
template <class Op>
class DeferredSums : public Sums<Op> {
  using Real = typename RowVector<Op>::Real;
  using V = Vec<Real>;
  static constexpr bool kDefers = Op::kTraits.shifts;

 public:
  using Sums<Op>::Sums;

  SOFTLANE_INLINE void add(int i, const Quad<Real>& terms) {
    if (!kDefers || i > 0) return Sums<Op>::add(i, terms);
    pairs_[0] = V(terms.part[0] + terms.part[1]);
    pairs_[1] = V(terms.part[2] + terms.part[3]);
  }

  /// Must follow each Quad, before any other terms.
  SOFTLANE_INLINE void catch_up() {
    if (!kDefers) return;
    Sums<Op>::add(0, pairs_[0]);
    Sums<Op>::add(0, pairs_[1]);
  }

 private:
  V pairs_[2];
};

/// Whether the copies of the loops that kSpecializes asks for serve. `shift` may be null.
template <class Op>
SOFTLANE_INLINE bool is_plain(const Op& op, const Shift<RowVector<Op>>* shift) {
  if (Op::kTraits.shifts && shift != nullptr && shift->has_offset) return false;
  if constexpr (core::HasPlainForm<Op>) return op.is_plain();
  return true;
}

/// Calls `loop(op)`, in a copy of its own for an op without options.
template <class Op, class Loop>
SOFTLANE_INLINE void specialize(const Op& op, Loop&& loop) {
  if constexpr (kSpecializes<Op> && core::HasPlainForm<Op>) {
    if (op.is_plain()) {
      Op plain = op;
      plain.make_plain();
      return loop(plain);
    }
  }
  loop(op);
}

// Where each lane holds a different row, the functions below take the accumulators one after
// another.

/// The classes that are added in pairs: the first so many.
SOFTLANE_INLINE int paired_classes(int classes, int accumulators) {
  return classes & -((accumulators == 1 ? 2 : 4) * accumulators);
}

/// Goes through the classes of one accumulator in the order of Sums.
template <class Pair, class Single>
SOFTLANE_INLINE void for_each_term(int accumulator, int accumulators, int classes, Pair&& pair,
                                   Single&& single) {
  const int paired_end = paired_classes(classes, accumulators);
  int c = accumulator;
  for (; c < paired_end; c += 2 * accumulators) pair(c, c + accumulators);
  for (; c < classes; c += accumulators) single(c);
}

/// Takes the terms of two classes, one after the other, and adds them to the sums as a pair.
template <class Op>
struct PairedSums {
  using R = RowVector<Op>;

  Sums<Op, R>& sums;
  bool is_second = false;
  R held[Op::kTraits.sums]{};

  SOFTLANE_INLINE void add(int i, const R& term) {
    if (is_second) {
      sums.add(i, held[i] + term);
    } else {
      held[i] = term;
    }
  }
  SOFTLANE_INLINE void count(const typename R::Mask& mask) { sums.count(mask); }
};

/// `accumulate(c, sums)` adds the terms of class c.
template <class Op, class Accumulate>
SOFTLANE_INLINE void add_pair(Sums<Op, RowVector<Op>>& sums, int first, int second,
                              Accumulate&& accumulate) {
  PairedSums<Op> pair{sums};
  accumulate(first, pair);
  pair.is_second = true;
  accumulate(second, pair);
}

/// Joins totals[0], totals[stride], and so on for each accumulator, into totals[0].
template <class Op>
void join_accumulators(const Op& op, Totals<RowVector<Op>, Op::kTraits.sums>* totals,
                       int accumulators, std::ptrdiff_t stride) {
  for (int step = 1; step < accumulators; step *= 2) {
    for (int accumulator = 0; accumulator < accumulators; accumulator += 2 * step) {
      add_totals(op, totals[accumulator * stride], totals[(accumulator + step) * stride]);
    }
  }
}

}  // namespace softlane::cpu::SOFTLANE_ISA
