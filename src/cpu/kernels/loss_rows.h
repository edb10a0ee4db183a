// Reads each row's label and weights for a cross-entropy, and writes its loss and statistics. This
// is the `Rows` argument of walk.h.
#pragma once

#include "core/loss_ops.h"
#include "cpu/kernels/tile.h"

namespace softlane::cpu::SOFTLANE_ISA {

template <class Real>
class LossRows {
  using R = Quad<Real>;

 public:
  static constexpr bool kHasTarget = true;

  explicit LossRows(const Job& job);

  template <class Op>
  static Op make(const Job& job) {
    Op op;
    op.settings = settings(job);
    return op;
  }

  bool are_all_live() const { return !loss_.may_skip_rows; }
  const core::LossInputs<R>& read(Tile& tile);

  template <class Row>
  void write(const Tile& /*tile*/, const Row& row, int share) const {
    if constexpr (requires { row.loss; }) {
      if (loss_.problem.summary.data != nullptr) {
        return write_summary(row.statistics, row.loss, row.entropy, row.is_argmax, row.mass);
      }
      write(row.loss, row.statistics, share);
      if (loss_.problem.has_entropy) write_entropy(row.entropy, row.is_argmax);
    }
  }

 private:
  static core::LossSettings<Real> settings(const Job& job);
  void read_weights(Tile& tile);
  void read_label_values(Tile& tile);
  void look_up_labels(Tile& tile);
  void compare_labels(Tile& tile);
  void read_statistics(const Tile& tile);
  void write_statistics(const core::MaxRest<R>& statistics) const;
  /// Where the tile's statistics lie as pairs in the compute type, or null.
  std::byte* statistics_in_pairs(const Tile& tile) const;
  void write(DoubleWord<R> loss, const core::MaxRest<R>& statistics, int share) const;
  void write_entropy(const R& entropy, const R& is_argmax) const;
  void write_summary(const core::MaxRest<R>& statistics, const DoubleWord<R>& loss,
                     const R& entropy, const R& is_argmax, const R& mass) const;
  /// `skip` is in bytes from the line's own elements.
  void write_counted(const core::Line& line, R values, std::int64_t skip = 0) const;

  const core::Problem& problem_;
  const LossJob& loss_;
  /// The part of LossInputs::upstream that all rows share.
  DoubleWord<R> upstream_;
  bool has_row_gradients_ = false;
  core::LossInputs<R> inputs_;
  /// The tile that was read last. The rows that count towards the loss are live.
  Tile counted_;
  /// Counted from the first class of the logits.
  std::int64_t labels_[R::kSize];
};

extern template class LossRows<float>;
extern template class LossRows<double>;

}  // namespace softlane::cpu::SOFTLANE_ISA
