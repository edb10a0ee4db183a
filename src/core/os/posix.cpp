// What Linux and macOS share.
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

#include <cstdlib>

#include "core/os.h"

namespace softlane::os {

void* load_library(const std::string& path) { return dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL); }

std::string library_error() {
  const char* const error = dlerror();  // NOLINT(concurrency-mt-unsafe): each thread has its own
  return error != nullptr ? error : "";
}

void* find_symbol(void* library, const std::string& name) { return dlsym(library, name.c_str()); }

void* find_loaded(const char* path, const std::string& name) {
  if (path == nullptr) return find_symbol(RTLD_DEFAULT, name);
  void* const library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
  return library != nullptr ? find_symbol(library, name) : nullptr;
}

void* allocate(std::size_t bytes) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20U;
  void* data = nullptr;
  if (posix_memalign(&data, bytes >= kHugePage ? kHugePage : 64, bytes) != 0) return nullptr;
#ifdef MADV_HUGEPAGE
  if (bytes >= kHugePage) madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}

void free(void* data) { std::free(data); }

bool at_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  pthread_atfork(before, in_parent, in_child);
  return true;
}

}  // namespace softlane::os
