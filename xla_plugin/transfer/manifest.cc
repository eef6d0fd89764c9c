#include "xla_plugin/transfer/manifest.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <set>
#include <string_view>
#include <utility>

#include "xla_plugin/base/status.h"

namespace pocketpod::transfer {
namespace {

constexpr int64_t kMaxBytes = int64_t{1} << 56;

bool IsValid(const Spec& spec) {
  if (spec.item_bytes < 1 || spec.item_bytes > 16 || spec.dims.size() > kMaxRank ||
      spec.tile_dims.size() != spec.dims.size()) {
    return false;
  }
  int64_t extent = spec.item_bytes;
  for (size_t dim = 0; dim < spec.dims.size(); ++dim) {
    const int64_t whole = spec.dims[dim];
    const int64_t part = spec.tile_dims[dim];
    if (whole < 0 || whole > kMaxBytes / extent) return false;
    if (whole == 0 ? part != 0 : part < 1 || whole % part != 0) return false;
    extent *= std::max<int64_t>(whole, 1);
  }
  return spec.tiles.empty() ||
         (spec.tiles.front() >= 0 && spec.tiles.back() < spec.tile_count() &&
          std::ranges::adjacent_find(spec.tiles, std::greater_equal()) == spec.tiles.end());
}

std::vector<std::string_view> Names(const Manifest& manifest) {
  std::vector<std::string_view> names;
  for (std::string_view rest = manifest.names; !rest.empty();) {
    names.push_back(rest.substr(0, rest.find('\0')));
    rest.remove_prefix(names.back().size() + 1);
  }
  return names;
}

std::string Leaf(std::string_view name) {
  return name.empty() ? "a bare array" : StrCat("the leaf ", Printable(name));
}

std::string Type(const Spec& spec) {
  return StrCat(Printable(spec.dtype), "[", StrJoin(spec.dims, ","), "]");
}

void CheckStructure(const Manifest& offered, const Manifest& wanted) {
  if (offered.names != wanted.names) {
    const std::vector<std::string_view> ours = Names(offered);
    const std::vector<std::string_view> theirs = Names(wanted);
    const auto [a, b] = std::ranges::mismatch(ours, theirs);
    throw Error(Code::kInvalidArgument, "The trees differ in structure: where the offer has ",
                a == ours.end() ? "nothing" : Leaf(*a), ", the pull asks for ",
                b == theirs.end() ? "nothing" : Leaf(*b), ".");
  }
  if (offered.containers != wanted.containers) {
    const auto at = std::ranges::mismatch(offered.containers, wanted.containers).in1;
    const size_t start = std::max<int64_t>(at - offered.containers.begin() - 60, 0);
    throw Error(Code::kInvalidArgument, "The trees differ in structure: the offer has ",
                Printable(offered.containers.substr(start)), " and the pull asks for ",
                Printable(wanted.containers.substr(start)), ".");
  }
}

// Returns whether `offered` has every tile that overlaps the box at `origin` of size `dims`.
bool Covers(const Spec& offered, const std::vector<int64_t>& origin,
            const std::vector<int64_t>& dims, size_t dim = 0, int64_t tile = 0) {
  if (dim == dims.size()) return std::ranges::binary_search(offered.tiles, tile);
  const int64_t step = offered.tile_dims[dim];
  for (int64_t cell = origin[dim] / step; cell * step < origin[dim] + dims[dim]; ++cell) {
    if (!Covers(offered, origin, dims, dim + 1, (tile * offered.cuts(dim)) + cell)) return false;
  }
  return true;
}

void CheckLeaf(const Manifest& offer, const Manifest& pull, size_t leaf) {
  const Spec& offered = offer.leaf(leaf);
  const Spec& wanted = pull.leaf(leaf);
  if (offered.dtype != wanted.dtype || offered.item_bytes != wanted.item_bytes ||
      offered.dims != wanted.dims) {
    throw Error(Code::kInvalidArgument, "The offer has ", Leaf(Names(offer)[leaf]), " as ",
                Type(offered), ", and the pull asks for ", Type(wanted), ": their ",
                offered.dtype == wanted.dtype ? "shapes" : "dtypes", " differ.");
  }
  if (wanted.bytes() == 0 || std::ssize(offered.tiles) == offered.tile_count()) return;
  for (const int64_t tile : wanted.tiles) {
    const std::vector<int64_t> origin = wanted.Origin(tile);
    if (Covers(offered, origin, wanted.tile_dims)) continue;
    throw Error(Code::kFailedPrecondition, "The offer has only ", offered.tiles.size(), " of the ",
                offered.tile_count(), " shards of ", Leaf(Names(offer)[leaf]), ", a ",
                Type(offered), ", and lacks some of the shard at [", StrJoin(origin, ","),
                "] that the pull asks for. Of an array that spans hosts, each offers its own.");
  }
}

}  // namespace

int64_t Spec::tile_count() const {
  int64_t count = 1;
  for (size_t dim = 0; dim < dims.size(); ++dim) count *= cuts(dim);
  return count;
}

int64_t Spec::tile_bytes() const {
  return std::accumulate(tile_dims.begin(), tile_dims.end(), item_bytes, std::multiplies());
}

std::vector<int64_t> Spec::Origin(int64_t tile) const {
  std::vector<int64_t> origin(dims.size());
  for (size_t dim = dims.size(); dim-- > 0; tile /= cuts(dim)) {
    origin[dim] = tile % cuts(dim) * tile_dims[dim];
  }
  return origin;
}

void Validate(const Manifest& manifest) {
  const std::string& names = manifest.names;
  bool valid = std::ranges::all_of(manifest.specs, IsValid) &&
               std::ranges::count(names, '\0') == std::ssize(manifest.leaves) &&
               (names.empty() || names.back() == '\0');
  int64_t bytes = 0;
  for (const uint32_t spec : manifest.leaves) {
    valid = valid && spec < manifest.specs.size();
    if (valid) bytes += manifest.specs[spec].bytes();
    valid = valid && bytes <= kMaxBytes;
  }
  if (!valid) throw Error(Code::kInvalidArgument, "No tree of arrays fits this description.");
}

void CheckMatch(const Manifest& offered, const Manifest& wanted) {
  CheckStructure(offered, wanted);
  std::set<std::pair<uint32_t, uint32_t>> checked;
  for (size_t leaf = 0; leaf < offered.leaves.size(); ++leaf) {
    if (checked.emplace(offered.leaves[leaf], wanted.leaves[leaf]).second) {
      CheckLeaf(offered, wanted, leaf);
    }
  }
}

}  // namespace pocketpod::transfer
