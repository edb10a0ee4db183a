// The small kernels around a walk: the sums that a loss needs, the merge of its shards, and the
// table of deeply nested dims. Those around sampling and the head are compiled here too.
#include "core/shards.h"
#include "cuda/kernel.h"
#include "cuda/kernels/head.h"
#include "cuda/kernels/labels.h"
#include "cuda/kernels/penalties.h"
#include "cuda/kernels/selection.h"
#include "cuda/kernels/team.h"

namespace softlane::cuda {

using core::DoubleWord;
using core::LossSum;

/// Each thread adds its terms in order, and a fixed tree joins the threads: no atomics.
struct Sum {
  using Arguments = SumArguments;
  using Of = SumArguments::Of;
  static constexpr int kBlocksPerMultiprocessor = 2;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    Team team(device::block_threads(), 1);
    const std::int64_t step = std::int64_t{device::grid_blocks()} * team.threads();
    LossSum sum;
    SOFTLANE_NO_UNROLL
    for (std::int64_t i = std::int64_t{device::block_index()} * team.threads() + team.rank();
         i < a.count; i += step) {
      if (a.joins) {
        sum.add(device::load_global<LossSum>(a.partial_sums + i));
      } else if (a.terms == Of::kLosses) {
        sum.add_loss(a.is_double ? row_loss<double>(a, i) : row_loss<float>(a, i));
      } else {
        sum.add(a.terms == Of::kClassWeights ? copy_class_weight(a, i) : row_weight(a, i));
      }
    }
    team.reduce(sum, [](LossSum& x, const LossSum& other) { x.add(other); });
    if (team.rank() != 0) return;
    if (device::grid_blocks() > 1) {
      device::store_global(a.partial_sums + device::block_index(), sum);
    } else {
      complete(a, sum);
    }
  }

 private:
  /// Also fills place `i` of the padded table.
  SOFTLANE_INLINE static DoubleWord<double> copy_class_weight(const Arguments& a, std::int64_t i) {
    const std::int64_t c = i - kWeightPadding;
    const double weight = c >= 0 && c < a.classes ? read<double>(a.weights.class_weight, c) : 0;
    if (a.is_double) {
      device::store_global(a.weight_table + i * sizeof(double), weight);
    } else {
      device::store_global(a.weight_table + i * sizeof(float), static_cast<float>(weight));
    }
    return core::double_word(weight);
  }

  SOFTLANE_INLINE static DoubleWord<double> row_weight(const Arguments& a, std::int64_t row) {
    const RowWeights& from = a.weights;
    DoubleWord<double> weight = core::double_word(1.0);
    if (from.sample_weight.data != nullptr) weight.hi = read<double>(from.sample_weight, row);
    if (from.labels.data == nullptr) return weight;
    const Label label = read_label(from, row, a.classes);
    if (label.kind != Label::Kind::kClass) return core::double_word(0.0);
    if (from.class_weight.data == nullptr) return weight;
    return weight * core::double_word(read<double>(from.class_weight, label.value));
  }

  template <class Real>
  SOFTLANE_INLINE static DoubleWord<double> row_loss(const Arguments& a, std::int64_t row) {
    const auto loss =
        device::load_global<DoubleWord<Real>>(a.row_losses + row * sizeof(DoubleWord<Real>));
    return {loss.hi, loss.lo};
  }

  SOFTLANE_INLINE static void complete(const Arguments& a, const LossSum& sum) {
    if (a.terms == Of::kClassWeights) {
      device::store_global(a.total_weight, sum.total());
    } else if (a.terms == Of::kRowWeights) {
      const DoubleWord<double> divisor = core::mean_divisor(sum.total(), a.classes);
      device::store_global(a.new_norm, Norm{divisor, core::double_word(1.0) / divisor});
    } else {
      write(a.reduced_loss, 0, core::reduced_loss(sum, read(a.norm).divisor, a.empty_mean));
    }
  }
};

struct MergeShards {
  using Arguments = MergeArguments;
  static constexpr int kBlocksPerMultiprocessor = 2;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    const std::int64_t threads = device::block_threads();
    SOFTLANE_NO_UNROLL
    for (std::int64_t row = device::block_index() * threads + device::thread_index(); row < a.rows;
         row += device::grid_blocks() * threads) {
      const std::byte* const first = a.summary.data + offset_of(a.summary.axis, row);
      const core::MergedRow merged =
          core::merge_row(a.shards, a.z_loss, [&](std::int64_t shard, core::ShardSummary value) {
            return load_real<double>(
                first + shard * a.shard_stride + static_cast<int>(value) * a.summary_stride,
                a.summary.dtype);
          });
      write_if_wanted(a.loss, row, a.is_negated ? 0 - merged.loss : merged.loss);
      write_if_wanted(a.entropy, row, merged.entropy);
      write_flag(a.is_argmax, row, merged.is_argmax);
      write_if_wanted(a.row_max, row, merged.max);
      write_if_wanted(a.row_rest, row, merged.rest);
    }
  }
};

struct WriteDims {
  using Arguments = DimsArguments;
  static constexpr int kBlocksPerMultiprocessor = 1;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    device::store_global(a.to + device::thread_index(), a.dims[device::thread_index()]);
  }
};

Kernel find_small_kernel(SmallKernel which) {
  switch (which) {
    case SmallKernel::kSum:
      return device::entry<Sum>();
    case SmallKernel::kDims:
      return device::entry<WriteDims>();
    case SmallKernel::kMergeShards:
      return device::entry<MergeShards>();
    case SmallKernel::kOrderPicks:
      return device::entry<OrderPicks>();
    case SmallKernel::kPenalizeFloats:
      return device::entry<Penalize<float>>();
    case SmallKernel::kPenalizeDoubles:
      return device::entry<Penalize<double>>();
    case SmallKernel::kCopy:
      return device::entry<Copy>();
    case SmallKernel::kTokens:
      return device::entry<Tokens>();
    case SmallKernel::kPicks:
      return device::entry<Picks>();
  }
  __builtin_unreachable();
}

}  // namespace softlane::cuda
