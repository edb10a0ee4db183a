// The threads of a build that has no OpenMP.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>

#include "softlane/context.h"

namespace softlane::cpu {

/// Its threads start when they are first needed and never end, so it must not be destroyed.
class Team {
 public:
  /// Runs the tasks on up to `threads` threads, the caller's among them. A thread gets the same
  /// tasks in each call. If the team is busy with another call, the caller runs them all.
  void run(int threads, int count, ThreadPool::Task task, void* state);

 private:
  enum class Turn : std::uint32_t { kIdle, kOffered, kTaken };

  struct alignas(64) Member {
    std::atomic<Turn> turn = Turn::kIdle;
  };

  void grow(int members);
  [[noreturn]] void serve(Member& member, int number) const;
  /// Runs the tasks of thread `number`, if they are still on offer.
  void take(Member& member, int number) const;
  void run_part(int number) const;

  std::atomic<bool> is_busy_ = false;
  std::deque<Member> members_;
  /// The call at hand.
  int threads_ = 0;
  int count_ = 0;
  ThreadPool::Task task_ = nullptr;
  void* state_ = nullptr;
};

}  // namespace softlane::cpu
