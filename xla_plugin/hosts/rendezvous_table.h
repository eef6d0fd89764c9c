#ifndef XLA_PLUGIN_HOSTS_RENDEZVOUS_TABLE_H_
#define XLA_PLUGIN_HOSTS_RENDEZVOUS_TABLE_H_

#include <deque>
#include <span>
#include <vector>

#include "xla_plugin/runtime/hosts.h"

namespace pocketpod::hosts {

// Records which hosts have reached this host's rendezvous, and with which signatures. Two hosts'
// n-th rendezvous with each other is the same one, whoever else takes part.
class RendezvousTable {
 public:
  RendezvousTable(int self, int hosts) : self_(self), arrivals_(hosts) {}

  // Queues a host's arrival. It may come at any time, since other hosts may be running ahead.
  void RecordArrival(int host, LaunchSignature signature);

  // Begins a rendezvous with `peers`. The methods below refer to it, until Close.
  void Open(std::span<const int> peers, LaunchSignature own);
  const LaunchSignature& own() const { return arrivals_[self_].front(); }

  std::vector<int> Missing() const;
  bool Disagrees() const;
  // Returns an error that lists the signature of each host that has arrived.
  Status Disagreement() const;

  // Ends the rendezvous, and returns the first error among the signatures. No host may be missing.
  Status Close();

 private:
  int self_;
  std::vector<std::deque<LaunchSignature>> arrivals_;
  std::vector<int> members_;
};

}  // namespace pocketpod::hosts

#endif  // XLA_PLUGIN_HOSTS_RENDEZVOUS_TABLE_H_
