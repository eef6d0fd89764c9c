#include "xla_plugin/c_api/handles.h"
#include "xla_plugin/c_api/table.h"

namespace pocketpod::c_api {
namespace {

PJRT_DeviceDescription& Description(const PJRT_Device* device) {
  return device->client.description.devices[device->index];
}

Memory& DeviceMemory(const PJRT_Device* device) {
  return device->client.client.memory(device->index);
}

void DeviceMemoryStats(PJRT_Device_MemoryStats_Args& args) {
  const MemoryStats stats = DeviceMemory(args.device).account().stats();
  ZeroFrom(args, args.bytes_in_use);
  args.bytes_in_use = stats.bytes_in_use;
  args.peak_bytes_in_use = stats.peak_bytes_in_use;
  args.peak_bytes_in_use_is_set = true;
  args.num_allocs = stats.num_allocs;
  args.num_allocs_is_set = true;
  args.largest_alloc_size = stats.largest_alloc_size;
  args.largest_alloc_size_is_set = true;
  args.bytes_limit = stats.bytes_limit.value_or(0);
  args.bytes_limit_is_set = stats.bytes_limit.has_value();
  args.bytes_reservable_limit = args.bytes_limit;
  args.bytes_reservable_limit_is_set = args.bytes_limit_is_set;
}

}  // namespace

void AddDeviceFunctions(PJRT_Api& api) {
  Bind(api.PJRT_Device_GetDescription,
       [](auto& args) { args.device_description = &Description(args.device); });
  Bind(api.PJRT_Device_GetAttributes, [](auto& args) {
    SetOutput(Description(args.device).attributes, args.attributes, args.num_attributes);
    args.device_attributes = nullptr;
    args.attributes_deleter = KeepAlive;
  });
  Bind(api.PJRT_Device_IsAddressable, [](auto& args) {
    args.is_addressable = args.device->client.client.ownership().IsLocal(args.device->index);
  });
  Bind(api.PJRT_Device_LocalHardwareId, [](auto& args) {
    const DeviceOwnership& ownership = args.device->client.client.ownership();
    const int index = args.device->index;
    args.local_hardware_id = ownership.IsLocal(index) ? index - ownership.first_local() : -1;
  });
  Bind(api.PJRT_Device_AddressableMemories, [](auto& args) {
    args.memories = args.device->client.memories.data() + DeviceMemory(args.device).id();
    args.num_memories = kMemoryKindNames.size();
  });
  Bind(api.PJRT_Device_DefaultMemory, [](auto& args) {
    args.memory = &args.device->client.memories[DeviceMemory(args.device).id()];
  });
  Bind<DeviceMemoryStats>(api.PJRT_Device_MemoryStats);
  Bind(api.PJRT_Device_ClearMemoryStats,
       [](auto& args) { DeviceMemory(args.device).account().ResetPeak(); });
}

}  // namespace pocketpod::c_api
