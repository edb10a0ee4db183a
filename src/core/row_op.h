// What an op must supply for a back end to walk it over rows: load, reduce, finish, store.
//
// Two vector types appear. R holds one value for each of several rows. V holds several elements,
// of one row or of many, as the back end likes; the op sees them only through an accessor `at`:
//
//   at.input(i)         the elements of input i
//   at.row(r)           the per-row value r (an R), lined up with those elements
//   at.keep(v)          saves v for the store step, where at.kept() returns it
//   at.class_weight()   the weights of the elements' classes
//   at.class_index()    the indices of their classes, counted from the start of the block
//   at.is_label()       may take the place of class_index(): which class is the row's label
//   at.may_hold_label() false only if none of those is the Row's `label_index`
//   at.before_label()   optional, in the reduce step: which classes come before the row's label
//   at.without_padding(v)  optional: v, but 0 in lanes that lie outside the row
//
// A back end that has such lanes fills them with logits of -inf and with zeros for all else.
//
// An op is a template over R with these members:
//
//   kTraits                              see OpTraits
//   gather(at, shift, sums)              reduce: adds the elements' terms with sums.add(i, term)
//   summarize(shift, totals) -> Stats    what a block of classes comes to
//   merge(a, b) -> Stats                 joins two neighbouring blocks
//   finish(stats, inputs) -> Row         once per row; `inputs` are the op's per-row arguments
//   narrow(row, max, block_max, block)   optional: adapts a Row to one block of several
//   output(at, row) -> V                 store: the results for the elements
//   is_plain(), make_plain()             optional: tests and clears the options that its loops see
//
// A Row holds nothing but values of type R, and may end in a Shift named `shift`.
#pragma once

#include <cstdint>
#include <utility>

#include "core/exp.h"

namespace softlane::core {

/// Rows are reduced in blocks of this many classes, whatever the plan, so that threads can share a
/// row without changing its bits. A block of floats fits L1; joining it costs a few percent.
inline constexpr int kBlockClasses = 8192;

struct OpTraits {
  /// The inputs that have one element per logit.
  int inputs = 1;
  /// The sums that gather() adds to. With none, there is no reduce step.
  int sums = 1;
  /// Whether gather() needs the Shift of input 0.
  bool shifts = true;
  /// Whether gather() counts maximal entries with sums.count().
  bool counts = false;
  /// Whether output() uses at.kept() in place of input 0.
  bool keeps = false;
  /// Whether there is a store step.
  bool stores = true;
  /// Whether neither step has an exponential, so that memory alone sets the pace.
  bool is_linear = false;
  /// Whether it is a loss: it has per-row arguments, and looks at its classes' indices or weights.
  bool has_target = false;
  /// Whether the op has no per-row arguments or results.
  bool self_contained = false;
  /// Whether half-precision logits may take exponentials that are off by 2^-17. They may not where
  /// the terms of a result can cancel, so a loss must also be free of smoothing and `log_probs`.
  bool allows_fast_exp = false;
  /// Whether it takes a LoadStep.
  bool has_load_step = false;
  /// Whether its LoadStep may hide entries. It must keep 0 for those.
  bool masks = false;
  /// The sums start from this value and drop it at the end. One that no term's exponent exceeds
  /// makes them exact, but hides terms far below it.
  float seed = 0;
};

/// An array may not be empty.
constexpr int array_size(int sums) { return sums > 0 ? sums : 1; }

/// The sums of a block.
template <class V, int kSums>
struct Totals {
  Wide<V> sum[array_size(kSums)];
  V count;
};

/// Calls `f(i)` for each sum that the op adds to in this call, with the loop unrolled.
template <class Op, class F, int... I>
SOFTLANE_INLINE void for_each_sum(const Op& op, F&& f, std::integer_sequence<int, I...> /*sums*/) {
  [[maybe_unused]] int in_use = Op::kTraits.sums;
  if constexpr (requires { op.sums_in_use(); }) in_use = op.sums_in_use();
  ((I < in_use ? f(I) : void()), ...);
}

template <class Op, class F>
SOFTLANE_INLINE void for_each_sum(const Op& op, F&& f) {
  for_each_sum(op, f, std::make_integer_sequence<int, Op::kTraits.sums>());
}

/// Adds the sums of another part of the same block.
template <class Op, class V, int kSums>
SOFTLANE_INLINE void add_totals(const Op& op, Totals<V, kSums>& totals,
                                const Totals<V, kSums>& other) {
  for_each_sum(op,
               [&](int i) SOFTLANE_INLINE_LAMBDA { totals.sum[i] = totals.sum[i] + other.sum[i]; });
  if constexpr (Op::kTraits.counts) totals.count = totals.count + other.count;
}

/// Calls `loop(op)`. Most calls have no options, and get a copy of the loop that is free of them.
template <class Op, class Loop>
SOFTLANE_INLINE void specialize(const Op& op, Loop&& loop) {
  if constexpr (requires { op.is_plain(); }) {
    if (op.is_plain()) {
      Op plain = op;
      plain.make_plain();
      return loop(plain);
    }
  }
  loop(op);
}

template <class At, class V>
SOFTLANE_INLINE V without_padding(const At& at, const V& x) {
  if constexpr (requires { at.without_padding(x); }) {
    return at.without_padding(x);
  } else {
    return x;
  }
}

/// The `inputs` of an op that has no per-row arguments.
struct NoInputs {};

}  // namespace softlane::core
