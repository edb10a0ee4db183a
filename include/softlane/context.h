// The resources an op runs on. Each has a default, so most callers never name a Context.
#pragma once

#include <cstddef>
#include <memory_resource>

namespace softlane {

/// Lets a program run softlane's work on threads of its own.
class ThreadPool {
 public:
  using Task = void (*)(void* state, int index);

  virtual ~ThreadPool() = default;

  /// The most tasks worth running at once, the calling thread included.
  virtual int size() const = 0;

  /// Calls `task(state, i)` once for each i in [0, count) and returns when all have finished.
  /// Tasks never throw or wait for each other, so any order and any number of threads will do.
  virtual void run(int count, Task task, void* state) = 0;
};

/// Scratch memory that grows to what the calls made with it need, and is then reused.
/// It serves one call at a time.
class Workspace {
 public:
  explicit Workspace(std::pmr::memory_resource* memory = std::pmr::new_delete_resource())
      : memory_(memory) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  /// Returns at least `bytes` bytes, aligned to a cache line. Earlier contents are lost.
  /// Throws MemoryError.
  std::byte* reserve(std::size_t bytes);

  /// The bytes now held.
  std::size_t size() const { return size_; }

 private:
  void release();

  std::pmr::memory_resource* memory_;
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

/// Set fields by name (`{.threads = &pool}`): later releases may add more.
struct Context {
  /// Null: get_num_threads() threads, which are OpenMP's if the build has that.
  ThreadPool* threads = nullptr;
  /// Null: a workspace that belongs to the calling thread. A GPU has `gpu_memory` instead.
  Workspace* workspace = nullptr;
  /// The cudaStream_t for work on a GPU. Null: the default stream. Work on the CPU ignores it.
  void* stream = nullptr;
  /// A GPU's scratch, which is given back as soon as the work that uses it is queued on `stream`.
  /// Null: softlane's pool, which gives a captured graph allocation nodes.
  std::pmr::memory_resource* gpu_memory = nullptr;
};

}  // namespace softlane
