// From hidden states to tokens. Devices, dtypes and errors are as in sampling.h, and the "batch
// shape" is the shape of the hidden states without their last dim.
#pragma once

#include <memory>

#include "softlane/sampling.h"

namespace softlane::ops {

/// With x = hidden weight^T + bias, the logits are scale x, or softcap tanh(scale x / softcap). Set
/// fields by name: later releases may add more.
struct DecodingOptions {
  double scale = 1;
  std::optional<double> softcap = std::nullopt;
  /// What the operands are rounded to as they are read, as under autocast. Without it, they must
  /// all have the weight's dtype.
  std::optional<DType> dtype = std::nullopt;
  /// Whether x and each step after it are rounded to the operands' dtype, as a model in half
  /// precision rounds them. The logits then have the model's ties.
  bool rounds_logits = false;
  /// Whether the head reads the caller's weight, and keeps no copy but the one in int8. That memory
  /// must then stay, and each change to it needs an update() before the next call.
  bool borrows_weight = false;
};

/// An output layer for decoding. On a CPU it keeps an int8 copy of its weight, whose scan proves
/// that most classes cannot matter, and scores only the others. That changes only the time: the
/// results are those of `logits` followed by the functions of sampling.h.
///
/// Its const functions may be called from several threads at once.
class DecodingHead {
 public:
  /// `weight` is classes by features.
  explicit DecodingHead(const View& weight, const std::optional<View>& bias = std::nullopt,
                        const DecodingOptions& options = {}, const Context& context = {});
  DecodingHead(DecodingHead&&) noexcept;
  DecodingHead& operator=(DecodingHead&&) noexcept;
  ~DecodingHead();

  /// Takes new values, of the same shapes and on the same device. It reads the weight once, and
  /// makes again only those parts of the int8 copy that have changed.
  void update(const View& weight, const std::optional<View>& bias = std::nullopt,
              const Context& context = {});

  /// All of them. `out` has the batch shape and then the classes.
  void logits(const View& hidden, const MutableView& out, const Context& context = {}) const;

  /// As top_logprobs, but the values are logits.
  void top_logits(const View& hidden, const MutableView& values, const MutableView& indices,
                  const Context& context = {}) const;

  void sample(const View& hidden, const MutableView& token,
              const std::optional<MutableView>& logprob, const Filters& filters,
              const Randomness& randomness, const Context& context = {}) const;

  /// A view that is not to be read, with the shape, the dtype and the device of the logits of
  /// `hidden`. They are float32, or float64 for such a weight. An error names `op`.
  View layout_of_logits(std::string_view op, const View& hidden) const;

  struct Statistics {
    /// The calls of top_logits and sample that were screened, and those that read the whole weight.
    std::int64_t screened_calls;
    std::int64_t full_calls;
    /// Of the int8 copy.
    std::size_t copy_bytes;
  };
  Statistics statistics() const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace softlane::ops
