// Runs a GPU kernel on the host, with a fiber for each thread, and fails it for what a GPU would
// punish or might let pass: a barrier that not all threads reach, a race in shared memory, and an
// access that is misaligned or out of bounds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "cuda/kernels/raw.h"
#include "cuda/runtime.h"

namespace softlane::cuda::host {

/// What the address of a kernel points at.
struct KernelEntry {
  void (*run)(const void* arguments);
  std::size_t argument_bytes;
  /// The mangled name of its type.
  const char* name;
};

class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Of the blocks of a grid, and of the threads that are ready to run.
enum class Order { kForwards, kBackwards };

/// Throws Fault. Global memory is what global_memory.h has been told of. One call at a time.
void execute(const KernelEntry& kernel, const LaunchShape& shape, const void* arguments, int device,
             Order order);

// The rest is for device.h, and is called by the thread that is running.

struct Position {
  int thread;
  int block;
  int block_threads;
  int grid_blocks;
};

extern Position position;

enum class Barrier { kShuffle, kWarp, kBlock, kCluster };

/// `line` tells the barriers in a kernel's source apart.
void wait_at(Barrier barrier, int line);

/// Each thread must call this before it waits at Barrier::kCluster.
void arrive_at_cluster();

inline constexpr std::size_t kMostShuffledBytes = 128;
void shuffle(void* value, std::size_t bytes, int lanes, int line);

std::uint32_t ballot(bool flag, int line);

enum class Use { kRead, kWrite, kAtomic };

void check_global(const void* address, std::size_t bytes, std::size_t alignment, Use use);

/// The address of this block's shared memory.
std::byte* reach_shared(int offset, std::size_t bytes, std::size_t alignment, Use use);

/// The pack arrives only at await_copies().
void copy_pack(int offset, const void* from);
void await_copies();

/// A thread may read what has been sent only after its own await_mail().
void open_mailbox(int mailbox);
void expect_mail(int mailbox, int bytes);
void send(int rank, int mailbox, int to, const void* value, int bytes);
void await_mail(int mailbox, int use);

}  // namespace softlane::cuda::host
