// The per-row arguments and results of a cross-entropy, as walk.h's `Rows`.
#pragma once

#include "core/loss_ops.h"
#include "cpu/kernels/tile.h"

namespace softlane::cpu::SOFTLANE_ISA {

template <class Real>
class LossRows {
  using R = Chunk<Real>;

 public:
  explicit LossRows(const Job& job);

  template <class Op>
  static Op make(const Job& job) {
    Op op;
    op.settings = settings(job);
    return op;
  }

  const core::LossInputs<R>& read(Tile& tile);

  template <class Row>
  void write(const Tile& /*tile*/, const Row& row, int share) const {
    if constexpr (requires { row.loss; }) write(counted_, row.loss, row.statistics, share);
  }

 private:
  static core::LossSettings<Real> settings(const Job& job);
  void read_weights(Tile& tile);
  void read_label_values(Tile& tile);
  void write(const Tile& tile, Wide<R> loss, const core::MaxRest<R>& statistics, int share) const;

  const core::Problem& problem_;
  const LossJob& loss_;
  Wide<R> inverse_divisor_;
  core::LossInputs<R> inputs_;
  /// The tile that was read last. The rows that count towards the loss are live.
  Tile counted_;
};

extern template class LossRows<float>;
extern template class LossRows<double>;

}  // namespace softlane::cpu::SOFTLANE_ISA
