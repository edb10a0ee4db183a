#include "ops/selection_call.h"

#include <algorithm>

#include "ops/last_dim.h"

namespace softlane::ops {

using core::fail;
using core::SelectionKind;

SelectionCall::SelectionCall(SelectionKind kind, const View& logits, Named values, Named tokens,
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
  check_overlap(op_, values, {may_replace ? logits_ : Named()}, {may_replace ? Named() : logits_});
  check_overlap(op_, tokens, {}, {logits_, values});
  problem_.kind = penalties_.kind = kind;
  problem_.classes = logits.shape()[logits.rank() - 1];
  problem_.rows = logits.numel() / problem_.classes;
  problem_.is_double = any_double({&logits, values.view});
  fold_rows(logits, true, problem_.logits);
}

void SelectionCall::check_integers(Named given) const {
  if (is_floating(given.view->dtype()) || given.view->dtype() == DType::kBool) {
    fail<TypeError>(op_, given.name, " has dtype ", given.view->dtype(),
                    ", but must hold integers");
  }
}

template <class T>
void SelectionCall::set(std::string_view name, const PerRow<T>& given, core::RowOption<T>& option,
                        T neutral) {
  option.number = given.view ? neutral : given.number;
  if (!given.view) return;
  const Named named{name, &*given.view};
  std::is_floating_point_v<T> ? check_floating(op_, {named}) : check_integers(named);
  check_devices(op_, {logits_, named}, context_);
  check_overlap(op_, values_, {}, {named});
  check_overlap(op_, tokens_, {}, {named});
  const View batch = rows_of(*logits_.view);
  core::flatten(broadcast(op_, named, {"logits without their last dim", &batch}), option.line);
}

void SelectionCall::set(const Filters& filters) {
  set("temperature", filters.temperature, problem_.temperature, 1.0);
  set("top_k", filters.top_k, problem_.top_k, std::int64_t{0});
  set("top_p", filters.top_p, problem_.top_p, 1.0);
  set("min_p", filters.min_p, problem_.min_p, 0.0);
  set_penalties(filters);
  for (const core::FoundFault& found :
       {core::fault_of({problem_.temperature.number, problem_.top_k.number, problem_.top_p.number,
                        problem_.min_p.number},
                       problem_.kind),
        core::fault_of(core::Penalties{penalties_.repetition.number, penalties_.frequency.number,
                                       penalties_.presence.number})}) {
    if (found.fault != core::RowFault::kNone) core::fail_selection(problem_.kind, found, "");
  }
}

std::int64_t SelectionCall::set_rows(Named given, core::Line& line) const {
  const View& rows = *given.view;
  if (rows.rank() == 0) {
    fail<ValueError>(op_, given.name, " has shape (), but needs a last dim for each row's values");
  }
  check_devices(op_, {logits_, given}, context_);
  const std::int64_t length = rows.shape()[rows.rank() - 1];
  // An empty list has no dtype of its own.
  if (length == 0) return 0;
  check_integers(given);
  Dims shape = without_last(logits_.view->shape());
  shape.push_back(length);
  const View lead(this, DType::kInt8, shape);
  core::flatten(broadcast(op_, given, {"a row of it for each row of logits", &lead}), line);
  return length;
}

void SelectionCall::set_penalties(const Filters& filters) {
  set("repetition_penalty", filters.repetition_penalty, penalties_.repetition, 1.0);
  set("frequency_penalty", filters.frequency_penalty, penalties_.frequency, 0.0);
  set("presence_penalty", filters.presence_penalty, penalties_.presence, 0.0);
  if (filters.logit_bias) {
    const Named bias{"logit_bias", &*filters.logit_bias};
    check_floating(op_, {bias});
    check_devices(op_, {logits_, bias}, context_);
    fold_rows(broadcast(op_, bias, logits_), true, penalties_.bias);
  }
  if (filters.history) {
    penalties_.history_length = set_rows({"history", &*filters.history}, penalties_.history);
  }
  if (!filters.bitmask) return;
  if (const DType dtype = filters.bitmask->dtype();
      dtype != DType::kInt32 && dtype != DType::kUInt32) {
    fail<TypeError>(op_, "bitmask has dtype ", dtype,
                    ", but must be int32, with a bit for each class");
  }
  penalties_.bitmask_words = set_rows({"bitmask", &*filters.bitmask}, penalties_.bitmask);
}

void SelectionCall::set(const Randomness& randomness) {
  set("seed", randomness.seed, problem_.seed, std::int64_t{0});
  set("offset", randomness.offset, problem_.offset, std::int64_t{0});
  problem_.shares_seed = !randomness.seed.view || randomness.seed.view->rank() == 0;
  problem_.picks = 1;
  set_results(without_last(logits_.view->shape()), "the shape of logits without their last dim");
}

void SelectionCall::set_top(const PerRow<double>& temperature) {
  set(Filters{.temperature = temperature});
  const View& values = *values_.view;
  problem_.picks = values.rank() > 0 ? values.shape()[values.rank() - 1] : 1;
  set_results(selection_shape(*logits_.view, problem_.picks, op_),
              "the shape of logits with a last dim of k");
}

void SelectionCall::set_min_keep(std::int64_t min_keep) {
  if (min_keep < 1) fail<ValueError>(op_, "min_keep is ", min_keep, ", but must be 1 or more");
  problem_.min_keep = std::min(min_keep, problem_.classes);
  set_results(logits_.view->shape(), "the shape of logits");
}

void SelectionCall::set_results(const Dims& shape, std::string_view why) {
  const bool has_last_dim = problem_.kind != SelectionKind::kSample;
  check_shape(op_, values_, shape, why);
  check_shape(op_, tokens_, shape, why);
  if (values_.view != nullptr) fold_rows(*values_.view, has_last_dim, problem_.values);
  if (tokens_.view != nullptr) fold_rows(*tokens_.view, has_last_dim, problem_.tokens);
}

void SelectionCall::run() {
  const Device device = logits_.view->device();
  if (penalties_.is_identity()) return dispatch(problem_, device, context_);
  const HeadOptions defaults;
  head::Matrices matrices(op_, device, defaults, context_);
  const DType dtype = problem_.is_double ? DType::kFloat64 : DType::kFloat32;
  penalties_.logits = matrices.allocate(dtype, problem_.rows, problem_.classes);
  const head::TokenRows given(*logits_.view);
  matrices.copy({{given.matrix}, penalties_.logits, {&given.axis}});
  run_in_place(matrices);
}

void SelectionCall::run_in_place(head::Matrices& matrices) {
  if (matrices.device().type == DeviceType::kCuda && !penalties_.is_identity()) {
    problem_.earlier_faults = penalties_.faults =
        matrices.allocate<core::FoundFault>(problem_.rows);
  }
  matrices.run(penalties_);
  problem_.logits = core::folded(penalties_.logits);
  matrices.run(problem_);
}

}  // namespace softlane::ops
