#ifndef XLA_PLUGIN_RUNTIME_SHARE_H_
#define XLA_PLUGIN_RUNTIME_SHARE_H_

namespace pocketpod {

// A process's part of a pod. Each has an equal run of the topology's sites.
struct Share {
  int process = 0;
  int devices = 0;

  static Share Of(int process, int processes, int pod_devices) {
    return {.process = process, .devices = pod_devices / processes};
  }

  int first() const { return process * devices; }
  int OwnerOf(int device_index) const { return device_index / devices; }
  bool Has(int device_index) const { return OwnerOf(device_index) == process; }
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_SHARE_H_
