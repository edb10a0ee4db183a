// Tensors, their histories and the arrays that they borrow form chains that can be longer than the
// stack is deep, so their destructors must not recurse.
#pragma once

#include <memory>
#include <vector>

namespace softlane::detail {

/// Drops `owner`. Whatever its destructor hands to this function is dropped after that has ended.
inline void release_without_recursion(std::shared_ptr<void> owner) {
  thread_local std::vector<std::shared_ptr<void>>* waiting = nullptr;
  if (owner.use_count() != 1) return;
  if (waiting != nullptr) return waiting->push_back(std::move(owner));
  std::vector<std::shared_ptr<void>> rest;
  waiting = &rest;
  for (owner.reset(); !rest.empty(); owner.reset()) {
    owner = std::move(rest.back());
    rest.pop_back();
  }
  waiting = nullptr;
}

}  // namespace softlane::detail
