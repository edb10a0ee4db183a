// The running sums of a row, and the order of additions that every geometry keeps to.
#pragma once

#include "cpu/kernels/tile.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// One partial sum per lane, for each of an op's sums. Terms are added in pairs, and each pair
/// joins a compensated sum, so the error does not grow with the width.
///
/// The order is fixed by the width alone. With w accumulators, accumulator i takes the classes i, i
/// + w, i + 2 w, and so on: in pairs while every accumulator has four left (two, if w is 1), then
/// singly. The accumulators are joined in a binary tree.
template <class Op, class V = Vec<typename RowVector<Op>::Real>>
class Sums {
 public:
  using Real = typename RowVector<Op>::Real;

  SOFTLANE_INLINE explicit Sums(const Op& op) {
    for_each_sum(op, [&](int i) SOFTLANE_INLINE_LAMBDA { sums_[i] = {V(kSeed), V(0)}; });
  }

  SOFTLANE_INLINE void add(int i, const V& term) {
    using One = Vec<Real>;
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

  SOFTLANE_INLINE DoubleWord<V> sum(int i) const { return {sums_[i].hi - V(kSeed), sums_[i].lo}; }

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

/// Like core::specialize(), but calls `loop(op, accumulate)`, where `accumulate(at, sums)` is the
/// op's with `shift`. That may be null if the loop accumulates nothing. With kSplits, the usual
/// copy of the loop is also free of the branch for an offset, which makes AVX2 spill the logits.
template <bool kSplits, class Op, class Loop>
SOFTLANE_INLINE void specialize_accumulate(const Op& op, const Shift<RowVector<Op>>* shift,
                                           Loop&& loop) {
  const auto run = [&](const Op own, bool may_have_offset) SOFTLANE_INLINE_LAMBDA {
    loop(own, [&](const auto& at, auto& sums) SOFTLANE_INLINE_LAMBDA {
      if (!may_have_offset && shift->has_offset) __builtin_unreachable();
      own.accumulate(at, *shift, sums);
    });
  };
  if constexpr (kSplits) {
    bool is_usual = shift == nullptr || !shift->has_offset;
    Op plain = op;
    if constexpr (core::HasPlainForm<Op>) {
      is_usual = is_usual && op.is_plain();
      plain.make_plain();
    }
    is_usual ? run(plain, false) : run(op, true);
  } else {
    specialize(op, [&](const Op& own) SOFTLANE_INLINE_LAMBDA { run(own, true); });
  }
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
