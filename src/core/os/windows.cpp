#define WIN32_LEAN_AND_MEAN
#define NOMINMAX
#include <windows.h>
// After windows.h, which it needs.
#include <malloc.h>
#include <psapi.h>

#include <algorithm>
#include <bit>
#include <filesystem>
#include <system_error>
#include <vector>

#include "core/os.h"

namespace softlane::os {

std::string library_file(const std::string& name, int /*version*/) { return "lib" + name + ".dll"; }

void* load_library(const std::string& path) {
  const std::filesystem::path file(std::u8string(path.begin(), path.end()));
  // The libraries that it needs may lie beside it.
  return LoadLibraryExW(file.c_str(), nullptr,
                        file.is_absolute() ? LOAD_WITH_ALTERED_SEARCH_PATH : 0);
}

std::string library_error() {
  return std::system_category().message(static_cast<int>(GetLastError()));
}

void* find_symbol(void* library, const std::string& name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name.c_str()));
}

void* find_loaded(const char* /*path*/, const std::string& name) {
  std::vector<HMODULE> modules(4096);
  DWORD bytes = 0;
  K32EnumProcessModules(GetCurrentProcess(), modules.data(), modules.size() * sizeof(HMODULE),
                        &bytes);
  modules.resize(std::min(modules.size(), bytes / sizeof(HMODULE)));
  for (HMODULE library : modules) {
    if (void* const found = find_symbol(library, name)) return found;
  }
  return nullptr;
}

void* allocate(std::size_t bytes) { return _aligned_malloc(bytes, 64); }

void free(void* data) { _aligned_free(data); }

void trim_heap() { _heapmin(); }

int usable_cpus() {
  DWORD_PTR own = 0;
  DWORD_PTR all = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &own, &all);
  return std::max(std::popcount(own), 1);
}

std::int64_t last_level_cache_bytes() {
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> parts(
      bytes / sizeof(SYSTEM_LOGICAL_PROCESSOR_INFORMATION));
  GetLogicalProcessorInformation(parts.data(), &bytes);
  for (const auto& part : parts) {
    if (part.Relationship == RelationCache && part.Cache.Level == 3) return part.Cache.Size;
  }
  return 0;
}

bool has_arm_bfloat16() { return false; }

bool at_fork(void (* /*before*/)(), void (* /*in_parent*/)(), void (* /*in_child*/)()) {
  return true;
}

bool is_forked_without_exec() { return false; }

}  // namespace softlane::os
