#ifndef XLA_PLUGIN_RUNTIME_DEVICE_OWNERSHIP_H_
#define XLA_PLUGIN_RUNTIME_DEVICE_OWNERSHIP_H_

namespace pocketpod {

// Says which process owns each device. Each owns an equal, contiguous run of the topology's sites.
struct DeviceOwnership {
  int process = 0;
  int devices_per_process = 0;

  static DeviceOwnership Of(int process, int processes, int pod_devices) {
    return {.process = process, .devices_per_process = pod_devices / processes};
  }

  int first_local() const { return process * devices_per_process; }
  int OwnerOf(int device_index) const { return device_index / devices_per_process; }
  bool IsLocal(int device_index) const { return OwnerOf(device_index) == process; }
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_DEVICE_OWNERSHIP_H_
