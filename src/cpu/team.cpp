#include "cpu/team.h"

#include <algorithm>
#include <chrono>
#include <thread>

namespace softlane::cpu {
namespace {

/// An idle thread stays awake for so long, as to wake it takes longer than a small call.
constexpr std::chrono::microseconds kSpin(200);

}  // namespace

void Team::run(int threads, int count, ThreadPool::Task task, void* state) {
  if (is_busy_.exchange(true)) {
    for (int i = 0; i < count; ++i) task(state, i);
    return;
  }
  threads = std::clamp(count, 1, threads);
  grow(threads - 1);
  threads_ = std::min(threads, static_cast<int>(members_.size()) + 1);
  count_ = count;
  task_ = task;
  state_ = state;
  for (int i = 1; i < threads_; ++i) {
    members_[i - 1].turn = Turn::kOffered;
    members_[i - 1].turn.notify_one();
  }
  run_part(0);
  for (int i = 1; i < threads_; ++i) take(members_[i - 1], i);
  for (int i = 1; i < threads_; ++i) {
    while (members_[i - 1].turn != Turn::kIdle) std::this_thread::yield();
  }
  is_busy_ = false;
}

void Team::grow(int members) {
  int started = static_cast<int>(members_.size());
  try {
    for (; started < members; ++started) {
      std::thread(&Team::serve, this, std::ref(members_.emplace_back()), started + 1).detach();
    }
  } catch (const std::exception&) {
    // The system has no more threads to give, and fewer will do.
    members_.resize(started);
  }
}

void Team::serve(Member& member, int number) const {
  while (true) {
    const auto until = std::chrono::steady_clock::now() + kSpin;
    while (member.turn != Turn::kOffered && std::chrono::steady_clock::now() < until) {
      std::this_thread::yield();
    }
    if (const Turn seen = member.turn; seen != Turn::kOffered) member.turn.wait(seen);
    take(member, number);
  }
}

void Team::take(Member& member, int number) const {
  if (Turn offered = Turn::kOffered; member.turn.compare_exchange_strong(offered, Turn::kTaken)) {
    run_part(number);
    member.turn = Turn::kIdle;
  }
}

void Team::run_part(int number) const {
  for (int i = number; i < count_; i += threads_) task_(state_, i);
}

}  // namespace softlane::cpu
