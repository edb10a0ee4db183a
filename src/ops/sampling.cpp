// Sampling, its filters alone, and the best log-probabilities.
#include "softlane/sampling.h"

#include "ops/last_dim.h"
#include "ops/selection_call.h"

namespace softlane::ops {

Dims selection_shape(const View& logits, std::optional<std::int64_t> k, std::string_view op) {
  if (op.empty()) op = core::op_name(k ? core::SelectionKind::kTop : core::SelectionKind::kSample);
  check_last_dim(op, {"logits", &logits});
  Dims shape = without_last(logits.shape());
  if (!k) return shape;
  const std::int64_t classes = logits.shape()[shape.size()];
  if (*k < 0 || *k > classes) {
    core::fail<ValueError>(op, "k is ", *k, ", but must be from 0 to the ", classes,
                           " classes of logits");
  }
  shape.push_back(*k);
  return shape;
}

void sample(const View& logits, const MutableView& token, const std::optional<MutableView>& logprob,
            const Filters& filters, const Randomness& randomness, const Context& context) {
  SelectionCall call(core::SelectionKind::kSample, logits, {"logprob", or_null(logprob)},
                     {"token", &token}, context);
  call.set(filters);
  call.set(randomness);
  call.run();
}

void filter_logits(const View& logits, const MutableView& out, const Filters& filters,
                   std::int64_t min_keep, const Context& context) {
  SelectionCall call(core::SelectionKind::kFilter, logits, {"out", &out}, {}, context);
  call.set(filters);
  call.set_min_keep(min_keep);
  call.run();
}

void top_logprobs(const View& logits, const MutableView& values, const MutableView& indices,
                  const PerRow<double>& temperature, const Context& context) {
  SelectionCall call(core::SelectionKind::kTop, logits, {"values", &values}, {"indices", &indices},
                     context);
  call.set_top(temperature);
  call.run();
}

}  // namespace softlane::ops
