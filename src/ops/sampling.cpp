// Sampling, its filters alone, and the best log-probabilities: check, fold, dispatch.
#include "softlane/sampling.h"

#include <algorithm>

#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/last_dim.h"

namespace softlane::ops {
namespace {

using core::fail;
using core::SelectionKind;

/// Collects and checks one call.
class Selection {
 public:
  /// The results may have no views.
  Selection(SelectionKind kind, const View& logits, Named values, Named tokens,
            const Context& context)
      : op_(core::op_name(kind)),
        logits_{"logits", &logits},
        values_(values),
        tokens_(tokens),
        context_(context) {
    check_last_dim(op_, logits_);
    check_floating(op_, {values});
    if (tokens.view != nullptr && tokens.view->dtype() != DType::kInt64) {
      fail<TypeError>(op_, tokens.name, " has dtype ", tokens.view->dtype(), ", but must be int64");
    }
    check_devices(op_, {logits_, values, tokens}, context);
    const bool may_replace = kind == SelectionKind::kFilter;
    check_overlap(op_, values, {may_replace ? logits_ : Named()},
                  {may_replace ? Named() : logits_});
    check_overlap(op_, tokens, {}, {logits_, values});
    problem_.kind = kind;
    problem_.classes = logits.shape()[logits.rank() - 1];
    problem_.rows = logits.numel() / problem_.classes;
    problem_.is_double = any_double({&logits, values.view});
    fold_rows(logits, true, problem_.logits);
  }

  core::SelectionProblem& problem() { return problem_; }

  void set(const Filters& filters) {
    set("temperature", filters.temperature, problem_.temperature, 1.0);
    set("top_k", filters.top_k, problem_.top_k, std::int64_t{0});
    set("top_p", filters.top_p, problem_.top_p, 1.0);
    set("min_p", filters.min_p, problem_.min_p, 0.0);
    const core::FoundFault found =
        core::fault_of({problem_.temperature.number, problem_.top_k.number, problem_.top_p.number,
                        problem_.min_p.number},
                       problem_.kind);
    if (found.fault != core::RowFault::kNone) core::fail_selection(problem_.kind, found, "");
  }

  /// `neutral` stands for an option that is an array.
  template <class T>
  void set(std::string_view name, const PerRow<T>& given, core::RowOption<T>& option, T neutral) {
    option.number = given.view ? neutral : given.number;
    if (!given.view) return;
    const Named named{name, &*given.view};
    if constexpr (std::is_floating_point_v<T>) {
      check_floating(op_, {named});
    } else if (is_floating(given.view->dtype()) || given.view->dtype() == DType::kBool) {
      fail<TypeError>(op_, name, " has dtype ", given.view->dtype(), ", but must hold integers");
    }
    check_devices(op_, {logits_, named}, context_);
    check_overlap(op_, values_, {}, {named});
    check_overlap(op_, tokens_, {}, {named});
    const View batch = rows_of(*logits_.view);
    core::flatten(broadcast(op_, named, {"logits without their last dim", &batch}), option.line);
  }

  /// Both results must have this shape.
  void run(const Dims& shape, std::string_view why) {
    const bool has_last_dim = problem_.kind != SelectionKind::kSample;
    check_shape(op_, values_, shape, why);
    check_shape(op_, tokens_, shape, why);
    if (values_.view != nullptr) fold_rows(*values_.view, has_last_dim, problem_.values);
    if (tokens_.view != nullptr) fold_rows(*tokens_.view, has_last_dim, problem_.tokens);
    dispatch(problem_, logits_.view->device(), context_);
  }

 private:
  std::string_view op_;
  Named logits_;
  Named values_;
  Named tokens_;
  const Context& context_;
  core::SelectionProblem problem_;
};

}  // namespace

Dims selection_shape(const View& logits, std::optional<std::int64_t> k) {
  const std::string_view op = core::op_name(k ? SelectionKind::kTop : SelectionKind::kSample);
  check_last_dim(op, {"logits", &logits});
  Dims shape = without_last(logits.shape());
  if (!k) return shape;
  const std::int64_t classes = logits.shape()[shape.size()];
  if (*k < 0 || *k > classes) {
    fail<ValueError>(op, "k is ", *k, ", but must be from 0 to the ", classes,
                     " classes of logits");
  }
  shape.push_back(*k);
  return shape;
}

void sample(const View& logits, const MutableView& token, const std::optional<MutableView>& logprob,
            const Filters& filters, const Randomness& randomness, const Context& context) {
  Selection call(SelectionKind::kSample, logits, {"logprob", or_null(logprob)}, {"token", &token},
                 context);
  core::SelectionProblem& problem = call.problem();
  call.set(filters);
  call.set("seed", randomness.seed, problem.seed, std::int64_t{0});
  call.set("offset", randomness.offset, problem.offset, std::int64_t{0});
  problem.shares_seed = !randomness.seed.view || randomness.seed.view->rank() == 0;
  problem.picks = 1;
  call.run(selection_shape(logits), "the shape of logits without their last dim");
}

void filter_logits(const View& logits, const MutableView& out, const Filters& filters,
                   std::int64_t min_keep, const Context& context) {
  Selection call(SelectionKind::kFilter, logits, {"out", &out}, {}, context);
  call.set(filters);
  if (min_keep < 1)
    fail<ValueError>("filter_logits", "min_keep is ", min_keep, ", but must be 1 or more");
  call.problem().min_keep = std::min(min_keep, call.problem().classes);
  call.run(logits.shape(), "the shape of logits");
}

void top_logprobs(const View& logits, const MutableView& values, const MutableView& indices,
                  const PerRow<double>& temperature, const Context& context) {
  Selection call(SelectionKind::kTop, logits, {"values", &values}, {"indices", &indices}, context);
  call.set({.temperature = temperature});
  const std::int64_t k = values.rank() > 0 ? values.shape()[values.rank() - 1] : 1;
  call.problem().picks = k;
  call.run(selection_shape(logits, k), "the shape of logits with a last dim of k");
}

}  // namespace softlane::ops
