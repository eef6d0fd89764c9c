#include "xla_plugin/topology/spec.h"

#include <algorithm>
#include <array>

#include "xla_plugin/base/status.h"
#include "xla_plugin/topology/name.h"
#include "xla_plugin/topology/spelling.h"

namespace pocketpod {
namespace {

struct Printer {
  std::string operator()(bool value) const { return value ? "True" : "False"; }
  std::string operator()(int64_t value) const { return StrCat(value); }
  std::string operator()(float value) const { return std::to_string(value); }
  std::string operator()(const std::string& value) const { return Quote(value); }
  std::string operator()(const std::vector<int64_t>& value) const {
    return value.size() > 8 ? "(...)" : StrCat("(", StrJoin(value, ", "), ")");
  }
};

// One keyword as the user passed it.
struct Keyword {
  std::string_view topology;
  std::string_view name;
  const OptionValue& value;

  template <typename... Parts>
  [[noreturn]] void Reject(const Parts&... advice) const {
    throw Error(Code::kInvalidArgument, name, "=", std::visit(Printer(), value),
                " is not valid for topology ", Quote(topology), ": ", advice..., ".");
  }

  // Reads a value from `least` to `most` for each axis. Planar slices may leave out the third.
  Coords PerAxis(const Chip& chip, int least, int most, std::string_view example) const {
    const auto* list = std::get_if<std::vector<int64_t>>(&value);
    if (list == nullptr || std::ssize(*list) < chip.axes || list->size() > 3 ||
        std::ranges::min(*list) < least || std::ranges::max(*list) > most) {
      Reject("it takes a value for each axis, such as ", example);
    }
    Coords values = {least, least, least};
    std::ranges::transform(*list, values.begin(), [](int64_t n) { return static_cast<int>(n); });
    return values;
  }
};

void SetSlices(const Keyword& keyword, TopologySpec& spec) {
  const auto* slices = std::get_if<int64_t>(&keyword.value);
  if (slices == nullptr || *slices < 1) keyword.Reject("it takes a whole number from 1 on");
  const int64_t most = kMaxDevices / (Volume(spec.shape) * spec.chip->devices_per_chip);
  if (*slices > most) {
    keyword.Reject("a pod has at most 65,536 devices, which is ", most, " such slices");
  }
  spec.slices = static_cast<int>(*slices);
}

void SetHostBounds(const Keyword& keyword, TopologySpec& spec) {
  spec.host_bounds = keyword.PerAxis(*spec.chip, 1, kMaxDevices, "(2, 2, 1)");
}

void SetWrap(const Keyword& keyword, TopologySpec& spec) {
  const Coords wrap = keyword.PerAxis(*spec.chip, 0, 1, "(True, True, False)");
  spec.wrap = {wrap[0] == 1, wrap[1] == 1, wrap[2] == 1};
}

void CheckChipConfig(const Keyword& keyword, TopologySpec& spec) {
  const auto* config = std::get_if<std::string>(&keyword.value);
  const auto& known = spec.chip->configs;
  if (config == nullptr ||
      (!config->empty() && std::ranges::find(known, Normalize(*config)) == known.end())) {
    keyword.Reject(spec.chip->name, " is modelled as it is rented, which is '", known[0], "'");
  }
}

struct Handler {
  std::string_view name;
  void (*apply)(const Keyword&, TopologySpec&);
};

constexpr Handler kHostBoundsHandler = {"chips_per_host_bounds", SetHostBounds};
constexpr std::array kHandlers = {Handler{"num_slices", SetSlices}, kHostBoundsHandler,
                                  Handler{"chip_config_name", CheckChipConfig},
                                  Handler{"wrap", SetWrap}};

void CheckKeywordIsKnown(std::string_view topology, std::string_view keyword) {
  const Handler& nearest = *std::ranges::min_element(kHandlers, {}, [&](const Handler& handler) {
    return EditDistance(keyword.substr(0, 64), handler.name);
  });
  if (nearest.name == keyword) return;
  std::array<std::string_view, kHandlers.size()> known;
  std::ranges::transform(kHandlers, known.begin(), &Handler::name);
  throw Error(Code::kInvalidArgument, "The keyword ", Quote(keyword),
              " is not supported for topology ", Quote(topology), " (there are ",
              StrJoin(known, ", "), "). Did you mean '", nearest.name, "'?");
}

}  // namespace

TopologySpec ParseTopology(std::string_view name, const Options& options) {
  const auto [chip, shape, host_bounds] = ParseName(name);
  TopologySpec spec = {chip, shape, host_bounds, DefaultWraparound(*chip, shape)};
  for (const auto& option : options) CheckKeywordIsKnown(name, option.first);
  const auto apply = [&](const Handler& handler) {
    const auto option = options.find(handler.name);
    if (option != options.end()) handler.apply({name, handler.name, option->second}, spec);
  };

  // The hosts decide whether the shape is possible, and the other keywords rely on its being so.
  apply(kHostBoundsHandler);
  if (const auto reason = WhyImpossible(*chip, shape, spec.host_bounds)) {
    if (WhyImpossible(*chip, shape, host_bounds)) {
      RejectName(name, *reason, SliceName(*chip, NearestShape(*chip, shape)));
    }
    const auto& [keyword, value] = *options.find(kHostBoundsHandler.name);
    Keyword{name, keyword, value}.Reject(*reason, "; try (", StrJoin(host_bounds, ", "), ")");
  }
  std::ranges::for_each(kHandlers, apply);
  return spec;
}

}  // namespace pocketpod
