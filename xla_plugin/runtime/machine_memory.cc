#include "xla_plugin/runtime/machine_memory.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <thread>

#include "xla_plugin/base/status.h"

namespace pocketpod {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max() / 2;

// Require pauses between checks, since another thread frees the arrays that were just deleted.
constexpr std::chrono::milliseconds kPause(20);
constexpr int kMaxPauses = 50;

// Returns the number after `key` at the start of a line, or without a key the file's first number.
std::optional<int64_t> Number(const std::string& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    int64_t number = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> number) {
      return number;
    }
  }
  return std::nullopt;
}

// The files in which one version of cgroups reports memory.
struct Cgroups {
  std::string_view controller;
  std::string_view mount;
  std::string_view limit;
  std::string_view usage;
  std::string_view statistics_prefix;
};

constexpr std::array kCgroups = {
    Cgroups{"::", "/sys/fs/cgroup", "/memory.max", "/memory.current", ""},
    Cgroups{":memory:", "/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes",
            "total_"},
};

int64_t RoomIn(const std::string& folder, const Cgroups& version) {
  const std::optional<int64_t> limit = Number(StrCat(folder, version.limit));
  if (!limit || *limit >= kUnlimited) return kUnlimited;
  int64_t room = *limit - Number(StrCat(folder, version.usage)).value_or(0);
  for (const char* cache : {"active_file ", "inactive_file "}) {
    room += Number(folder + "/memory.stat", StrCat(version.statistics_prefix, cache)).value_or(0);
  }
  return std::max<int64_t>(room, 0);
}

int64_t RoomInCgroups(const std::string& root) {
  int64_t room = kUnlimited;
  std::ifstream memberships(root + "/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    for (const Cgroups& version : kCgroups) {
      const size_t found = line.find(version.controller);
      if (found == std::string::npos) continue;
      // The limits of all ancestors count. In a container, only the topmost folder may be there.
      std::string path = line.substr(found + version.controller.size()) + "/";
      for (size_t end = path.rfind('/'); end != std::string::npos; end = path.rfind('/')) {
        path.resize(end);
        room = std::min(room, RoomIn(StrCat(root, version.mount, path), version));
      }
    }
  }
  return room;
}

}  // namespace

int64_t MachineMemory::Available() const {
  const std::string path = root_ + "/proc/meminfo";
  const std::optional<int64_t> kib = Number(path, "MemAvailable:");
  const int64_t free = kib ? (*kib + Number(path, "SwapFree:").value_or(0)) * 1024 : kUnlimited;
  return std::min(free, RoomInCgroups(root_));
}

void MachineMemory::Require(int64_t bytes, std::string_view what) {
  if (bytes < kFewBytes || unchecked_bytes_.fetch_add(bytes) + bytes < kStepBytes) return;
  unchecked_bytes_ = 0;
  const int64_t wanted = std::max(bytes, kStepBytes);
  int64_t available = 0;
  for (int pauses = 0; pauses <= kMaxPauses; ++pauses) {
    // In this order, a program that ends in between counts twice rather than not at all.
    const int64_t occupied = Occupied();
    available = Available();
    if (wanted <= available + occupied) return;
    const int64_t ours = Number(root_ + "/proc/self/status", "VmRSS:").value_or(0) * 1024;
    if (wanted > available + occupied + ours) break;
    std::this_thread::sleep_for(kPause);
  }
  unchecked_bytes_ = kStepBytes;
  throw Error(Code::kResourceExhausted, what, " needs ", FormatBytes(bytes),
              " of this machine's own memory, which has ", FormatBytes(available),
              " left. pocketpod keeps the arrays of all its devices there. To check shardings and "
              "HBM at full size without computing big arrays: --mode dry, or POCKETPOD_MODE=dry.");
}

std::shared_ptr<Event> MachineMemory::NextDependency(int64_t bytes) const {
  if (bytes < kStepBytes) return nullptr;
  const std::scoped_lock lock(mutex_);
  const int64_t running = running_.Total();
  return running > 0 && bytes + running > Available() ? running_.NextEnd() : nullptr;
}

void MachineMemory::Occupy(int64_t bytes, std::shared_ptr<Event> end, bool may_block) {
  if (bytes < kStepBytes) return;
  const std::scoped_lock lock(mutex_);
  (may_block ? blocking_ : running_).Add(bytes, std::move(end));
}

int64_t MachineMemory::Occupied() const {
  const std::scoped_lock lock(mutex_);
  return running_.Total() + blocking_.Total();
}

}  // namespace pocketpod
