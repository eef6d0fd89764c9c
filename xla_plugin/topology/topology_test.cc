#include "xla_plugin/topology/topology.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "xla_plugin/base/testing.h"
#include "xla_plugin/topology/serialization.h"

namespace pocketpod {
namespace {

Topology Make(std::string_view name, int64_t slices = 1) {
  return Topology(ParseTopology(name, {{"num_slices", slices}}));
}

std::pair<size_t, size_t> CountLinksAndWraps(std::string_view name) {
  const std::vector<Link> links = Make(name).Links();
  return {links.size(), std::ranges::count_if(links, &Link::wraps)};
}

TEST(Topology, ListsDevicesInLibtpusOrder) {
  const Topology pod = Make("v5e:4x4");
  std::vector<int> ids;
  for (const Site& site : pod.sites()) ids.push_back(site.id);
  EXPECT_EQ(ids, (std::vector{0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15}));
  EXPECT_EQ(pod.hosts(), 4);
  EXPECT_EQ(pod.hbm_bytes_per_device(), 16'909'328'384);
}

TEST(Topology, IdsStayPositiveAndDistinctWithTheMostSlices) {
  const Topology pod = Make("v5e:1x1", kMaxDevices);
  std::set<int> ids;
  for (const Site& site : pod.sites()) ids.insert(site.id);
  EXPECT_EQ(ids.size(), kMaxDevices);
  EXPECT_GT(*ids.begin(), 0);
}

TEST(Topology, OnlyFullAxesAndWholeCubesWrap) {
  using Counts = std::pair<size_t, size_t>;
  EXPECT_EQ(CountLinksAndWraps("v5e:1x1"), Counts(0, 0));
  EXPECT_EQ(CountLinksAndWraps("v5e:8x8"), Counts(2 * 7 * 8, 0));
  EXPECT_EQ(CountLinksAndWraps("v6e:8x16"), Counts((7 * 16) + (8 * 16), 8));
  EXPECT_EQ(CountLinksAndWraps("v4:2x4x4"), Counts(16 + 24 + 24, 0));
  EXPECT_EQ(CountLinksAndWraps("v5p:4x4x8"), Counts(3 * 128, 32 + 32 + 16));
}

TEST(Serialization, ReadsFormatVersionOne) {
  const TopologySpec spec = ParseTopology("v5e-8", {{"num_slices", int64_t{2}}});
  const std::string stored = "pocketpod-topology 1 v5e:2x4 2 2 4 1 0 0 0 4342225653835833608\n";
  EXPECT_EQ(SerializeTopology(spec), stored);
  EXPECT_EQ(DeserializeTopology("\x0a wrapped " + stored + " by jaxlib"), spec);
}

TEST(Serialization, NoticesEveryChangedOrMissingByte) {
  const std::string bytes = SerializeTopology(ParseTopology("v5p:4x4x8"));
  for (size_t at = 0; at < bytes.size(); ++at) {
    std::string changed = bytes;
    changed[at] ^= 1;
    EXPECT_ERROR(DeserializeTopology(changed), Code::kDataLoss, "damaged") << at;
    EXPECT_ERROR(DeserializeTopology(bytes.substr(0, at)), Code::kDataLoss, "damaged") << at;
  }
}

TEST(Serialization, RefusesALaterVersion) {
  EXPECT_ERROR(DeserializeTopology("pocketpod-topology 2 anything"), Code::kFailedPrecondition,
               "Upgrade pocketpod");
}

}  // namespace
}  // namespace pocketpod
