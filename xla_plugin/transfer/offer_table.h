#ifndef XLA_PLUGIN_TRANSFER_OFFER_TABLE_H_
#define XLA_PLUGIN_TRANSFER_OFFER_TABLE_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <unordered_map>
#include <utility>

#include "xla_plugin/transfer/channel.h"
#include "xla_plugin/transfer/limits.h"
#include "xla_plugin/transfer/offer.h"
#include "xla_plugin/transfer/selection.h"
#include "xla_plugin/transfer/wire.h"

namespace pocketpod::transfer {

// A pull's right to fetch its bytes.
struct Claim {
  Selection selection;
  std::atomic<bool> is_revoked = false;
};

// Where a server's offers and its peers' pulls meet, whichever comes first. It answers the pulls.
//
// An offer is used up only once a puller has all of it. Until then other pulls of its uuid wait,
// and the next takes over if that one fails. All methods are thread-safe.
class OfferTable : public std::enable_shared_from_this<OfferTable> {
 public:
  // Up to here, the bytes come with the answer.
  static constexpr int64_t kInlineBytes = 64 << 10;

  explicit OfferTable(const Limits& limits) : limits_(limits) {}

  void Add(uint64_t uuid, const std::shared_ptr<Offer>& offer, Deadline deadline);
  // False if no such offer is pending.
  bool Withdraw(uint64_t uuid);
  // How the offer ended, which is ok if it was pulled. Nothing if it is pending at the deadline.
  std::optional<Status> Await(uint64_t uuid, Deadline deadline);

  // A peer's messages, and the end of its channel. Until then, the channel must stay alive.
  void Handle(Channel& channel, const Frame& frame);
  void Forget(Channel& channel);
  std::shared_ptr<const Claim> Find(uint64_t ticket);

  // Ends what is past its deadline. It must be called again at the time that it gives, and
  // whenever `bell` rings.
  Deadline Expire();
  const WakeupFd& wakeup() const { return wakeup_; }

  // Drops all offers, and takes no more.
  void Close();

 private:
  using PullKey = std::pair<Channel*, uint64_t>;

  struct Pull {
    uint64_t uuid = 0;
    Manifest wanted;
    size_t bytes = 0;
    Deadline deadline = kNever;
    std::list<PullKey>::iterator in_queue;
    bool is_served = false;
    uint64_t ticket = 0;
  };

  struct Entry {
    std::shared_ptr<Offer> offer;
    Deadline deadline = kNever;
    std::list<PullKey> queue;
    bool had_grace = false;
  };

  // All of these need the lock.
  // For an offer that is about to go. If its bytes went out with an answer, the puller either has
  // them or had given up, and knows which before we do. So this waits for its word, and takes
  // silence for success.
  bool IsStillPending(uint64_t uuid, std::unique_lock<std::mutex>& lock);
  bool IsAnswered(const Entry& entry) const;
  void Enqueue(Channel& channel, PullRequest request, size_t bytes);
  // Refuses a pull that does not match the offer.
  void Check(PullKey key, const Offer& offer);
  void Advance(uint64_t uuid);
  void Serve(PullKey key, const std::shared_ptr<Offer>& offer);
  void Finish(PullKey key);
  // Gives its uuid.
  uint64_t Drop(PullKey key);
  void Refuse(PullKey key, const Status& error);
  void Retire(uint64_t uuid, const Status& final_status);
  void WakeBy(Deadline deadline);

  const Limits limits_;
  const WakeupFd wakeup_;

  std::mutex mutex_;
  std::condition_variable changed_;  // A pull or an offer has gone.
  bool is_closed_ = false;
  std::unordered_map<uint64_t, Entry> entries_;
  size_t offers_ = 0;
  std::map<PullKey, Pull> pulls_;
  size_t pull_bytes_ = 0;
  std::unordered_map<uint64_t, std::shared_ptr<Claim>> claims_;
  std::set<std::pair<Deadline, uint64_t>> offer_deadlines_;
  std::set<std::pair<Deadline, PullKey>> pull_deadlines_;
  Deadline next_expiry_ = kNever;
  // What became of the latest offers that are gone.
  std::unordered_map<uint64_t, Status> final_statuses_;
  std::deque<uint64_t> final_status_order_;
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_OFFER_TABLE_H_
