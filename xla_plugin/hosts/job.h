#ifndef XLA_PLUGIN_HOSTS_JOB_H_
#define XLA_PLUGIN_HOSTS_JOB_H_

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "xla_plugin/hosts/control_connections.h"
#include "xla_plugin/hosts/cross_host_transfer_manager.h"
#include "xla_plugin/hosts/rendezvous_table.h"
#include "xla_plugin/runtime/hosts.h"
#include "xla_plugin/runtime/thread_pool.h"

namespace pocketpod::hosts {

// This process's part in a job of several. It waits for a slow host without end, and fails as soon
// as it is certain that one will never come.
class Job : public Hosts {
 public:
  struct Address {
    std::string ip;
    uint16_t control_port = 0;
    uint16_t transfer_port = 0;
  };
  struct Wait {
    std::vector<int> hosts;
    std::string what;
    transfer::Deadline since;
  };

  // Listens on `ip` for hosts that have the `key`.
  Job(int self, int count, const std::string& ip, const transfer::Key& key);
  ~Job() override { Close(); }

  const Address& address() const { return address_; }

  // Once, before all else. Returns when all hosts have called it.
  void Connect(std::span<const Address> addresses);

  int self() const override { return self_; }
  int count() const override { return static_cast<int>(members_.size()); }
  std::shared_ptr<Event> Rendezvous(std::span<const int> peers, LaunchSignature signature) override;
  void Send(const CrossHostTransfer& spec, std::span<const ShardRef> shards) override;
  std::vector<ShardRef> Receive(const CrossHostTransfer& spec) override;
  void Abort(const Status& cause) override;
  Status failure() const override;

  // A meeting comes before a shipment, which comes before the end of the job.
  std::optional<Wait> CurrentWait() const;

  // Takes no more meetings or shipments, and goes on serving those that others still need. Call it
  // until it returns true, which it does when all hosts have left or the job is broken.
  bool Leave(transfer::Duration timeout);

  void Close();

 private:
  struct Member {
    // Set once the host is leaving.
    std::optional<uint64_t> transfer_count;
    bool has_left = false;
  };
  using Lock = std::unique_lock<std::mutex>;

  void Handle(int host, const transfer::Frame& frame);
  void HandleEnd(int host, const Status& cause);
  // Ends the meeting if it can, and lets go of the lock.
  void Advance(Lock lock);
  void ReportDisagreement();
  // Fails the shipments that can no longer arrive.
  void CheckExpected();

  // These need the lock.
  Status Refusal() const;
  void Broadcast(const std::string& frame) const;
  std::vector<int> RemainingHosts() const;

  const int self_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Member> members_;
  Status failure_;
  RendezvousTable rendezvous_table_;
  std::shared_ptr<Event> rendezvous_;
  transfer::Deadline rendezvous_since_;
  transfer::Deadline leaving_since_;
  bool abort_pending_ = false;  // The meeting cannot succeed, and a worker is about to say so.
  bool is_closed_ = false;

  CrossHostTransferManager transfer_manager_;
  ControlConnections connections_;
  const Address address_;
  ThreadPool workers_;  // Last, so that they are joined first.
};

}  // namespace pocketpod::hosts

#endif  // XLA_PLUGIN_HOSTS_JOB_H_
