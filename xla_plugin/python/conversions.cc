#include "xla_plugin/python/conversions.h"

#include <pybind11/stl.h>

#include <memory>
#include <string>
#include <vector>

#include "xla_plugin/topology/slice_shape.h"

namespace pocketpod::python {
namespace {

namespace py = pybind11;
using py::literals::operator""_a;

template <typename T>
void Read(py::handle object, const char* name, T& out) {
  out = object.attr(name).cast<T>();
}

MemoryUse ToMemoryUse(py::handle use) {
  MemoryUse converted;
  Read(use, "argument_bytes", converted.arguments);
  Read(use, "output_bytes", converted.outputs);
  Read(use, "alias_bytes", converted.aliased);
  Read(use, "temp_bytes", converted.temporaries);
  return converted;
}

py::tuple Tuple(const auto& values) { return py::make_tuple(values[0], values[1], values[2]); }

}  // namespace

std::vector<ArraySpec> ToArraySpecs(py::handle ports) {
  std::vector<ArraySpec> converted;
  for (const py::handle port : ports) {
    const py::object shape = port.attr("shape");
    converted.push_back(
        {.shape = std::make_shared<Shape>(
             ElementType::Named(shape.attr("element_type").cast<std::string>()),
             shape.attr("dims").cast<std::vector<int64_t>>(),
             shape.attr("minor_to_major").cast<std::vector<int64_t>>()),
         .memory_kind = MemoryKindNamed(port.attr("memory_kind").cast<std::string>()),
         .form = port.attr("layout_id").cast<ArrayLayoutId>(),
         .tiling = port.attr("tiling").cast<std::shared_ptr<Tiling>>(),
         .donated = port.attr("donated").cast<bool>(),
         .skipped = port.attr("skipped").cast<bool>(),
         .name = std::make_shared<std::string>(port.attr("name").cast<std::string>())});
  }
  return converted;
}

ProgramInfo ToProgramInfo(py::handle description) {
  ProgramInfo info;
  Read(description, "name", info.name);
  Read(description, "fingerprint", info.fingerprint);
  Read(description, "replicas", info.replicas);
  Read(description, "partitions", info.partitions);
  Read(description, "device_ids", info.device_ids);
  info.parameters = ToArraySpecs(description.attr("parameters"));
  info.results = ToArraySpecs(description.attr("results"));
  Read(description, "may_block", info.may_block);
  Read(description, "has_callbacks", info.has_callbacks);
  Read(description, "is_dry", info.is_dry);
  Read(description, "stats_index", info.stats_index);
  Read(description, "cross_host_fingerprint", info.cross_host_fingerprint);
  Read(description, "origin", info.origin);
  Read(description, "costs", info.costs);
  info.device_memory = ToMemoryUse(description.attr("device_memory"));
  info.host_memory = ToMemoryUse(description.attr("host_memory"));
  Read(description, "code_bytes", info.device_memory.code);
  Read(description.attr("device_memory"), "total_bytes", info.peak_bytes);
  Read(description, "machine_bytes", info.machine_bytes);
  Read(description, "compile_options", info.compile_options);
  Read(description, "device_assignment", info.device_assignment);
  Read(description, "hlo_module_with_config", info.hlo_module_with_config);
  Read(description, "parameter_shardings", info.parameter_shardings);
  Read(description, "result_shardings", info.result_shardings);
  return info;
}

py::dict ToPython(const Chip& chip) {
  return py::dict("name"_a = chip.name, "device_kind"_a = chip.device_kind, "axes"_a = chip.axes,
                  "devices_per_chip"_a = chip.devices_per_chip,
                  "cores_per_device"_a = chip.cores_per_device, "hbm_bytes"_a = chip.hbm_bytes,
                  "largest_slice"_a = SliceName(chip, chip.largest_slice));
}

py::dict ToPython(const Topology& topology) {
  const TopologySpec& spec = topology.spec();
  py::list sites;
  for (const Site& site : topology.sites()) {
    sites.append(
        py::make_tuple(site.id, site.host, site.slice, Tuple(site.coords), site.core_on_chip));
  }
  py::list links;
  for (const Link& link : topology.Links()) {
    links.append(py::make_tuple(Tuple(link.from), Tuple(link.to), link.axis, link.wraps));
  }
  return py::dict("name"_a = SliceName(*spec.chip, spec.shape), "chip"_a = ToPython(*spec.chip),
                  "shape"_a = Tuple(spec.shape), "slices"_a = spec.slices,
                  "chips_per_host_bounds"_a = Tuple(spec.host_bounds), "wrap"_a = Tuple(spec.wrap),
                  "hosts"_a = topology.hosts(),
                  "hbm_bytes_per_device"_a = topology.hbm_bytes_per_device(), "sites"_a = sites,
                  "links"_a = links);
}

}  // namespace pocketpod::python
