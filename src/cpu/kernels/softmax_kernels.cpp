#include "core/softmax_ops.h"
#include "cpu/kernels/kernel_set.h"
#include "cpu/kernels/walk.h"

namespace softlane::cpu::SOFTLANE_ISA {
namespace {

/// The `Rows` of an op with no per-row arguments, and at most one per-row result.
class PlainRows {
 public:
  explicit PlainRows(const Job& job) : output_(job.problem.row_output) {}

  template <class Op>
  static Op make(const Job& job) {
    Op op;
    if constexpr (Op::kTraits.masks) op.is_masked = job.problem.load.hides();
    return op;
  }

  static core::NoInputs read(Tile& /*tile*/) { return {}; }

  template <class Row>
  void write(const Tile& tile, const Row& row, int /*share*/) const {
    if constexpr (requires { row.result; }) write_rows(output_, tile, row.result);
  }

 private:
  const core::Line& output_;
};

template <template <class> class Op>
Kernel in_precision(bool is_double) {
  return is_double ? kernel_for<Op<Chunk<double>>, PlainRows>()
                   : kernel_for<Op<Chunk<float>>, PlainRows>();
}

}  // namespace

Kernel softmax_kernel(core::OpKind op, bool is_double) {
  switch (op) {
    case core::OpKind::kSoftmax:
      return in_precision<core::Softmax>(is_double);
    case core::OpKind::kLogSoftmax:
      return in_precision<core::LogSoftmax>(is_double);
    case core::OpKind::kLogSumExp:
      return in_precision<core::LogSumExp>(is_double);
    case core::OpKind::kSoftmaxBackward:
      return in_precision<core::SoftmaxBackward>(is_double);
    default:
      return in_precision<core::LogSoftmaxBackward>(is_double);
  }
}

}  // namespace softlane::cpu::SOFTLANE_ISA
