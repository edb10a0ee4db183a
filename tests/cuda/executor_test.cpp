// The executor is only worth its checks: each is shown a small kernel with the fault, and one
// without.
#include <gmock/gmock.h>

#include <numeric>

#include "cuda/kernels/device.h"
#include "global_memory.h"

namespace softlane::cuda {
namespace {

using host::Order;
using testing::HasSubstr;

constexpr int kThreads = 64;
constexpr int kFloats = kThreads * 4;

/// Takes global memory of kFloats floats, and whether to make its mistake.
using Body = void (*)(float* data, bool errs);

struct Sample {
  struct Arguments {
    Body body;
    float* data;
    bool errs;
  };
  static void run(const Arguments& a) { a.body(a.data, a.errs); }
};

class CudaExecutor : public testing::Test {
 protected:
  ~CudaExecutor() override { host::release(memory_); }

  float* data() const { return reinterpret_cast<float*>(memory_.data); }

  /// The fault, or "".
  std::string run(Body body, bool errs, Order order, int cluster = 1) {
    std::iota(data(), data() + kFloats, 0.0F);
    const Sample::Arguments arguments{body, data(), errs};
    try {
      host::execute(*static_cast<const host::KernelEntry*>(device::entry<Sample>()),
                    {cluster, kThreads, cluster, kThreads * kPackBytes}, &arguments, 0, order);
    } catch (const host::Fault& fault) {
      return fault.what();
    }
    return "";
  }

  void expect_caught(const char* fault, Body body, int cluster = 1) {
    for (const Order order : {Order::kForwards, Order::kBackwards}) {
      EXPECT_THAT(run(body, true, order, cluster), HasSubstr(fault));
      EXPECT_EQ(run(body, false, order, cluster), "");
    }
  }

