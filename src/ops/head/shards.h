// Which classes a process holds, and what it tells the others that hold the rest.
#pragma once

#include "ops/head/call.h"
#include "ops/head/matrices.h"

namespace softlane::ops::head {

/// What a process says of its call before the work starts. One that has refused sends zeros.
struct Offer {
  /// The most tokens that it can take at a time.
  std::int64_t chunk_size;
  /// Its classes, with any padding.
  std::int64_t columns;
  /// These two must be the same everywhere.
  std::uint64_t tokens_checksum;
  std::uint64_t options_checksum;
};

/// This process's classes among all. Padding is not counted.
struct Vocabulary {
  std::int64_t first;
  std::int64_t own;
  std::int64_t classes;
  /// The most tokens that every process can take at a time.
  std::int64_t chunk_size;
};

/// Of all that decides what the processes exchange, but the tokens.
std::uint64_t options_checksum(const Call& call);

/// Throws on every process if one has refused, or has other tokens or options.
Vocabulary agree(const Call& call, const Offer& own, Matrices& matrices);

/// Tells the others, which wait in agree(), that this process has failed.
void refuse(const Call& call, Matrices& matrices);

}  // namespace softlane::ops::head
