// A warm call never allocates. It is a program of its own because it replaces operator new.
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "softlane/distillation.h"
#include "softlane/ops.h"

namespace {
std::atomic<int> allocations{0};
}

void* operator new(std::size_t bytes, std::align_val_t alignment) {
  ++allocations;
  void* memory = nullptr;
  if (posix_memalign(&memory, std::max(static_cast<std::size_t>(alignment), sizeof(void*)),
                     bytes) != 0) {
    throw std::bad_alloc();
  }
  return memory;
}
void* operator new(std::size_t bytes) { return operator new (bytes, std::align_val_t{16}); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  std::free(memory);
}

namespace softlane {
namespace {

TEST(Memory, AWarmCallNeverAllocates) {
  std::vector<float> input(200000);
  std::vector<float> output(input.size());
  const auto allocations_of_all_ops = [&] {
    const int before = allocations;
    for (const Dims& shape :
         {Dims{20000, 10, 1}, Dims{200, 1000, 1}, Dims{1, 200000, 1}, Dims{2, 100, 1000}}) {
      const View x(input.data(), shape);
      const MutableView out(output.data(), shape);
      float loss = 0;
      ops::softmax(x, out, 1);
      ops::log_softmax_backward(x, x, out, 1);
      ops::logsumexp(x, MutableView(output.data(), {shape[0], shape[2]}), 1);
      ops::cross_entropy_with_grad(
          x, x, {}, MutableView(&loss, {}), out,
          {.weight = View(input.data(), shape[1]), .label_smoothing = 0.1});
    }
    const View rows(input.data(), {4, 50000});
    const MutableView out(output.data(), rows.shape());
    std::int64_t tokens[4 * 20];
    ops::sample(rows, MutableView(tokens, 4), {}, {.top_k = 1000, .top_p = 0.9}, {});
    ops::filter_logits(rows, out, {.min_p = 0.1});
    ops::top_logprobs(rows, MutableView(output.data(), {4, 20}), MutableView(tokens, {4, 20}));
    ops::distillation_loss(rows, rows, {.grad = &out}, {.beta = 0.5});
    return allocations - before;
  };
  EXPECT_GT(allocations_of_all_ops(), 0);
  EXPECT_EQ(allocations_of_all_ops(), 0);
}

}  // namespace
}  // namespace softlane
