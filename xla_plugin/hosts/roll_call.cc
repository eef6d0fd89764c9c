#include "xla_plugin/hosts/roll_call.h"

#include <algorithm>
#include <string>
#include <utility>

namespace pocketpod::hosts {

void RendezvousTable::Hear(int host, LaunchSignature intent) {
  heard_[host].push_back(std::move(intent));
}

void RendezvousTable::Open(std::span<const int> peers, LaunchSignature own) {
  members_.assign(peers.begin(), peers.end());
  members_.push_back(self_);
  std::ranges::sort(members_);
  heard_[self_] = {std::move(own)};
}

std::vector<int> RendezvousTable::Missing() const {
  std::vector<int> missing = members_;
  std::erase_if(missing, [this](int host) { return !heard_[host].empty(); });
  return missing;
}

bool RendezvousTable::Disagrees() const {
  return std::ranges::any_of(members_, [this](int host) {
    return !heard_[host].empty() && heard_[host].front().fingerprint != own().fingerprint;
  });
}

Status RendezvousTable::Disagreement() const {
  constexpr size_t kShownDigits = 8;
  std::vector<std::pair<const LaunchSignature*, std::vector<int>>> camps;
  for (const int host : members_) {
    if (heard_[host].empty()) continue;
    const LaunchSignature& intent = heard_[host].front();
    auto camp = std::ranges::find_if(
        camps, [&](const auto& each) { return each.first->fingerprint == intent.fingerprint; });
    if (camp == camps.end()) camp = camps.insert(camp, {&intent, {}});
    camp->second.push_back(host);
  }
  std::string text = "The hosts are about to run different programs together:\n";
  for (const auto& [intent, hosts] : camps) {
    text += StrCat(hosts.size() == 1 ? "  host " : "  hosts ", StrJoin(hosts, ", "), ": ",
                   intent->description, " (fingerprint ",
                   intent->fingerprint.substr(0, kShownDigits), ")\n");
  }
  const bool look_alike = std::ranges::all_of(
      camps, [this](const auto& camp) { return camp.first->description == own().description; });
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
    const LaunchSignature& intent = heard_[host].front();
    if (first.ok() && !intent.status.ok()) {
      first = {intent.status.code, StrCat("Host ", host, " failed at ", intent.description, ": ",
                                          intent.status.message)};
    }
    heard_[host].pop_front();
  }
  return first;
}

}  // namespace pocketpod::hosts
