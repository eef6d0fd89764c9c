#include "xla_plugin/topology/serialization.h"

#include <sstream>
#include <vector>

#include "xla_plugin/base/status.h"

namespace pocketpod {
namespace {

constexpr std::string_view kMagic = "pocketpod-topology ";
constexpr int kVersion = 1;
constexpr size_t kMaxLineBytes = 256;

std::string Fields(const TopologySpec& spec) {
  return StrCat(SliceName(*spec.chip, spec.shape), " ", spec.slices, " ",
                StrJoin(spec.host_bounds, " "), " ", StrJoin(spec.wrap, " "));
}

[[noreturn]] void RejectAsDamaged() {
  throw Error(Code::kDataLoss,
              "These bytes are damaged, or are not a pocketpod topology. Serialize it again.");
}

}  // namespace

uint64_t Fingerprint(const TopologySpec& spec) {
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a.
  for (const char c : Fields(spec)) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  return hash;
}

std::string SerializeTopology(const TopologySpec& spec) {
  return StrCat(kMagic, kVersion, " ", Fields(spec), " ", Fingerprint(spec), "\n");
}

TopologySpec DeserializeTopology(std::string_view bytes) {
  const size_t start = bytes.find(kMagic);
  if (start == std::string_view::npos) RejectAsDamaged();
  bytes.remove_prefix(start);
  std::istringstream line(std::string(bytes.substr(kMagic.size(), kMaxLineBytes)));

  int version = 0;
  if (line >> version && version > kVersion) {
    throw Error(Code::kFailedPrecondition, "This topology has format version ", version,
                ", and this pocketpod reads up to version ", kVersion, ". Upgrade pocketpod.");
  }
  std::string name;
  int64_t slices = 0;
  std::vector<int64_t> hosts(3);
  std::vector<int64_t> wrap(3);
  line >> name >> slices >> hosts[0] >> hosts[1] >> hosts[2] >> wrap[0] >> wrap[1] >> wrap[2];
  TopologySpec spec = {};
  const Status parsed = Catch([&] {
    spec = ParseTopology(
        name, {{"num_slices", slices}, {"chips_per_host_bounds", hosts}, {"wrap", wrap}});
  });
  if (!parsed.ok() || !bytes.starts_with(SerializeTopology(spec))) RejectAsDamaged();
  return spec;
}

}  // namespace pocketpod
