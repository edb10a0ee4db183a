// The one strided loop of the elementwise ops.
#include <numbers>

#include "arrays/cpu/elements.h"

namespace softlane::arrays::on_cpu {
namespace {

template <class T>
void map_range(const MapProblem& problem, int64_t begin, int64_t end) {
  const MapOp op = problem.formula.op;
  const MapConstants<T> constants = problem.formula.constants<T>();
  const Elements<T> output = elements_of<T>(problem.output);
  alignas(64) T buffers[4][kBlock];
  const T* inputs[3] = {buffers[0], buffers[0], buffers[0]};
  for (int64_t first = begin; first < end; first += kBlock) {
    const int count = block_size(first, end);
    T* const in_place = output.in_place(first, count);
    T* const to = in_place != nullptr ? in_place : buffers[3];
    for (int i = 0; i < problem.input_count; ++i) {
      const core::Line& input = problem.inputs[i];
      const bool is_constant = input.axis.is_uniform() && input.axis.stride() == 0;
      if (is_constant && first > begin) continue;
      inputs[i] = elements_of<T>(input).load(first, count,
                                             op == MapOp::kCopy && !is_constant ? to : buffers[i]);
    }
    for (int i = std::max(problem.input_count, 1); i < 3; ++i) inputs[i] = inputs[0];

    const T* results = to;
    if (op == MapOp::kCopy) {
      results = inputs[0];
    } else if (op < MapOp::kRange) {
      loops<T>().map(op, inputs, constants, count, to);
    } else {
      const auto cos_pi = []<class Real>(Real x) { return std::cos(std::numbers::pi_v<Real> * x); };
      for (int i = 0; i < count; ++i) to[i] = generate(op, first + i, constants, cos_pi);
    }
    if (results != in_place) output.store(first, count, results);
  }
}

}  // namespace

void run(const MapProblem& problem) {
  with_compute_type(problem.formula.dtype, [&]<class T>(std::type_identity<T>) {
    loops<T>();  // A bad SOFTLANE_ISA throws here, and not on a worker.
    share((problem.count + kBlock - 1) / kBlock, problem.count, [&](int64_t begin, int64_t end) {
      map_range<T>(problem, begin * kBlock, std::min(end * kBlock, problem.count));
    });
  });
}

}  // namespace softlane::arrays::on_cpu