 private:
  host::Allocation& memory_ = host::allocate(kFloats * sizeof(float), 0);
};

int thread() { return device::thread_index(); }

TEST_F(CudaExecutor, CatchesAMissingBarrier) {
  expect_caught("a race in shared memory", [](float* data, bool errs) {
    device::store_shared(4 * thread(), device::load_global<float>(data + thread()));
    if (!errs) device::sync_block();
    device::store_global(data + thread(),
                         device::load_shared<float>(4 * (kThreads - 1 - thread())));
  });
  EXPECT_EQ(data()[0], kThreads - 1);
  EXPECT_EQ(data()[kThreads - 1], 0);
}

TEST_F(CudaExecutor, CatchesABarrierOfTooFewThreads) {
  expect_caught("a race in shared memory", [](float* /*data*/, bool errs) {
    device::store_shared(4 * thread(), 1.0F);
    errs ? device::sync_warp() : device::sync_block();
    device::load_shared<float>(4 * (thread() ^ kWarpSize));
  });
}

TEST_F(CudaExecutor, CatchesAWriteOverWhatOthersAreReading) {
  expect_caught("a race in shared memory", [](float* /*data*/, bool errs) {
    device::load_shared<float>(0);
    if (!errs) device::sync_block();
    if (thread() == 17) device::store_shared(0, 1.0F);
  });
}

TEST_F(CudaExecutor, CatchesADivergentBarrier) {
  constexpr const char* kFault = "a barrier that not all threads reach";
  expect_caught(kFault, [](float* /*data*/, bool errs) {
    if (!errs || thread() < 40) device::sync_block();
  });
  expect_caught(kFault, [](float* /*data*/, bool errs) {
    if (errs && thread() < kWarpSize) return device::sync_block();
    device::sync_block();
  });
  expect_caught(kFault, [](float* data, bool errs) {
    if (!errs || thread() != 3)
      device::store_global(data + thread(), device::shuffle_xor(1.0F * thread(), 5));
  });
  EXPECT_EQ(data()[33], 36);
}

TEST_F(CudaExecutor, CatchesAMisalignedVectorAccess) {
  expect_caught("a misaligned access of 16 bytes",
                [](float* data, bool errs) { device::load_global<Raw>(data + (errs ? 2 : 4)); });
  expect_caught("a misaligned access to shared memory",
                [](float* /*data*/, bool errs) { device::load_shared<Raw>(errs ? 8 : 16); });
}

TEST_F(CudaExecutor, CatchesAnAccessPastTheEnd) {
  expect_caught("out of bounds in global memory", [](float* data, bool errs) {
    device::load_global<float>(data + 4 * thread() + (errs ? 4 : 3));
  });
  expect_caught("out of bounds in global memory", [](float* data, bool errs) {
    device::store_global(data + thread() - (errs ? 1 : 0), 0.0F);
  });
  expect_caught("out of bounds in shared memory", [](float* /*data*/, bool errs) {
    device::load_shared<Raw>(kPackBytes * (thread() + (errs ? 1 : 0)));
  });
}

enum class Slip { kOpensLate, kSendsEarly, kReadsEarly, kEndsEarly, kExpectsMore, kExpectsLess };

/// Each of two blocks sends its number to the other, which stores it.
template <Slip kSlip>
void exchange_numbers(float* data, bool errs) {
  const auto slips = [&](Slip slip) { return errs && slip == kSlip; };
  const int bytes = slips(Slip::kExpectsMore) ? 32 : (slips(Slip::kExpectsLess) ? 8 : 16);
  const int block = device::block_index();
  if (slips(Slip::kOpensLate)) device::arrive_at_cluster();
  if (thread() == 0) device::open_mailbox(0);
  if (!slips(Slip::kOpensLate)) device::arrive_at_cluster();
  if (!slips(Slip::kSendsEarly) || thread() != 0) device::wait_for_cluster();
  if (thread() != 0) return;
  device::expect_mail(0, bytes);
  device::send(1 - block, 0, kPackBytes, {{static_cast<std::uint32_t>(10 + block)}});
  if (slips(Slip::kEndsEarly)) return;
  if (!slips(Slip::kReadsEarly) || block == 0) device::await_mail(0, 0);
  device::store_global(data + block, static_cast<float>(device::load_shared(kPackBytes).word[0]));
  if (slips(Slip::kReadsEarly) && block == 1) device::await_mail(0, 0);
}

TEST_F(CudaExecutor, CatchesEachSlipInAClustersExchange) {
  expect_caught("opens after the arrival", exchange_numbers<Slip::kOpensLate>, 2);
  expect_caught("may not have started", exchange_numbers<Slip::kSendsEarly>, 2);
  expect_caught("a race in shared memory", exchange_numbers<Slip::kReadsEarly>, 2);
  expect_caught("may still be sending to", exchange_numbers<Slip::kEndsEarly>, 2);
  expect_caught("never fills", exchange_numbers<Slip::kExpectsMore>, 2);
  expect_caught("more mail than", exchange_numbers<Slip::kExpectsLess>, 2);
  EXPECT_EQ(data()[0], 11);
  EXPECT_EQ(data()[1], 10);
}

TEST_F(CudaExecutor, CatchesMailOverWhatASlowWarpMayStillRead) {
  const Body three_exchanges = [](float* /*data*/, bool errs) {
    if (thread() == 0) {
      device::open_mailbox(0);
      device::open_mailbox(2 * kPackBytes);
    }
    device::arrive_at_cluster();
    device::wait_for_cluster();
    for (int exchange = 0; exchange < 3; ++exchange) {
      const int mailbox = exchange % 2 * 2 * kPackBytes;
      if (!errs || exchange != 1) device::sync_block();
      if (thread() == 0) {
        device::expect_mail(mailbox, kPackBytes);
        device::send(1 - device::block_index(), mailbox, mailbox + kPackBytes, Raw{});
      }
      device::await_mail(mailbox, exchange / 2);
      device::load_shared(mailbox + kPackBytes);
    }
  };
  expect_caught("mail over what may still be read", three_exchanges, 2);
}

TEST_F(CudaExecutor, AtomicsRaceOnlyWithPlainAccesses) {
  expect_caught("a race in shared memory", [](float* data, bool errs) {
    if (thread() == 0) device::store_shared(0, 0U);
    device::sync_block();
    device::add_shared(0, device::popcount(device::ballot(thread() % 4 == 0)));
    if (!errs) device::sync_block();
    device::store_global(data + thread(), static_cast<float>(device::load_shared<unsigned>(0)));
  });
  EXPECT_EQ(data()[0], kThreads * 8);
}

TEST_F(CudaExecutor, SharedMemoryIsNanUntilACopyHasBeenWaitedFor) {
  const Body body = [](float* data, bool errs) {
    device::copy_pack(kPackBytes * thread(), data + 4 * thread());
    if (!errs) device::await_copies();
    device::store_global(data + 4 * thread(),
                         device::load_shared<float>(kPackBytes * thread() + 4));
    device::await_copies();
  };
  ASSERT_EQ(run(body, true, Order::kForwards), "");
  EXPECT_THAT(data()[4], testing::IsNan());
  ASSERT_EQ(run(body, false, Order::kForwards), "");
  EXPECT_EQ(data()[4], 5);
}

TEST_F(CudaExecutor, ARaceInGlobalMemoryShowsBetweenTheOrders) {
  const Body body = [](float* data, bool /*errs*/) { device::store_global(data, 1.0F * thread()); };
  run(body, true, Order::kForwards);
  EXPECT_EQ(data()[0], kThreads - 1);
  run(body, true, Order::kBackwards);
  EXPECT_EQ(data()[0], 0);
}

}  // namespace
}  // namespace softlane::cuda
