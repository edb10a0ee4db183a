#include "executor.h"

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <cstring>
#include <map>
#include <span>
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

/// The unit of shared memory in which races are found.
constexpr int kCellBytes = 2;

/// The last accesses to one cell of shared memory. Threads are numbered through the cluster.
struct History {
  struct Access {
    int thread = -1;
    Time time = 0;
  };

  Access write;
  Access read;
  Access atomic;
};

/// Stands for the thread in the History of a cell that another block has sent. Its time is then the
/// number of the exchange.
constexpr int kMail = -2;

struct Mailbox {
  /// How often it has been full.
  int uses = 0;
  bool is_expecting = false;
  int missing_bytes = 0;
  std::vector<int> waiting;
};

struct Block {
  Meeting meeting;
  std::vector<std::byte> shared;
  std::vector<History> history;
  int running = 0;
  /// By their addresses.
  std::map<int, Mailbox> mailboxes;
  /// The exchanges that some thread has waited for.
  int exchanges = 0;
  /// The block's last barrier before it sent its part of an even exchange, and of an odd one.
  Time ordered_at_send[2] = {};
};

struct Thread {
  fiber resume;
  int shuffles = 0;
  /// How far it has come through the cluster's barrier.
  enum class Exchange { kNotBegun, kArrived, kMet } exchange = Exchange::kNotBegun;
  /// Those whose mail it has waited for.
  Time exchanges = 0;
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
      block.history.assign(shape_.shared_bytes / kCellBytes, {});
      block.running = shape_.threads;
      block.mailboxes.clear();
      block.exchanges = 0;
    }
    for (Thread& thread : threads_) {
      thread.exchange = Exchange::kNotBegun;
      thread.exchanges = 0;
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
        return std::ranges::any_of(b.mailboxes,
                                   [](const auto& box) { return !box.second.waiting.empty(); });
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

  void open_mailbox(int address) {
    advance(Exchange::kNotBegun, Exchange::kNotBegun, "a mailbox that opens after the arrival");
    reach_shared(block(), address, sizeof(std::uint64_t), sizeof(std::uint64_t), Use::kWrite);
    block().mailboxes[address] = {};
  }

  void expect_mail(int address, int bytes) {
    Mailbox& mailbox = mailbox_of(block(), address);
    if (std::exchange(mailbox.is_expecting, true)) fail("a mailbox that is expecting already");
    add_missing(mailbox, bytes);
  }

  void send(int rank, int address, int to, const void* value, int bytes) {
    advance(Exchange::kMet, Exchange::kMet, "mail for a block that may not have started");
    if (rank >= shape_.cluster) fail("mail for a block outside the cluster");
    Block& owner = blocks_[rank];
    if (owner.running == 0) fail("the end of a block that others may still be sending to");
    const Time exchange = threads_[current_].exchanges;
    block().ordered_at_send[exchange % 2] = block().meeting.ordered;
    for (History& history : cells_of(owner, to, bytes, bytes)) {
      // The sender knows only of what the owner did before it sent its part of the last exchange.
      const bool was_mail = history.write.thread == kMail;
      if (was_mail ? history.write.time + 2 > exchange ||
                         (history.read.thread >= 0 &&
                          history.read.time >= owner.ordered_at_send[(exchange + 1) % 2])
                   : history.write.thread >= 0 || history.read.thread >= 0) {
        fail("a race in shared memory: mail over what may still be read");
      }
      history = {.write = {kMail, exchange}, .read = {}, .atomic = {}};
    }
    std::memcpy(owner.shared.data() + to, value, bytes);
    add_missing(mailbox_of(owner, address), -bytes);
  }

  void await_mail(int address, int use) {
    advance(Exchange::kMet, Exchange::kMet, "a wait for a mailbox that may not be open");
    Mailbox& mailbox = mailbox_of(block(), address);
    if (mailbox.uses > use + 1 || mailbox.uses < use) fail("a wait for another use of a mailbox");
    if (mailbox.uses == use) {
      mailbox.waiting.push_back(current_);
      suspend();
    }
    block().exchanges =
        std::max<int>(block().exchanges, static_cast<int>(++threads_[current_].exchanges));
  }

  void shuffle(void* value, std::size_t bytes, int lanes, int line) {
    auto& values = warp().lanes[threads_[current_].shuffles++ % 2];
    const int lane = current_ % kWarpSize;
    std::memcpy(values[lane].data(), value, bytes);
    wait_at(Barrier::kShuffle, line);
    std::memcpy(value, values.at(lane ^ lanes).data(), bytes);
  }

  std::uint32_t ballot(bool flag, int line) {
    auto& values = warp().lanes[threads_[current_].shuffles++ % 2];
    values[current_ % kWarpSize][0] = static_cast<std::byte>(flag);
    wait_at(Barrier::kShuffle, line);
    std::uint32_t votes = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      votes |= static_cast<std::uint32_t>(values[lane][0]) << lane;
    }
    return votes;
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
    for (History& history : cells_of(owner, offset, bytes, alignment)) {
      if (!is_ordered(history.write) || (use != Use::kRead && !is_ordered(history.read)) ||
          (use != Use::kAtomic && !is_ordered(history.atomic))) {
        fail("a race in shared memory, for want of a barrier, at byte " + std::to_string(offset));
      }
      // This thread's own access must not hide that of another which it is not ordered with.
      History::Access& last = use == Use::kWrite  ? history.write
                              : use == Use::kRead ? history.read
                                                  : history.atomic;
      if (is_ordered(last)) last = {current_, now_};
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

  std::span<History> cells_of(Block& owner, int offset, std::size_t bytes,
                              std::size_t alignment) const {
    if (offset < 0 || offset + static_cast<int>(bytes) > shape_.shared_bytes) {
      fail("an access out of bounds in shared memory");
    }
    if ((offset & (alignment - 1)) != 0) fail("a misaligned access to shared memory");
    return {&owner.history[offset / kCellBytes], (bytes + kCellBytes - 1) / kCellBytes};
  }

  static Mailbox& mailbox_of(Block& owner, int address) {
    const auto found = owner.mailboxes.find(address);
    if (found == owner.mailboxes.end()) fail("a mailbox that is not open");
    return found->second;
  }

  void add_missing(Mailbox& mailbox, int bytes) {
    mailbox.missing_bytes += bytes;
    if (!mailbox.is_expecting || mailbox.missing_bytes > 0) return;
    if (mailbox.missing_bytes < 0) fail("more mail than a mailbox expects");
    mailbox.is_expecting = false;
    ++mailbox.uses;
    for (const int thread : std::exchange(mailbox.waiting, {})) wake(thread, 1);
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
    if (access.thread == kMail) return threads_[current_].exchanges > access.time;
    if (access.thread < 0 || access.thread == current_) return true;
    if (access.thread / shape_.threads != current_ / shape_.threads) return false;
    return block().meeting.ordered > access.time ||
           (access.thread / kWarpSize == current_ / kWarpSize &&
            warp().meeting.ordered > access.time);
  }

  void end_thread() {
    if (!threads_[current_].copies.empty()) fail("a copy that was never waited for");
    if (threads_[current_].exchange == Exchange::kArrived) fail("an arrival without a wait");
    if (--block().running > 0) return;
    int uses = 0;
    for (const auto& [address, mailbox] : block().mailboxes) {
      uses += mailbox.uses + (mailbox.is_expecting || mailbox.missing_bytes != 0 ? 1 : 0);
    }
    if (uses > block().exchanges) fail("the end of a block that others may still be sending to");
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

std::uint32_t ballot(bool flag, int line) { return running->ballot(flag, line); }

void open_mailbox(int mailbox) { running->open_mailbox(mailbox); }

void expect_mail(int mailbox, int bytes) { running->expect_mail(mailbox, bytes); }

void send(int rank, int mailbox, int to, const void* value, int bytes) {
  running->send(rank, mailbox, to, value, bytes);
}

void await_mail(int mailbox, int use) { running->await_mail(mailbox, use); }

void copy_pack(int offset, const void* from) { running->copy_pack(offset, from); }

void await_copies() { running->await_copies(); }

}  // namespace softlane::cuda::host
