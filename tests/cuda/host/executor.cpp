#include "executor.h"

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <cstring>
#include <string>
#include <utility>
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

/// Stands for the thread in the History of a word that another block has sent.
constexpr int kMail = -2;

struct Mailbox {
  /// It is -1 until the mailbox is opened.
  int address = -1;
  int missing_bytes = 0;
  bool is_collected = false;
  std::vector<int> waiting;
};

struct Block {
  Meeting meeting;
  std::vector<std::byte> shared;
  std::vector<History> history;
  int running = 0;
  Mailbox mailbox;
};

struct Thread {
  fiber resume;
  int shuffles = 0;
  /// How far it has come through the cluster's one exchange.
  enum class Exchange { kNotBegun, kArrived, kMet, kHasMail } exchange = Exchange::kNotBegun;
  std::vector<std::pair<int, std::array<std::byte, kPackBytes>>> copies;
};

/// The blocks that run together: one, unless the launch has clusters.
class Cluster {
  using Exchange = Thread::Exchange;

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
      block.mailbox = {};
    }
    for (Thread& thread : threads_) {
      thread.exchange = Exchange::kNotBegun;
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
      const bool lacks_mail = std::any_of(blocks_.begin(), blocks_.end(), [](const Block& b) {
        return !b.mailbox.waiting.empty();
      });
      throw Fault(
          (lacks_mail ? "a mailbox that never fills" : "a barrier that not all threads reach") +
          (", in block " + std::to_string(first_block)));
    }
  }

  void wait_at(Barrier barrier, int line) {
    const bool of_cluster = barrier == Barrier::kCluster;
    if (of_cluster) advance(Exchange::kArrived, Exchange::kMet, "a wait without an arrival");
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
      if (barrier != Barrier::kShuffle && !of_cluster) meeting.ordered = ++now_;
      wake(current_ / size * size, size);
    }
    suspend();
  }

  void arrive_at_cluster() { advance(Exchange::kNotBegun, Exchange::kArrived, "a second arrival"); }

  void open_mailbox(int address, int bytes) {
    advance(Exchange::kNotBegun, Exchange::kNotBegun, "a mailbox that opens after the arrival");
    reach_shared(block(), address, sizeof(std::uint64_t), sizeof(std::uint64_t), Use::kWrite);
    block().mailbox.address = address;
    block().mailbox.missing_bytes = bytes;
  }

  void send(int rank, int address, int to, const Raw& pack) {
    advance(Exchange::kMet, Exchange::kMet, "mail for a block that may not have started");
    if (rank >= shape_.cluster) fail("mail for a block outside the cluster");
    Block& owner = blocks_[rank];
    Mailbox& mailbox = owner.mailbox;
    if (mailbox.address != address) fail("mail for a mailbox that is not open");
    mailbox.missing_bytes -= kPackBytes;
    if (mailbox.missing_bytes < 0) fail("more mail than a mailbox expects");
    std::memcpy(reach_shared(owner, to, kPackBytes, kPackBytes, Use::kWrite), &pack, kPackBytes);
    for (int word = 0; word < Raw::kWords; ++word) owner.history[to / 4 + word].write = {kMail};
    if (mailbox.missing_bytes > 0) return;
    for (const int thread : std::exchange(mailbox.waiting, {})) wake(thread, 1);
  }

  void await_mail(int address) {
    advance(Exchange::kMet, Exchange::kHasMail, "a wait for a mailbox that may not be open");
    Mailbox& mailbox = block().mailbox;
    if (mailbox.address != address) fail("a wait for a mailbox that is not open");
    if (mailbox.missing_bytes > 0) {
      mailbox.waiting.push_back(current_);
      suspend();
    }
    mailbox.is_collected = true;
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

  Block& block() { return blocks_[shape_.cluster == 1 ? 0 : current_ / shape_.threads]; }

  std::byte* reach_shared(Block& owner, int offset, std::size_t bytes, std::size_t alignment,
                          Use use) {
    if (offset < 0 || offset + static_cast<int>(bytes) > shape_.shared_bytes) {
      fail("an access out of bounds in shared memory");
    }
    if ((offset & (alignment - 1)) != 0) fail("a misaligned access to shared memory");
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
    std::memset(reach_shared(block(), offset, kPackBytes, kPackBytes, Use::kWrite), 0xff,
                kPackBytes);
    auto& copy = threads_[current_].copies.emplace_back();
    copy.first = offset;
    std::memcpy(copy.second.data(), from, kPackBytes);
  }

  void await_copies() {
    auto& copies = threads_[current_].copies;
    for (const auto& [offset, pack] : copies) {
      std::memcpy(reach_shared(block(), offset, kPackBytes, kPackBytes, Use::kWrite), pack.data(),
                  kPackBytes);
    }
    copies.clear();
  }

 private:
  Warp& warp() { return warps_[current_ / kWarpSize]; }

  [[noreturn]] static void fail(const std::string& what) {
    throw Fault(what + ", in thread " + std::to_string(position.thread) + " of block " +
                std::to_string(position.block));
  }

  /// Lets other threads run until this one is woken.
  void suspend() {
    fiber scheduler = std::move(scheduler_).resume();
    scheduler_ = std::move(scheduler);
  }

  void advance(Exchange from, Exchange to, const char* otherwise) {
    if (std::exchange(threads_[current_].exchange, to) != from) fail(otherwise);
  }

  /// Woken threads go first, so each warp runs as far ahead of the others as its barriers let it.
  void wake(int first, int count) {
    for (int i = 0; i < count; ++i) {
      ready_.push_back(first + (order_ == Order::kForwards ? count - 1 - i : i));
    }
  }

  /// Whether an access is this thread's own, or a barrier has come between.
  bool is_ordered(const History::Access& access) {
    if (access.thread == kMail) return threads_[current_].exchange == Exchange::kHasMail;
    if (access.thread < 0 || access.thread == current_) return true;
    if (access.thread / shape_.threads != current_ / shape_.threads) return false;
    return block().meeting.ordered > access.time ||
           (access.thread / kWarpSize == current_ / kWarpSize &&
            warp().meeting.ordered > access.time);
  }

  void end_thread() {
    if (!threads_[current_].copies.empty()) fail("a copy that was never waited for");
    if (threads_[current_].exchange == Exchange::kArrived) fail("an arrival without a wait");
    const Mailbox& mailbox = block().mailbox;
    if (--block().running == 0 && mailbox.address >= 0 && !mailbox.is_collected) {
      fail("the end of a block that others may still be sending to");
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

std::byte* reach_shared(int offset, std::size_t bytes, std::size_t alignment, Use use) {
  return running->reach_shared(running->block(), offset, bytes, alignment, use);
}

void arrive_at_cluster() { running->arrive_at_cluster(); }

void open_mailbox(int mailbox, int bytes) { running->open_mailbox(mailbox, bytes); }

void send(int rank, int mailbox, int to, const Raw& pack) {
  running->send(rank, mailbox, to, pack);
}

void await_mail(int mailbox) { running->await_mail(mailbox); }

void copy_pack(int offset, const void* from) { running->copy_pack(offset, from); }

void await_copies() { running->await_copies(); }

}  // namespace softlane::cuda::host
