#include "xla_plugin/transfer/secret.h"

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <utility>

namespace pocketpod::transfer {

class Secret::StretchedKeys {
 public:
  Key Get(std::string_view password, const Salt& salt, const CancellationCheck& check_cancelled) {
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, kPause, [&] { return !is_busy_ || keys_.contains(salt); })) {
      lock.unlock();
      if (check_cancelled) check_cancelled();
      lock.lock();
    }
    if (const auto known = keys_.find(salt); known != keys_.end()) return known->second;

    is_busy_ = true;
    lock.unlock();
    Key key = {};
    const Status status = Catch([&] { key = Stretch(password, salt); });
    lock.lock();
    is_busy_ = false;
    changed_.notify_all();
    ThrowIfError(status);
    if (keys_.size() >= kMaxKeys) keys_.clear();
    return keys_[salt] = key;
  }

 private:
  static constexpr std::chrono::milliseconds kPause{20};
  static constexpr size_t kMaxKeys = 4096;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_busy_ = false;
  std::map<Salt, Key> keys_;
};

Secret::Secret(std::string bytes, std::shared_ptr<StretchedKeys> stretched)
    : bytes_(std::move(bytes)), stretched_(std::move(stretched)) {}

Secret Secret::Random(std::string bytes) { return {std::move(bytes), nullptr}; }

Secret Secret::Typed(std::string bytes) {
  return {std::move(bytes), std::make_shared<StretchedKeys>()};
}

Secret Secret::For(std::string_view purpose, const Key& key) {
  return Random(std::string(AsBytes(KeyedHash(AsBytes(key), purpose))));
}

Key Secret::KeyFor(const Salt& salt, const CancellationCheck& check_cancelled) const {
  return stretched_ ? stretched_->Get(bytes_, salt, check_cancelled)
                    : KeyedHash(AsBytes(salt), bytes_);
}

}  // namespace pocketpod::transfer
