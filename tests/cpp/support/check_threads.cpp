// Does, from several threads at once, all that docs/tensors.md calls safe. It is meant to run under
// ThreadSanitizer, and also checks the results, which are exact in any order of the threads.
#include <atomic>
#include <barrier>
#include <functional>
#include <iostream>
#include <thread>

#include "softlane/softlane.h"

namespace softlane {
namespace {

constexpr int kThreads = 4;
constexpr int kRounds = 50;
constexpr double kCalls = kThreads * kRounds;

/// The threads start each round together, after one of them has run `between`.
void together(
    const std::function<void(int)>& work, const std::function<void()>& between = [] {}) {
  std::barrier start(kThreads, [&]() noexcept { between(); });
  std::vector<std::thread> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      for (int round = 0; round < kRounds; ++round) {
        start.arrive_and_wait();
        work(thread);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

bool all_are(const Tensor& x, double value) { return (x == value).sum().item() == 1.0 * x.numel(); }

Tensor leaf() { return ones({4, 8}, {.requires_grad = true}); }

bool gradients_add_up_in_a_shared_leaf() {
  const Tensor w = leaf();
  together([&](int) { (w * 2).sum().backward(); });
  return all_are(w.grad(), 2 * kCalls);
}

bool a_retained_graph_is_shared() {
  const Tensor w = leaf();
  const Tensor square = w * w;
  std::atomic<bool> is_right = true;
  together([&](int) {
    square.sum().backward({}, true);
    if (!all_are(grad(square.sum(), {w}, {}, true)[0], 2)) is_right = false;
  });
  return is_right && all_are(w.grad(), 2 * kCalls);
}

bool a_graph_that_is_not_retained_runs_once() {
  const Tensor w = leaf();
  Tensor square;
  std::atomic<int> refusals = 0;
  together(
      [&](int) {
        try {
          square.sum().backward();
        } catch (const Error&) {
          ++refusals;
        }
      },
      [&] { square = w * w; });
  return refusals == (kThreads - 1) * kRounds && all_are(w.grad(), 2 * kRounds);
}

bool a_view_is_read_after_its_base_has_changed() {
  const Tensor w = leaf();
  const Tensor row = w[0];
  together([&](int) { row.sum().backward(); },
           [&] {
             const NoGrad no_grad;
             w.add_(1);
           });
  return all_are(w.grad()[0], kCalls);
}

bool a_gradient_is_dropped_during_other_passes() {
  const Tensor w = leaf();
  together([&](int thread) {
    if (thread > 0) return w.sum().backward();
    if (w.grad().defined()) w.set_grad({});
  });
  w.set_grad({});
  w.sum().backward();
  return all_are(w.grad(), 1);
}

bool each_thread_writes_its_own_rows() {
  const Tensor x = zeros({kThreads, 8});
  together([&](int thread) { x[thread].add_(1); });
  return all_are(x, kRounds);
}

bool each_thread_has_its_own_modes_and_draws() {
  const Tensor w = leaf();
  std::atomic<bool> is_right = true;
  together([&](int thread) {
    set_grad_enabled(thread % 2 == 0);
    const Tensor y = (w + rand({4, 8})).log_softmax(1);
    if (y.requires_grad() != (thread % 2 == 0)) is_right = false;
  });
  return is_right;
}

}  // namespace
}  // namespace softlane

int main() {
  using namespace softlane;
  int checks = 0;
  for (const auto check :
       {gradients_add_up_in_a_shared_leaf, a_retained_graph_is_shared,
        a_graph_that_is_not_retained_runs_once, a_view_is_read_after_its_base_has_changed,
        a_gradient_is_dropped_during_other_passes, each_thread_writes_its_own_rows,
        each_thread_has_its_own_modes_and_draws}) {
    ++checks;
    if (check()) continue;
    std::cerr << "Tensors between threads: check " << checks << " gave a wrong result\n";
    return 1;
  }
  std::cout << "Tensors between threads: " << checks << " checks passed\n";
}
