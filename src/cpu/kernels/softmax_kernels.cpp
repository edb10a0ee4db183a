#include "cpu/kernels/kernel_set.h"
#include "cpu/kernels/walk.h"

namespace softlane::cpu::SOFTLANE_ISA {
namespace {

/// The `Rows` of the ops that have no per-row arguments.
template <class Real>
class PlainRows {
 public:
  static constexpr bool kHasTarget = false;

  explicit PlainRows(const Job& job) : problem_(job.problem) {}

  template <class Op>
  static Op make(const Job& job) {
    Op op;
    if constexpr (Op::kTraits.addend == core::Addend::kMask) {
      op.is_masked = job.problem.load.hides();
    }
    return op;
  }

  static bool are_all_live() { return true; }
  static core::NoInputs read(Tile& /*tile*/) { return {}; }

  template <class Row>
  void write(const Tile& tile, const Row& row, int /*share*/) const {
    if constexpr (requires { row.sign; }) {
      if (problem_.row_sign.data == nullptr) {
        return write_rows(problem_.row_output, tile, row.without_sign());
      }
      write_rows(problem_.row_sign, tile, row.sign);
    }
    if constexpr (requires { row.result; }) write_rows(problem_.row_output, tile, row.result);
  }

 private:
  const core::Problem& problem_;
};

}  // namespace

Kernel find_plain_kernel(core::OpKind op, Precision precision) {
  return find_kernel<PlainRows>(op, precision);
}

}  // namespace softlane::cpu::SOFTLANE_ISA
