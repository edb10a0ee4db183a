#include "executor.h"

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <cstring>
#include <string>
#include <vector>

#include "global_memory.h"

namespace softlane::cuda::host {

Position position;

namespace {

using boost::context::fiber;

/// Counts the barriers that have completed, so that accesses can be placed between them.
using Time = std::uint32_t;

/// The threads that have reached a barrier.
struct Meeting {
  int arrived = 0;
  Barrier barrier = Barrier::kWarp;
  int line = 0;
  /// When these threads' accesses were last put in order.
  Time ordered = 0;
};

struct Warp {
  Meeting meeting;
  /// Shuffles take the two in turn, as a lane may start the next before another has read this one.
  std::array<std::array<std::byte, kMostShuffledBytes>, kWarpSize> lanes[2];
};

/// The last accesses to one word of shared memory. Threads are numbered through the cluster.
struct History {
  struct Access {
    int thread = -1;
    Time time = 0;
  };

  Access write;
  Access read;
};

struct Block {
  Meeting meeting;
  std::vector<std::byte> shared;
  std::vector<History> history;
  int running = 0;
  /// Whether another block has come here since the cluster last met.
  bool is_visited = false;
};

struct Thread {
  fiber resume;
  int shuffles = 0;
  std::vector<std::pair<int, std::array<std::byte, kPackBytes>>> copies;
};

/// The blocks that run together: one, unless the launch has clusters.
class Cluster {
 public:
  Cluster(const LaunchShape& shape, int device, Order order)
      : shape_(shape),
        device_(device),
        order_(order),
        threads_(shape.threads * shape.cluster),
        warps_((threads_.size() + kWarpSize - 1) / kWarpSize),
        blocks_(shape.cluster) {}

  void run(const KernelEntry& kernel, const void* arguments, int first_block) {
    static boost::context::pooled_fixedsize_stack stacks((32 << 10) + 320);
    for (Block& block : blocks_) {
      block.shared.assign(shape_.shared_bytes, std::byte{0xff});
      block.history.assign(shape_.shared_bytes / 4, {});
      block.running = shape_.threads;
    }
    for (Thread& thread : threads_) {
      thread.resume = fiber(std::allocator_arg, stacks, [&](fiber&& scheduler) {
        scheduler_ = std::move(scheduler);
        try {
          kernel.run(arguments);
          end_thread();
        } catch (const Fault& fault) {
          fault_ = fault.what();
        }
        return std::move(scheduler_);
      });
    }
    wake(0, static_cast<int>(threads_.size()));
    while (!ready_.empty() && fault_.empty()) {
      current_ = ready_.back();
      ready_.pop_back();
      position = {current_ % shape_.threads, first_block + current_ / shape_.threads,
                  shape_.threads, static_cast<int>(shape_.blocks)};
      fiber& resume = threads_[current_].resume;
      resume = std::move(resume).resume();
    }
    if (!fault_.empty()) throw Fault(fault_);
    if (std::any_of(blocks_.begin(), blocks_.end(), [](const Block& b) { return b.running > 0; })) {
      throw Fault("a barrier that not all threads reach, in block " + std::to_string(first_block));
    }
  }

  void wait_at(Barrier barrier, int line) {
    const bool of_cluster = barrier >= Barrier::kCluster;
    const bool of_block = barrier == Barrier::kBlock;
    const int size = of_cluster ? static_cast<int>(threads_.size())
                     : of_block ? shape_.threads
                                : kWarpSize;
    Meeting& meeting = of_cluster ? meeting_ : of_block ? block().meeting : warp().meeting;
    if (meeting.arrived > 0 && (meeting.barrier != barrier || meeting.line != line)) {
      fail("a barrier that not all threads reach: others wait on line " +
           std::to_string(meeting.line));
    }
    meeting.barrier = barrier;
    meeting.line = line;
    if (++meeting.arrived == size) {
      meeting.arrived = 0;
      const bool orders = barrier != Barrier::kShuffle && barrier != Barrier::kClusterWithoutMemory;
      if (orders) meeting.ordered = ++now_;
      for (Block& other : blocks_) other.is_visited &= !of_cluster;
      wake(current_ / size * size, size);
    }
    fiber scheduler = std::move(scheduler_).resume();
    scheduler_ = std::move(scheduler);
  }

  void shuffle(void* value, std::size_t bytes, int lanes, int line) {
    auto& values = warp().lanes[threads_[current_].shuffles++ % 2];
    const int lane = current_ % kWarpSize;
    std::memcpy(values[lane].data(), value, bytes);
    wait_at(Barrier::kShuffle, line);
    std::memcpy(value, values.at(lane ^ lanes).data(), bytes);
  }

  void check_global(const void* address, std::size_t bytes, std::size_t alignment, Use use) const {
    if ((reinterpret_cast<std::uintptr_t>(address) & (alignment - 1)) != 0) {
      fail("a misaligned access of " + std::to_string(bytes) + " bytes to global memory");
    }
    Allocation* const allocation = find_allocation(address);
    if (allocation == nullptr || !allocation->holds(address, bytes) || !allocation->is_live ||
        (allocation->device != device_ && allocation->device != Allocation::kHost)) {
      fail("an access out of bounds in global memory");
    }
    Traffic& traffic = allocation->traffic;
    (use == Use::kRead ? traffic.read : traffic.written) += bytes;
    if (alignment == kPackBytes) traffic.in_packs += bytes;
  }

