#include "xla_plugin/python/conversions.h"

#include <pybind11/stl.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "xla_plugin/topology/serialization.h"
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

Shape ToShape(py::handle shape) {
  Shape stored(ElementType::Named(shape.attr("element_type").cast<std::string>()),
               shape.attr("dims").cast<std::vector<int64_t>>(),
               shape.attr("minor_to_major").cast<std::vector<int64_t>>());
  const py::object asked = shape.attr("chip_layout");
  if (asked.is_none()) return stored;
  TiledLayout layout;
  Read(asked, "minor_to_major", layout.minor_to_major);
  Read(asked, "tiles", layout.tiles);
  Read(asked, "element_bits", layout.element_bits);
  return stored.WithChipLayout(std::move(layout));
}

std::vector<ArraySpec> ToArraySpecs(py::handle specs) {
  std::vector<ArraySpec> converted;
  for (const py::handle spec : specs) {
    const auto shape = std::make_shared<Shape>(ToShape(spec.attr("shape")));
    int64_t global_bytes = shape->type().bytes();
    for (const py::handle length : spec.attr("global_dims")) global_bytes *= length.cast<int64_t>();
    converted.push_back(
        {.shape = shape,
         .memory_kind = MemoryKindNamed(spec.attr("memory_kind").cast<std::string>()),
         .layout_id = spec.attr("layout_id").cast<ArrayLayoutId>(),
         .tiling = spec.attr("tiling").cast<std::shared_ptr<Tiling>>(),
         .donated = spec.attr("donated").cast<bool>(),
         .skipped = spec.attr("skipped").cast<bool>(),
         .global_bytes = global_bytes,
         .name = std::make_shared<std::string>(spec.attr("name").cast<std::string>())});
  }
  return converted;
}

ProgramInfo ToProgramInfo(py::handle program) {
  ProgramInfo info;
  Read(program, "name", info.name);
  Read(program, "fingerprint", info.fingerprint);
  Read(program, "costs", info.costs);
  Read(program, "stats_index", info.stats_index);
  Read(program, "is_watched", info.is_watched);
  Read(program, "pod_seconds", info.pod_seconds);
  Read(program, "has_callbacks", info.has_callbacks);

  const py::object options = program.attr("options");
  Read(options, "serialized", info.compile_options);
  Read(options, "replicas", info.replicas);
  Read(options, "partitions", info.partitions);
  Read(options, "device_assignment", info.device_assignment);
  Read(options, "device_ids", info.device_ids);

  const py::object module = program.attr("module");
  Read(module, "hlo_module_with_config", info.hlo_module_with_config);
  Read(module, "parameter_shardings", info.parameter_shardings);
  Read(module, "result_shardings", info.result_shardings);

  const py::object estimate = program.attr("estimate");
  info.device_memory = ToMemoryUse(estimate.attr("device_memory"));
  info.host_memory = ToMemoryUse(estimate.attr("host_memory"));
  Read(estimate.attr("device_memory"), "total_bytes", info.peak_bytes);

  const py::object executable = program.attr("executable");
  if (executable.is_none()) {
    info.parameters = ToArraySpecs(module.attr("parameters"));
    info.results = ToArraySpecs(module.attr("results"));
    return info;
  }
  const py::object runner = executable.attr("runner");
  info.parameters = ToArraySpecs(executable.attr("parameters"));
  info.results = ToArraySpecs(runner.attr("results"));
  Read(executable, "is_dry", info.is_dry);
  Read(executable, "code_bytes", info.device_memory.code);
  Read(runner, "may_block", info.may_block);
  Read(runner, "machine_bytes", info.machine_bytes);

  if (const py::object cross_host = executable.attr("cross_host"); !cross_host.is_none()) {
    Read(cross_host, "fingerprint", info.cross_host_fingerprint);
    Read(cross_host, "origin", info.origin);
    Read(cross_host, "failure_policy", info.failure_policy);
  }
  return info;
}

py::dict ToPython(const Chip& chip) {
  return py::dict("name"_a = chip.name, "device_kind"_a = chip.device_kind, "axes"_a = chip.axes,
                  "devices_per_chip"_a = chip.devices_per_chip,
                  "cores_per_device"_a = chip.cores_per_device, "hbm_bytes"_a = chip.hbm_bytes,
                  "vmem_bytes"_a = chip.vmem_bytes,
                  "default_vmem_limit_bytes"_a = chip.default_vmem_limit_bytes,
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
                  "links"_a = links, "serialized"_a = SerializeTopology(spec));
}

}  // namespace pocketpod::python
