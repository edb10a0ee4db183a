// From logits to tokens, without a sort. The classes are the last dim, and the "batch shape" is the
// shape of the logits without it. Devices, dtypes and errors are as in ops.h.
//
// The penalties and masks come first, then the temperature, top-k, top-p and min-p, each on what
// the one before has left. Equal logits stay or go together. A row with NaN or +inf, or with only
// -inf, is an error. On a GPU that error, and one in an option that is an array, comes later (see
// cuda.h), and the row gets tokens of -1 and values of NaN.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "softlane/context.h"
#include "softlane/view.h"

namespace softlane::ops {

/// One number, or a view that broadcasts to the batch shape and is on the device of the logits.
template <class T>
struct PerRow {
  // NOLINTBEGIN(google-explicit-constructor): an option is written as either
  PerRow(T value) : number(value) {}
  PerRow(const View& values) : view(values) {}
  // NOLINTEND(google-explicit-constructor)

  T number{};
  std::optional<View> view;
};

/// Set fields by name: later releases may add more.
struct Filters {
  /// What the logits are divided by, from 1e-18 to 1e18. In `sample`, 0 takes the first largest
  /// one.
  PerRow<double> temperature = 1.0;
  /// Keeps the k largest logits, and all that equal the last of them. 0 keeps all.
  PerRow<std::int64_t> top_k = 0;
  /// Keeps the fewest largest values whose probabilities reach it.
  PerRow<double> top_p = 1.0;
  /// Keeps what has at least this share of the largest probability.
  PerRow<double> min_p = 0.0;

  // These apply before all of the above, in this order. Each view broadcasts to the batch shape,
  // and has a last dim of its own.

  /// It is added to the logits, and -inf in it suppresses a class.
  std::optional<View> logit_bias = std::nullopt;
  /// The integer tokens that the three penalties apply to. Negative ones are padding.
  std::optional<View> history = std::nullopt;
  /// It divides a positive logit and multiplies a negative one, once for each distinct token.
  PerRow<double> repetition_penalty = 1.0;
  /// The first is subtracted once for each occurrence, and the second once for each distinct token.
  PerRow<double> frequency_penalty = 0.0;
  PerRow<double> presence_penalty = 0.0;
  /// int32. Class c is allowed where bit c % 32 of word c / 32 is set, and not past the last word.
  std::optional<View> bitmask = std::nullopt;
};

/// A row's draw depends on these, and on the row's number unless `seed` is a view of rank 1 or
/// more. So a row with its own seed gives the same token in any batch. Step `offset` for each new
/// token.
struct Randomness {
  PerRow<std::int64_t> seed = 0;
  PerRow<std::int64_t> offset = 0;
};

/// Draws one class for each row. `token` is int64. `logprob` gets its log-probability among the
/// classes that the filters keep. Both have the batch shape.
void sample(const View& logits, const MutableView& token, const std::optional<MutableView>& logprob,
            const Filters& filters, const Randomness& randomness, const Context& context = {});

/// out = logits / temperature where the filters keep a class, and -inf elsewhere. At least
/// `min_keep` finite logits stay.
void filter_logits(const View& logits, const MutableView& out, const Filters& filters,
                   std::int64_t min_keep = 1, const Context& context = {});

/// The largest log-probabilities of each row and their classes, best first, with the lower class
/// first among equals. Both have the batch shape and a last dim of k. `indices` is int64.
void top_logprobs(const View& logits, const MutableView& values, const MutableView& indices,
                  const PerRow<double>& temperature = 1.0, const Context& context = {});

/// The shape of the results of top_logprobs, or without a `k` of those of `sample`. An error
/// names `op`, if that is given.
Dims selection_shape(const View& logits, std::optional<std::int64_t> k = std::nullopt,
                     std::string_view op = {});

}  // namespace softlane::ops
