#include "xla_plugin/file_guard/run.h"

#include <fcntl.h>
#include <sodium/crypto_shorthash_siphash24.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include <algorithm>

namespace pocketpod::file_guard {
namespace {

// The result is never zero, which marks a free slot.
uint64_t Hash(std::string_view key) {
  constexpr std::array<unsigned char, crypto_shorthash_siphash24_KEYBYTES> kNoSecret = {};
  uint64_t hash = 0;
  crypto_shorthash_siphash24(reinterpret_cast<unsigned char*>(&hash),
                             reinterpret_cast<const unsigned char*>(key.data()), key.size(),
                             kNoSecret.data());
  return std::max<uint64_t>(hash, 1);
}

Run* RunAt(void* memory) { return memory == MAP_FAILED ? nullptr : static_cast<Run*>(memory); }

Run* Attach(int id) {
  shmid_ds info = {};
  if (shmctl(id, IPC_STAT, &info) != 0 || info.shm_segsz != sizeof(Run)) return nullptr;
  return RunAt(shmat(id, nullptr, 0));
}

}  // namespace

void SharedSet::Insert(std::string_view key) {
  const uint64_t hash = Hash(key);
  auto& bucket = buckets_[hash % kBuckets];
  for (std::atomic<uint64_t>& slot : bucket) {
    if (uint64_t found = 0; slot.compare_exchange_strong(found, hash) || found == hash) return;
  }
  bucket[hash / kBuckets % kBucketSize] = hash;
}

bool SharedSet::Contains(std::string_view key) const {
  const uint64_t hash = Hash(key);
  return std::ranges::any_of(buckets_[hash % kBuckets],
                             [&](uint64_t each) { return each == hash; });
}

Run* Run::Join(int64_t start, int id) {
  if (Run* const known = Attach(id)) {
    if (known->start == start) return known;
    shmdt(known);  // Another run has got that id since.
  }
  id = shmget(IPC_PRIVATE, sizeof(Run), IPC_CREAT | 0600);
  Run* run = Attach(id);
  shmctl(id, IPC_RMID, nullptr);  // Others can still attach while any process is attached.
  if (run == nullptr) {  // In a sandbox that forbids this, each program keeps notes of its own.
    run = RunAt(
        mmap(nullptr, sizeof(Run), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  }
  if (run == nullptr) return nullptr;
  // The memory starts as zeros, so the sets are empty, and take no pages yet.
  run->start = start;
  run->id = id;
  run->starting_folder = Path(AT_FDCWD, ".", Path::kFollowLink);
  return run;
}

}  // namespace pocketpod::file_guard