  std::byte* reach_shared(int rank, int offset, std::size_t bytes, std::size_t alignment, Use use) {
    if (rank >= shape_.cluster || offset < 0 ||
        offset + static_cast<int>(bytes) > shape_.shared_bytes) {
      fail("an access out of bounds in shared memory");
    }
    if ((offset & (alignment - 1)) != 0) fail("a misaligned access to shared memory");
    Block& owner = rank < 0 ? block() : blocks_[rank];
    if (rank >= 0 && &owner != &block()) {
      if (owner.running == 0) fail("an access to the shared memory of a block that has ended");
      owner.is_visited = true;
    }
    for (std::size_t word = offset / 4; word < (offset + bytes + 3) / 4; ++word) {
      History& history = owner.history[word];
      if (!is_ordered(history.write) || (use == Use::kWrite && !is_ordered(history.read))) {
        fail("a race in shared memory, for want of a barrier, at byte " + std::to_string(offset));
      }
      // This thread's own read must not hide that of another which it is not ordered with.
      if (use == Use::kWrite) {
        history.write = {current_, now_};
      } else if (is_ordered(history.read)) {
        history.read = {current_, now_};
      }
    }
    return owner.shared.data() + offset;
  }

  void copy_pack(int offset, const void* from) {
    check_global(from, kPackBytes, kPackBytes, Use::kRead);
    std::memset(reach_shared(-1, offset, kPackBytes, kPackBytes, Use::kWrite), 0xff, kPackBytes);
    auto& copy = threads_[current_].copies.emplace_back();
    copy.first = offset;
    std::memcpy(copy.second.data(), from, kPackBytes);
  }

  void await_copies() {
    auto& copies = threads_[current_].copies;
    for (const auto& [offset, pack] : copies) {
      std::memcpy(reach_shared(-1, offset, kPackBytes, kPackBytes, Use::kWrite), pack.data(),
                  kPackBytes);
    }
    copies.clear();
  }

 private:
  Block& block() { return blocks_[shape_.cluster == 1 ? 0 : current_ / shape_.threads]; }
  Warp& warp() { return warps_[current_ / kWarpSize]; }

  [[noreturn]] static void fail(const std::string& what) {
    throw Fault(what + ", in thread " + std::to_string(position.thread) + " of block " +
                std::to_string(position.block));
  }

  /// Woken threads go first, so each warp runs as far ahead of the others as its barriers let it.
  void wake(int first, int count) {
    for (int i = 0; i < count; ++i) {
      ready_.push_back(first + (order_ == Order::kForwards ? count - 1 - i : i));
    }
  }

  /// Whether an access is this thread's own, or a barrier has come between.
  bool is_ordered(const History::Access& access) {
    if (access.thread < 0 || access.thread == current_ || meeting_.ordered > access.time)
      return true;
    if (access.thread / shape_.threads != current_ / shape_.threads) return false;
    return block().meeting.ordered > access.time ||
           (access.thread / kWarpSize == current_ / kWarpSize &&
            warp().meeting.ordered > access.time);
  }

  void end_thread() {
    if (!threads_[current_].copies.empty()) fail("a copy that was never waited for");
    if (--block().running == 0 && block().is_visited) {
      fail("the end of a block whose shared memory another may still be reading");
    }
  }

  const LaunchShape& shape_;
  int device_;
  Order order_;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  std::vector<Block> blocks_;
  Meeting meeting_;
  std::vector<int> ready_;
  int current_ = 0;
  Time now_ = 0;
  fiber scheduler_;
  std::string fault_;
};

Cluster* running = nullptr;

}  // namespace

void execute(const KernelEntry& kernel, const LaunchShape& shape, const void* arguments, int device,
             Order order) {
  Cluster cluster(shape, device, order);
  running = &cluster;
  const auto clusters = static_cast<int>(shape.blocks / shape.cluster);
  for (int i = 0; i < clusters; ++i) {
    cluster.run(kernel, arguments,
                (order == Order::kForwards ? i : clusters - 1 - i) * shape.cluster);
  }
}

void wait_at(Barrier barrier, int line) { running->wait_at(barrier, line); }

void shuffle(void* value, std::size_t bytes, int lanes, int line) {
  running->shuffle(value, bytes, lanes, line);
}

void check_global(const void* address, std::size_t bytes, std::size_t alignment, Use use) {
  running->check_global(address, bytes, alignment, use);
}

std::byte* reach_shared(int rank, int offset, std::size_t bytes, std::size_t alignment, Use use) {
  return running->reach_shared(rank, offset, bytes, alignment, use);
}

void copy_pack(int offset, const void* from) { running->copy_pack(offset, from); }

void await_copies() { running->await_copies(); }

}  // namespace softlane::cuda::host
