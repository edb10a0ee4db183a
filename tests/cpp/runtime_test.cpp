// Threads, forks, memory, the floating-point mode and the choice of instruction set.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <thread>

#include "core/os/cgroups.h"
#include "cpu/threads.h"
#include "support/case.h"
#include "support/pools.h"

namespace softlane::test {
namespace {

const Case kThreaded{.op = Op::kIndexLoss, .shape = {100, 1000}};

TEST(Shares, AWorkerHelpsABusyOneOnlyIfTheQueueEvensOut) {
  for (const bool evens_out : {false, true}) {
    // Worker 1 has begun its run of shares, 2 and 3. Worker 2 never comes.
    cpu::ShareQueue queue(6, 3, evens_out);
    int visited = 0;
    EXPECT_EQ(queue.take(1, visited), 2);
    std::vector<int> taken;
    for (int own = 0, share = 0; (share = queue.take(0, own)) >= 0;) taken.push_back(share);
    EXPECT_EQ(taken, evens_out ? std::vector({0, 1, 3, 4, 5}) : std::vector({0, 1, 4, 5}));
    EXPECT_EQ(queue.take(1, visited), evens_out ? -1 : 3);
  }
}

// The suite runs once for each instruction set, and must not fall back to another unnoticed.
TEST(Isa, IsTheOneExpected) {
  const char* expected = std::getenv("SOFTLANE_EXPECTED_ISA");  // NOLINT(concurrency-mt-unsafe)
  ASSERT_NE(expected, nullptr) << "run the tests through ctest, or set SOFTLANE_EXPECTED_ISA";
  EXPECT_EQ(isa(), expected);
}

TEST(Threads, ComeFromTheCallersPoolWhenTheWorkIsWorthThem) {
  const auto tasks_for = [](const Dims& shape) {
    const Array x(DType::kFloat32, shape);
    BackwardsPool pool(4);
    ops::softmax(x, x, -1, {.threads = &pool});
    return pool.tasks();
  };
  EXPECT_EQ(tasks_for({4, 10}), 0);
  EXPECT_EQ(tasks_for({400, 1000}), 4);
  EXPECT_EQ(tasks_for({1, 400000}), 8);
}

TEST(Threads, APoolMayRunOtherCallsWhileItWaits) {
  struct BusyPool final : ThreadPool {
    int size() const override { return 2; }
    void run(int count, Task task, void* state) override {
      const Array other(DType::kFloat32, {1, 20000});
      for (int i = 0; i < count; ++i) {
        task(state, i);
        ops::softmax(other, other);
      }
    }
  } pool;
  constexpr int kClasses = 1 << 17;
  const Array x(DType::kFloat32, {1, kClasses}, {}, Values(kClasses, 0));
  ops::softmax(x, x, -1, {.threads = &pool});
  EXPECT_TRUE(x.values() == Values(kClasses, 1.0 / kClasses));
}

TEST(Threads, MayCallAtOnce) {
  std::vector<std::thread> callers(4);
  for (unsigned seed = 0; seed < callers.size(); ++seed) {
    callers[seed] = std::thread([seed] {
      Case c = kThreaded;
      c.seed = seed;
      for (int i = 0; i < 3; ++i) expect_contract(c);
    });
  }
  for (std::thread& caller : callers) caller.join();
}

TEST(Threads, AForkedChildStillComputes) {
  const int before = get_num_threads();
  set_num_threads(2);
  expect_contract(kThreaded);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    expect_contract(kThreaded);
    _exit(HasFailure() || get_num_threads() != 1 ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  set_num_threads(before);
}

TEST(Threads, RespectAContainersQuota) {
  namespace fs = std::filesystem;
  using Files = std::map<std::string, std::string>;
  const std::vector<std::pair<Files, int>> table = {
      {{}, 0},
      {{{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/cpu.max", "max 100000"}}, 0},
      {{{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/cpu.max", "250000 100000"}}, 3},
      {{{"proc/self/cgroup", "0::/a/b\n"},
        {"sys/fs/cgroup/a/cpu.max", "200000 100000"},
        {"sys/fs/cgroup/a/b/cpu.max", "800000 100000"}},
       2},
      {{{"proc/self/cgroup", "5:cpuset:/x\n4:cpu,cpuacct:/hidden\n"},
        {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000"},
        {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"}},
       1},
      {{{"proc/self/cgroup", "4:cpu:/\n"},
        {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1"},
        {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"}},
       0},
      // Mounted under the names of two controllers, with no link named cpu.
      {{{"proc/self/cgroup", "4:cpu,cpuacct:/job\n"},
        {"proc/self/mountinfo",
         "8 1 0:5 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
         "9 1 0:6 / /sys/fs/cgroup/cpu,cpuacct rw shared:7 - cgroup cgroup rw,cpu,cpuacct\n"},
        {"sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "300000"},
        {"sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us", "100000"}},
       3},
      // A child group in a container, which sees its own group at the mount point.
      {{{"proc/self/cgroup", "4:cpu:/docker/ab/child\n"},
        {"proc/self/mountinfo",
         "9 1 0:6 /docker/ab /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu\n"},
        {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "800000"},
        {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"},
        {"sys/fs/cgroup/cpu/child/cpu.cfs_quota_us", "200000"},
        {"sys/fs/cgroup/cpu/child/cpu.cfs_period_us", "100000"}},
       2},
      // Version 2 in an unusual place, beside a mount of another group with a similar name.
      {{{"proc/self/cgroup", "0::/a b/c\n"},
        {"proc/self/mountinfo",
         "8 1 0:6 /a /other rw - cgroup2 none rw\n"
         "9 1 0:6 /a\\040b /my\\040groups rw - cgroup2 none rw\n"},
        {"other/cpu.max", "100000 100000"},
        {"my groups/c/cpu.max", "500000 100000"}},
       5},
  };
  const fs::path root = fs::path(testing::TempDir()) / ("softlane-" + std::to_string(getpid()));
  for (const auto& [files, cpus] : table) {
    for (const auto& [name, text] : files) {
      fs::create_directories((root / name).parent_path());
      std::ofstream(root / name) << text;
    }
    EXPECT_EQ(os::cgroup_cpu_quota(root), cpus);
    fs::remove_all(root);
  }
}

TEST(FloatMode, NeitherMattersNorChanges) {
  for (const Op op : {Op::kSoftmax, Op::kIndexLoss}) {
    Case c = kThreaded;
    c.op = op;
    c.dtype = DType::kFloat64;  // So that the test's own code rounds nothing.
    c.logits = Logits::kSpread;
    c.loss = {.reduction = ops::Reduction::kMean, .class_weights = true};
    Inputs inputs = make_inputs(c);
    const Outputs expected = run(c, inputs);

    std::fesetround(FE_UPWARD);
    std::feclearexcept(FE_ALL_EXCEPT);
    const Outputs got = run(c, inputs);
    EXPECT_EQ(std::fetestexcept(FE_ALL_EXCEPT), 0);
    const volatile double smallest = 0x1p-1074;
    EXPECT_GT(1 + smallest, 1);
    EXPECT_GT(smallest + smallest, smallest);
    std::fesetround(FE_TONEAREST);
    EXPECT_TRUE(got.elements == expected.elements && got.rows == expected.rows);
  }
}

TEST(Memory, AnIgnoredLongRowIsNotRead) {
  const std::int64_t classes = sysconf(_SC_PAGESIZE) / static_cast<std::int64_t>(sizeof(float));
  const Array logits(DType::kFloat32, {3, classes}, {}, Values(3 * classes, 1));
  mprotect(static_cast<float*>(logits.view().data()) + classes, classes * sizeof(float), PROT_NONE);
  const Array loss(DType::kFloat32, {});
  const Array grad(DType::kFloat32, {3, classes});
  ops::cross_entropy_with_grad(logits, Array(DType::kInt64, 3, {}, {0, -100, 5}), {}, loss, grad);
  EXPECT_FLOAT_EQ(loss.values()[0], std::log(classes));
  EXPECT_EQ(grad.values()[classes], 0);
}

TEST(Memory, ScratchDoesNotGrowWithTheBatch) {
  constexpr std::int64_t kClasses = 50257;
  const auto scratch_for = [](std::int64_t rows) {
    std::vector<float> logits(rows * kClasses);
    const MutableView view(logits.data(), {rows, kClasses});
    const int label = 0;
    float loss = 0;
    Workspace workspace;
    BackwardsPool pool(1);
    ops::cross_entropy_with_grad(view, View(&label, rows, 0), {}, MutableView(&loss, {}), view, {},
                                 {.threads = &pool, .workspace = &workspace});
    return workspace.size();
  };
  EXPECT_EQ(scratch_for(2), scratch_for(20));
  EXPECT_LT(scratch_for(2), 2 * kClasses * sizeof(float));
}

}  // namespace
}  // namespace softlane::test
