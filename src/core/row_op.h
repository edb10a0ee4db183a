// What an op must supply for a back end to walk it over rows: load, reduce, finish, store. The
// concept RowOp lists every hook, and AccessorModel what a hook may ask of the back end.
//
// Two vector types appear. R holds one value for each of several rows, and an op is a template over
// it. V holds several elements, of one row or of many, as the back end likes.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "core/exp.h"

namespace softlane::core {

/// Rows are reduced in blocks of this many classes, whatever the plan, so that threads can share a
/// row without changing its bits. A block of floats fits L1; joining it costs a few percent.
inline constexpr int kBlockClasses = 8192;

/// What the array that a LoadStep adds to the logits means to an op.
enum class Addend {
  kNone,
  /// It is added, but where it is -inf the entry is hidden, whatever it held. The op must keep 0
  /// for hidden entries, as a back end may skip them.
  kMask,
  /// It is added.
  kBias,
  /// It is input 1, which multiplies the exponentials. A factor of 0 hides its entry.
  kFactor,
};

struct OpTraits {
  /// The inputs that have one element per logit.
  int inputs = 1;
  /// The sums that accumulate() adds to. With none, there is no reduce step.
  int sums = 1;
  /// Whether accumulate() needs the Shift of input 0.
  bool shifts = true;
  /// Whether accumulate() counts maximal entries with sums.count().
  bool counts = false;
  /// Whether output() uses at.kept() in place of input 0.
  bool keeps = false;
  /// Whether there is a store step.
  bool stores = true;
  /// Whether neither step has an exponential, so that memory alone sets the pace.
  bool memory_bound = false;
  /// Whether it is a loss: it has per-row arguments, and looks at its classes' indices or weights.
  bool has_target = false;
  /// Whether the op has no per-row arguments or results.
  bool no_row_arguments = false;
  /// Whether half-precision logits may take exponentials that are off by 2^-17. They may not where
  /// the terms of a result can cancel, so a loss must also be free of smoothing and `log_probs`.
  bool allows_fast_exp = false;
  /// With kCoarse, the sums need no compensation either: their `lo` parts mean nothing.
  ExpPrecision precision = ExpPrecision::kFine;
  /// Whether a CPU takes another form of the op where logits and results are in half precision.
  bool has_coarse_form = false;
  /// Whether it takes a LoadStep.
  bool has_load_step = false;
  Addend addend = Addend::kNone;
  /// Whether it always computes in float64, and so needs no other kernels.
  bool is_double_only = false;
  /// The sums start from this value and drop it at the end. One that no term's exponent exceeds
  /// makes them exact, but hides terms far below it.
  float seed = 0;
};

/// An array may not be empty.
constexpr int array_size(int sums) { return sums > 0 ? sums : 1; }

/// The sums of a block.
template <class V, int kSums>
struct Totals {
  DoubleWord<V> sum[array_size(kSums)];
  V count;
};

/// The `inputs` of an op that has no per-row arguments.
struct NoInputs {};

/// What an op sees of some elements. Each back end has types with these members; this one only
/// stands for them in the concept below. Lanes outside the row hold logits of -inf and zeros for
/// all else.
template <class V>
struct AccessorModel {
  using Value = V;

  /// The elements of input i, after its load step.
  V input(int i) const;
  /// A per-row value, lined up with those elements.
  V row(const V& value) const;
  /// The same as one number. Only an accessor whose elements are all of one row may have it.
  RealOf<V> row_number(const V& value) const;
  /// Saves values for the store step, where kept() returns them.
  void keep(const V& values) const;
  V kept() const;

  /// False only if all of `x` is below `top`. An accessor may lack it.
  bool may_hold_maximum(const V& x, const V& top) const;

  // The rest is for an op with a target.

  V class_weight() const;
  /// The elements' classes, counted from the start of the block. An accessor that knows the label
  /// has is_label(), which returns a mask, instead.
  V class_index() const;
  /// False only if none of those classes is the Row's `label_index`.
  bool may_hold_label() const;
  /// Which classes come before the row's label. It is for the reduce step of an entropy.
  typename V::Mask before_label() const;
  /// `x`, but 0 in lanes outside the row. An accessor without such lanes may lack it.
  V without_padding(const V& x) const;
};

/// What the reduce step adds to.
template <class V>
struct SumsModel {
  void add(int i, const V& term);
  /// Adds 1 to Totals::count for each lane that is set.
  void count(const typename V::Mask& mask);
};

template <class Op>
struct InputsOf {
  using Type = NoInputs;
};

template <class Op>
requires requires { typename Op::Inputs; }
struct InputsOf<Op> {
  using Type = typename Op::Inputs;
};

/// An op whose Row depends on the block: rescale_for_block(row, row_max, block_max, block).
template <class Op>
concept HasBlockRows = requires {
  &Op::rescale_for_block;
};

/// An op with options in its loops. is_plain() says that none is in use, and make_plain() turns
/// them into constants.
template <class Op>
concept HasPlainForm = requires(Op op) {
  { op.is_plain() } -> std::same_as<bool>;
  op.make_plain();
};

/// An op whose options may leave its last sums unused.
template <class Op>
concept HasSpareSums = requires(const Op op) {
  { op.sums_in_use() } -> std::same_as<int>;
};

/// The hooks of an op whose per-row values are of type R. It may also meet the three concepts
/// above. Its data members, which are its options, must not depend on R. A Row holds nothing but
/// values of type R, and may end in a Shift named `shift`.
template <class Op, class R>
concept RowOp = std::is_trivially_copyable_v<Op> &&
    requires(const Op op, AccessorModel<R> at, SumsModel<R> sums, Shift<R> shift,
             Totals<R, Op::kTraits.sums> totals, typename Op::Stats stats,
             typename InputsOf<Op>::Type inputs) {
  { Op::kTraits } -> std::convertible_to<OpTraits>;
  // Reduce: adds the elements' terms to the sums.
  op.accumulate(at, shift, sums);
  // The statistics of a block of classes.
  { op.summarize(shift, totals) } -> std::same_as<typename Op::Stats>;
  // Joins two neighbouring blocks, as an online softmax does.
  { op.merge(stats, stats) } -> std::same_as<typename Op::Stats>;
  // Runs once for each row, with the op's per-row arguments.
  { op.finish(stats, inputs) } -> std::same_as<typename Op::Row>;
} &&(!Op::kTraits.stores ||
     requires(const Op op, AccessorModel<R> at, typename Op::Row row) {
       // Store: the results for the elements.
       { op.output(at, row) } -> std::same_as<R>;
     }) &&
    (!Op::kTraits.keeps || HasBlockRows<Op>);

/// Calls `f(i)` for each sum that the op adds to in this call, with the loop unrolled.
template <class Op, class F, int... I>
SOFTLANE_INLINE void for_each_sum(const Op& op, F&& f, std::integer_sequence<int, I...> /*sums*/) {
  [[maybe_unused]] int in_use = Op::kTraits.sums;
  if constexpr (HasSpareSums<Op>) in_use = op.sums_in_use();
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

template <class At, class V>
SOFTLANE_INLINE V without_padding(const At& at, const V& x) {
  if constexpr (requires { at.without_padding(x); }) {
    return at.without_padding(x);
  } else {
    return x;
  }
}

}  // namespace softlane::core
