// Queues the tensor kernels.
#include <algorithm>
#include <bit>

#include "arrays/cuda/arguments.h"
#include "arrays/problems.h"
#include "cuda/submission.h"

namespace softlane::arrays::on_gpu {
namespace {

using cuda::kMostThreads;

/// A grid with `threads` threads, or with as many as keep the card busy for a good while.
cuda::LaunchShape grid_for(std::int64_t threads, const cuda::Limits& limits, int shared_bytes = 0) {
  const std::int64_t most = std::min<std::int64_t>(limits.grid_blocks, limits.multiprocessors * 64);
  return {std::min((threads + kMostThreads - 1) / kMostThreads, most), kMostThreads, 1,
          shared_bytes};
}

}  // namespace

void run(const MapProblem& problem, int device) {
  cuda::Submission queue({device});
  with_compute_type(problem.formula.dtype, [&]<class T>(std::type_identity<T>) {
    MapArguments<T> a{problem.formula.op,
                      problem.formula.constants<T>(),
                      problem.count,
                      {},
                      {},
                      queue.translate(problem.output)};
    for (int i = 0; i < problem.input_count; ++i) {
      const core::Line& input = problem.inputs[i];
      if (problem.is_on_host[i]) {
        a.numbers[i] = with_stored_type(input.dtype, [&]<class Stored>(std::type_identity<Stored>) {
          return cast<T>(core::load_unaligned<Stored>(input.data));
        });
      } else {
        a.inputs[i] = queue.translate(input);
      }
    }
    queue.launch(find_kernels(problem.formula.dtype).map,
                 grid_for((problem.count + kMapElements - 1) / kMapElements, queue.limits()), &a);
  });
}

void run(const ReduceProblem& problem, int device) {
  constexpr std::int64_t kClassesPerThread = 16;
  cuda::Submission queue({device});
  const core::Matrix& input = problem.input;
  const auto team_for = [&](std::int64_t count) {
    const int team =
        static_cast<int>(std::bit_ceil<std::uint64_t>(std::clamp<std::int64_t>(count, 1, 64)));
    return team > cuda::kWarpSize ? kMostThreads : team;
  };
  const bool is_row_per_lane =
      input.rows.run() >= 8 && std::abs(input.rows.stride()) < std::abs(input.classes.stride());
  const int team =
      is_row_per_lane ? 1 : team_for(std::min(problem.classes, 32 + problem.classes / 2048));
  const std::int64_t full = std::int64_t{queue.limits().multiprocessors} * 2048;
  const auto parts = static_cast<int>(std::max<std::int64_t>(
      std::min(full / (problem.rows * team), problem.classes / (team * kClassesPerThread)), 1));

  ReduceArguments a{
      problem.op,
      problem.divisor,
      problem.rows,
      problem.classes,
      team,
      parts,
      false,
      parts > 1 ? queue.scratch(problem.rows * parts * sizeof(Partial<double>)) : nullptr,
      {input.data,
       input.dtype,
       {},
       false,
       queue.translate(input.rows),
       queue.translate(input.classes)},
      queue.translate(problem.values),
      queue.translate(problem.indices)};
  const cuda::Kernel kernel = find_kernels(input.dtype).reduce;
  queue.launch(kernel, grid_for(problem.rows * parts * team, queue.limits(), cuda::kExchangeBytes),
               &a);
  if (parts == 1) return;
  a.joins = true;
  a.team = team_for(parts / 4);
  queue.launch(kernel, grid_for(problem.rows * a.team, queue.limits(), cuda::kExchangeBytes), &a);
}

void run(const MoveProblem& problem, int device) {
  cuda::Submission queue({device});
  auto* const rows = queue.scratch<Placed>(problem.rows.size());
  cuda::copy_to_device(rows, {device}, problem.rows.data(), problem.rows.size_bytes());
  const MoveArguments a{problem.move,
                        rows,
                        std::ssize(problem.rows),
                        problem.dense,
                        queue.translate(problem.indexed),
                        problem.row_size};
  queue.launch(find_kernels(problem.indexed.dtype).move,
               grid_for(a.count * a.row_size, queue.limits()), &a);
}

void run(const ProductProblem& problem, int device) {
  cuda::cublas::multiply({.dtype = problem.dtype,
                          .out_dtype = problem.dtype,
                          .m = problem.m,
                          .n = problem.n,
                          .k = problem.k,
                          .a = problem.a,
                          .b = problem.b,
                          .out = problem.output,
                          .out_pitch = problem.n,
                          .batch = problem.batch},
                         {device});
}

}  // namespace softlane::arrays::on_gpu
