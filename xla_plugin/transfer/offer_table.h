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

// Matches a server's offers with its peers' pulls, whichever comes first, and answers the pulls.
//
// An offer is used up only once a puller has all of it. Until then other pulls of its uuid wait,
// and the next takes over if that one fails. All methods are thread-safe.
class OfferTable : public std::enable_shared_from_this<OfferTable> {
 public:
  // Up to this size, the bytes are sent in the answer itself.
  static constexpr int64_t kInlineBytes = 64 << 10;

  explicit OfferTable(const Limits& limits) : limits_(limits) {}

  void Add(uint64_t uuid, const std::shared_ptr<Offer>& offer, Deadline deadline);
  // Cancels an offer. Returns false if no such offer is pending.
  bool Withdraw(uint64_t uuid);
  // Returns how the offer ended, which is ok if it was pulled, or nothing at the deadline.
  std::optional<Status> Await(uint64_t uuid, Deadline deadline);

  // Handle takes a peer's messages. Their channel must stay alive until it is passed to Forget.
  void Handle(Channel& channel, const Frame& frame);
  void Forget(Channel& channel);
  std::shared_ptr<const Claim> Find(uint64_t ticket);

  // Ends the offers and pulls that are past their deadlines. It must be called again at the time
  // that it returns, and whenever `wakeup` is signalled.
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

  // All private methods require the lock.
  //
  // Returns whether an offer that is about to be replaced or withdrawn is still pending. If its
  // bytes went out inline, the puller either has them or had given up, and knows which before we
  // do. So this waits for the puller's Done or Cancel, and takes silence for success.
  bool IsStillPending(uint64_t uuid, std::unique_lock<std::mutex>& lock);
  bool IsAnswered(const Entry& entry) const;
  void Enqueue(Channel& channel, PullRequest request, size_t bytes);
  // Refuses a pull that does not match the offer.
  void Check(PullKey key, const Offer& offer);
  void Advance(uint64_t uuid);
  void Serve(PullKey key, const std::shared_ptr<Offer>& offer);
  void Finish(PullKey key);
  // Removes a pull, and returns its uuid.
  uint64_t Drop(PullKey key);
  void Refuse(PullKey key, const Status& error);
  void Retire(uint64_t uuid, const Status& final_status);
  void WakeBy(Deadline deadline);

  const Limits limits_;
  const WakeupFd wakeup_;

  std::mutex mutex_;
  std::condition_variable changed_;  // Notified when a pull or an offer is removed.
  bool is_closed_ = false;
  std::unordered_map<uint64_t, Entry> entries_;
  size_t offers_ = 0;
  std::map<PullKey, Pull> pulls_;
  size_t pull_bytes_ = 0;
  std::unordered_map<uint64_t, std::shared_ptr<Claim>> claims_;
  std::set<std::pair<Deadline, uint64_t>> offer_deadlines_;
  std::set<std::pair<Deadline, PullKey>> pull_deadlines_;
  Deadline next_expiry_ = kNever;
  // How the most recently finished offers ended, by uuid.
  std::unordered_map<uint64_t, Status> final_statuses_;
  std::deque<uint64_t> final_status_order_;
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_OFFER_TABLE_H_
