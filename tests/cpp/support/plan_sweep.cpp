#include "support/plan_sweep.h"

#include "core/row_op.h"
#include "support/formats.h"
#include "support/heads.h"
#include "support/last_dim.h"

namespace softlane::test {
namespace {

/// Each pass of the op: into a new array, in place, and with a result of another width.
void holds_in_every_pass(Case c, unsigned turn) {
  const auto passes = is_loss(c.op) ? std::vector{Form::kFused, Form::kForwardThenBackward}
                                    : std::vector{Form::kFused};
  for (const Form form : passes) {
    const auto reduction = static_cast<ops::Reduction>(turn % 3);
    for (int variant = 0; variant < 3; ++variant) {
      Case own = c;
      own.loss = (turn + variant) % 2 == 0 ? all_options(form, reduction)
                                           : LossSetup{.form = form, .reduction = reduction};
      own.in_place = variant == 1;
      if (variant == 2)
        own.result_type = c.dtype == DType::kFloat64 ? DType::kFloat32 : DType::kFloat64;
      expect_contract(own);
    }
  }
  if (!is_loss(c.op)) return;
  c.loss = {.form = Form::kLossOnly};
  if (turn % 2 == 0)
    c.loss = {
        .form = Form::kThroughLogProb, .reduction = ops::Reduction::kSum, .grad_output = true};
  expect_contract(c);
}

}  // namespace

std::vector<cpu::tuning::Thresholds> lowered_thresholds() {
  std::vector<cpu::tuning::Thresholds> all;
  // In these six, any two of the five choices meet in all four ways.
  for (const unsigned flags : {0b11111U, 0b00111U, 0b01001U, 0b10010U, 0b11100U, 0b00000U}) {
    const auto has = [&](unsigned bit) { return (flags >> bit & 1U) != 0; };
    cpu::tuning::Thresholds own;
    own.tile_bytes = own.light_tile_bytes = 2048;
    own.elements_per_thread = own.share_elements = 1;
    own.shared_blocks = 2;
    own.small_groups_from_bytes = 0;
    own.split_blocks = has(0) ? -(1 << 20) : 1 << 20;
    if (has(1)) {
      own.prefetch_from_bytes = own.slow_prefetch_from_bytes = 0;
      own.groups_prefetch_from_bytes = own.few_rows_from_bytes = 0;
    }
    if (has(2)) {
      own.least_cached_bytes = own.most_cached_bytes = 0;
      own.streaming_row_bytes = own.memory_bound_streaming_row_bytes = 0;
    }
    if (has(3)) own.kept_bytes = own.band_bytes = 0;
    if (has(0)) own.aligned_row_bytes = own.resident_elements = 0;
    own.has_slow_misses = has(4);
    all.push_back(own);
  }
  return all;
}

std::vector<Case> cases_for_sweep(const Case& base) {
  constexpr std::int64_t kBlock = core::kBlockClasses;
  const std::pair<Dims, Layout> table[] = {{{70, 5}, Layout::kDense},
                                           {{13, 131}, Layout::kDense},
                                           {{13, 131}, Layout::kEveryOther},
                                           {{2, 2 * kBlock + 9}, Layout::kDense},
                                           {{2, kBlock + 9}, Layout::kReversed},
                                           {{2, 21, 67}, Layout::kDense},
                                           {{2, 3, 131}, Layout::kDense},
                                           {{7, 100, 2}, Layout::kDense},
                                           {{3, 211, 3}, Layout::kDense},
                                           {{1, kBlock + 9, 2}, Layout::kDense},
                                           {{70, 53}, Layout::kTransposed}};
  std::vector<Case> cases;
  for (const auto& [shape, layout] : table) {
    Case& c = cases.emplace_back(base);
    c.shape = shape;
    c.input = {layout};
    c.workers = 3;
  }
  return cases;
}

void holds_on_every_plan(const Case& base) {
  unsigned turn = 0;
  for (const cpu::tuning::Thresholds& thresholds : lowered_thresholds()) {
    const WithThresholds lowered(thresholds);
    // One more for each set of thresholds, so that a shape meets every turn's options.
    ++turn;
    for (Case c : cases_for_sweep(base)) {
      c.seed = ++turn;
      holds_in_every_pass(c, turn);
      holds_with_every_option(c);
    }
  }
  if (base.op != Op::kSoftmax) return;
  // Sampling and distillation have no plan but their number of threads.
  const WithThresholds lowered(lowered_thresholds()[0]);
  samples_random_cases(base);
  distills_random_cases(base);
}

}  // namespace softlane::test
