#ifndef XLA_PLUGIN_HOSTS_RENDEZVOUS_TABLE_H_
#define XLA_PLUGIN_HOSTS_RENDEZVOUS_TABLE_H_

#include <deque>
#include <span>
#include <vector>

#include "xla_plugin/runtime/hosts.h"

namespace pocketpod::hosts {

// Who has come to this host's meeting, and with what in mind. Two hosts' n-th meetings with each
// other are the same one, whoever else is in them.
class RendezvousTable {
 public:
  RendezvousTable(int self, int hosts) : self_(self), arrivals_(hosts) {}

  // At any time: others may be meetings ahead.
  void RecordArrival(int host, LaunchSignature signature);

  // The rest is about the meeting from Open to Close.
  void Open(std::span<const int> peers, LaunchSignature own);
  const LaunchSignature& own() const { return arrivals_[self_].front(); }

  std::vector<int> Missing() const;
  bool Disagrees() const;
  // Says what each of those who have come intends.
  Status Disagreement() const;

  // Requires that none is missing. Gives the error of the first that cannot play its part.
  Status Close();

 private:
  int self_;
  std::vector<std::deque<LaunchSignature>> arrivals_;
  std::vector<int> members_;
};

}  // namespace pocketpod::hosts

#endif  // XLA_PLUGIN_HOSTS_RENDEZVOUS_TABLE_H_
