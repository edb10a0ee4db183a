// The merge of shards. It takes a few numbers for each row, so one thread does it without vectors.
#include "core/shards.h"

#include "core/convert.h"
#include "core/dispatch.h"
#include "cpu/backend.h"
#include "cpu/float_mode.h"
#include "cpu/row_values.h"

namespace softlane::cpu {
namespace {

// Out of line, so that no arithmetic can be moved across the change of floating-point mode.
[[gnu::noinline]] void merge_one(const core::MergeProblem& merge, std::int64_t row) {
  const std::byte* const first = merge.summary.data + merge.summary.axis.offset(row);
  const auto read = [&](std::int64_t shard, core::ShardSummary value) {
    const std::byte* const from =
        first + shard * merge.shard_stride + static_cast<int>(value) * merge.summary_stride;
    return core::with_floating(merge.summary.dtype, [&]<class T>(std::type_identity<T>) {
      return core::convert<double>(core::load_unaligned<T>(from));
    });
  };
  const core::MergedRow merged = core::merge_row(merge.shards, merge.z_loss, read);
  write_if_wanted(merge.loss, row, merge.is_negated ? 0 - merged.loss : merged.loss);
  write_if_wanted(merge.entropy, row, merged.entropy);
  write_if_wanted(merge.is_argmax, row, merged.is_argmax ? 1 : 0);
  write_if_wanted(merge.row_max, row, merged.max);
  write_if_wanted(merge.row_rest, row, merged.rest);
}

}  // namespace

void run(const core::MergeProblem& merge, const Context& /*context*/) {
  const KernelFloatMode mode;
  for (std::int64_t row = 0; row < merge.rows; ++row) merge_one(merge, row);
}

}  // namespace softlane::cpu
