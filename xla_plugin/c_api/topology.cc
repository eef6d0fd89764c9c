#include <array>
#include <memory>
#include <string>
#include <vector>

#include "xla_plugin/c_api/api.h"
#include "xla_plugin/c_api/handles.h"
#include "xla_plugin/c_api/table.h"
#include "xla_plugin/topology/serialization.h"

namespace pocketpod::c_api {
namespace {

thread_local int single_process_scopes = 0;

std::vector<int64_t> List(const auto& values) { return {values.begin(), values.end()}; }

Options DeviceAttributes(const Topology& topology, const Site& site) {
  Options attributes = {{"coords", List(site.coords)},
                        {"core_on_chip", int64_t{site.core_on_chip}},
                        {"num_cores", int64_t{topology.chip().cores_per_device}},
                        {"host_index", int64_t{site.host}},
                        {"device_memory_bytes_limit", topology.hbm_bytes_per_device()},
                        {"serialized_pod", SerializeTopology(topology.spec())}};
  // JAX tells several slices from one by whether this attribute exists.
  if (topology.spec().slices > 1) attributes["slice_index"] = int64_t{site.slice};
  return attributes;
}

Options TopologyAttributes(const TopologySpec& spec) {
  return {{"topology_name", SliceName(*spec.chip, spec.shape)},
          {"num_slices", int64_t{spec.slices}},
          {"chips_per_host_bounds", List(spec.host_bounds)},
          {"wrap", List(spec.wrap)}};
}

// Encodes a protobuf field that holds a string or a message.
std::string Field(int number, std::string_view value) {
  std::string field(1, static_cast<char>((number << 3) | 2));
  size_t size = value.size();
  for (; size >= 0x80; size >>= 7) field += static_cast<char>(size | 0x80);
  return field + static_cast<char>(size) + std::string(value);
}

// jaxlib reads a serialized topology as a PjRtTopologyDescriptionProto, to find its plugin.
std::string AsTopologyProto(const TopologySpec& spec) {
  const std::string any = Field(1, "pocketpod/Topology") + Field(2, SerializeTopology(spec));
  return Field(2, kPlatformName) + Field(3, kPlatformVersion) + Field(9, any);
}

constexpr std::array<PJRT_MemoryDescription, 3> kMemories = {
    {{MemoryKind::kDevice}, {MemoryKind::kPinnedHost}, {MemoryKind::kUnpinnedHost}}};
constexpr std::array kMemoryList = {kMemories.data(), &kMemories[1], &kMemories[2]};
constexpr std::array kMemoryKindIds = {0, 1, 2};

void AddDeviceDescriptionFunctions(PJRT_Api& api, PJRT_MemoryDescriptions_Extension& memories) {
  Bind(api.PJRT_DeviceDescription_Id, [](auto& args) { args.id = args.device_description->id; });
  Bind(api.PJRT_DeviceDescription_ProcessIndex, [](auto& args) {
    args.process_index = single_process_scopes > 0 ? 0 : args.device_description->process_index;
  });
  Bind(api.PJRT_DeviceDescription_Attributes, [](auto& args) {
    SetOutput(args.device_description->attributes, args.attributes, args.num_attributes);
  });
  Bind(api.PJRT_DeviceDescription_Kind, [](auto& args) {
    SetOutput(args.device_description->kind, args.device_kind, args.device_kind_size);
  });
  Bind(api.PJRT_DeviceDescription_DebugString, [](auto& args) {
    SetOutput(args.device_description->short_name, args.debug_string, args.debug_string_size);
  });
  Bind(api.PJRT_DeviceDescription_ToString, [](auto& args) {
    SetOutput(args.device_description->long_name, args.to_string, args.to_string_size);
  });
  Bind(memories.PJRT_DeviceDescription_MemoryDescriptions, [](auto& args) {
    SetOutput(kMemoryList, args.memory_descriptions, args.num_memory_descriptions);
    args.default_memory_index = 0;
  });
  Bind(memories.PJRT_MemoryDescription_Kind, [](auto& args) {
    SetOutput(Name(args.memory_description->kind), args.kind, args.kind_size);
    args.kind_id = static_cast<int>(args.memory_description->kind);
  });
}

}  // namespace

void AddTopologyFunctions(PJRT_Api& api, PJRT_MemoryDescriptions_Extension& memories) {
  AddDeviceDescriptionFunctions(api, memories);
  Bind(api.PJRT_TopologyDescription_Create, [](auto& args) {
    const TopologySpec spec = ParseTopology({args.topology_name, args.topology_name_size},
                                            ToOptions({args.create_options, args.num_options}));
    args.topology = new PJRT_TopologyDescription(std::make_shared<Topology>(spec));
  });
  Bind(api.PJRT_TopologyDescription_Deserialize, [](auto& args) {
    const TopologySpec spec =
        DeserializeTopology({args.serialized_topology, args.serialized_topology_size});
    args.topology = new PJRT_TopologyDescription(std::make_shared<Topology>(spec));
  });
  Bind(api.PJRT_TopologyDescription_Destroy, [](auto& args) { delete args.topology; });
  Bind(api.PJRT_TopologyDescription_Serialize, [](auto& args) {
    SetOutput(args.topology->serialized, args.serialized_bytes, args.serialized_bytes_size);
    args.serialized_topology = nullptr;
    args.serialized_topology_deleter = KeepAlive;
  });
  Bind(api.PJRT_TopologyDescription_Fingerprint,
       [](auto& args) { args.fingerprint = Fingerprint(args.topology->topology->spec()); });
  Bind(api.PJRT_TopologyDescription_PlatformName,
       [](auto& args) { SetOutput(kPlatformName, args.platform_name, args.platform_name_size); });
  Bind(api.PJRT_TopologyDescription_PlatformVersion, [](auto& args) {
    SetOutput(kPlatformVersion, args.platform_version, args.platform_version_size);
  });
  Bind(api.PJRT_TopologyDescription_GetDeviceDescriptions, [](auto& args) {
    SetOutput(args.topology->devices, args.descriptions, args.num_descriptions);
  });
  Bind(api.PJRT_TopologyDescription_Attributes, [](auto& args) {
    SetOutput(args.topology->attributes, args.attributes, args.num_attributes);
  });
  Bind(api.PJRT_TopologyDescription_GetMemorySpaceKindIds, [](auto& args) {
    SetOutput(kMemoryKindIds, args.memory_space_kind_ids, args.num_memory_space_kind_ids);
  });
}

ScopedSingleProcess::ScopedSingleProcess() { ++single_process_scopes; }

ScopedSingleProcess::~ScopedSingleProcess() { --single_process_scopes; }

}  // namespace pocketpod::c_api

PJRT_DeviceDescription::PJRT_DeviceDescription(const pocketpod::Topology& topology,
                                               const pocketpod::Site& site, int process_index)
    : id(site.id),
      process_index(process_index),
      kind(topology.chip().device_kind),
      short_name(pocketpod::StrCat("pocketpod:", site.id)),
      long_name(pocketpod::StrCat("pocketpod.Device(id=", site.id, ", host_index=", site.host,
                                  ", coords=(", pocketpod::StrJoin(site.coords, ","),
                                  "), core_on_chip=", site.core_on_chip, ")")),
      attributes(pocketpod::c_api::DeviceAttributes(topology, site)) {}

PJRT_TopologyDescription::PJRT_TopologyDescription(
    std::shared_ptr<const pocketpod::Topology> pod,
    std::optional<pocketpod::DeviceOwnership> ownership)
    : topology(std::move(pod)),
      attributes(pocketpod::c_api::TopologyAttributes(topology->spec())),
      serialized(pocketpod::c_api::AsTopologyProto(topology->spec())) {
  for (const pocketpod::Site& site : topology->sites()) {
    const int index = static_cast<int>(devices.size());
    devices.Add(*topology, site, ownership ? ownership->OwnerOf(index) : site.host);
  }
}
