#include "xla_plugin/hosts/rendezvous_table.h"

#include <algorithm>
#include <string>
#include <utility>

namespace pocketpod::hosts {

void RendezvousTable::RecordArrival(int host, LaunchSignature signature) {
  arrivals_[host].push_back(std::move(signature));
}

void RendezvousTable::Open(std::span<const int> peers, LaunchSignature own) {
  members_.assign(peers.begin(), peers.end());
  members_.push_back(self_);
  std::ranges::sort(members_);
  arrivals_[self_] = {std::move(own)};
}

std::vector<int> RendezvousTable::Missing() const {
  std::vector<int> missing = members_;
  std::erase_if(missing, [this](int host) { return !arrivals_[host].empty(); });
  return missing;
}

bool RendezvousTable::Disagrees() const {
  return std::ranges::any_of(members_, [this](int host) {
    return !arrivals_[host].empty() && arrivals_[host].front().fingerprint != own().fingerprint;
  });
}

Status RendezvousTable::Disagreement() const {
  constexpr size_t kShownDigits = 8;
  std::vector<std::pair<const LaunchSignature*, std::vector<int>>> groups;
  for (const int host : members_) {
    if (arrivals_[host].empty()) continue;
    const LaunchSignature& signature = arrivals_[host].front();
    auto group = std::ranges::find_if(
        groups, [&](const auto& each) { return each.first->fingerprint == signature.fingerprint; });
    if (group == groups.end()) group = groups.insert(group, {&signature, {}});
    group->second.push_back(host);
  }
  std::string text = "The hosts are about to run different programs together:\n";
  for (const auto& [signature, hosts] : groups) {
    text += StrCat(hosts.size() == 1 ? "  host " : "  hosts ", StrJoin(hosts, ", "), ": ",
                   signature->description, " (fingerprint ",
                   signature->fingerprint.substr(0, kShownDigits), ")\n");
  }
  const bool look_alike = std::ranges::all_of(
      groups, [this](const auto& group) { return group.first->description == own().description; });
  text += look_alike
              ? "They come from the same lines, so a constant, a shape, a sharding or a static "
                "argument differs, or a branch that was taken while tracing. Pass what depends on "
                "the host as an array."
              : "Every host must call the same programs in the same order. Look for a branch or a "
                "loop that depends on the host, or on its data.";
  return {Code::kFailedPrecondition, text};
}

Status RendezvousTable::Close() {
  Status first;
  for (const int host : std::exchange(members_, {})) {
    const LaunchSignature& signature = arrivals_[host].front();
    if (first.ok() && !signature.status.ok()) {
      first = {signature.status.code, StrCat("Host ", host, " failed at ", signature.description,
                                             ": ", signature.status.message)};
    }
    arrivals_[host].pop_front();
  }
  return first;
}

}  // namespace pocketpod::hosts
