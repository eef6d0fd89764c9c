#include "xla_plugin/python/sharding_bindings.h"

#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "xla_plugin/base/status.h"
#include "xla_plugin/sharding/lowering.h"
#include "xla_plugin/sharding/ties.h"

namespace pocketpod::python {
namespace {

namespace py = pybind11;

template <typename T>
T Get(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

sharding::Place ToPlace(py::handle op) {
  return {Get<int>(op, "function"), Get<int>(op, "region")};
}

// Reads a pocketpod.compiler.groups.reader.ShardingGroups.
sharding::Module ToModule(py::handle groups) {
  sharding::Module module;
  for (const py::handle member : groups.attr("members")) {
    module.members.push_back({
        .group = Get<int64_t>(member, "group"),
        .is_hint = Get<bool>(member, "is_hint"),
        .value = Get<int>(member, "value"),
        .origin = Get<int>(member, "origin"),
        .dims = Get<std::vector<int64_t>>(member, "dims"),
        .array = Get<int>(member, "array"),
        .bytes = Get<int64_t>(member, "bytes"),
        .place = ToPlace(member),
        .is_region_argument = Get<bool>(member, "is_region_argument"),
        .is_only_result = Get<bool>(member, "is_only_result"),
        .pin = Get<std::vector<int>>(member, "pin"),
    });
  }
  for (const py::handle call : groups.attr("calls")) {
    module.calls.push_back({ToPlace(call), Get<int>(call, "callee")});
  }
  const auto words = [groups](const char* method) {
    return [groups, method](int i) { return groups.attr(method)(i).cast<std::string>(); };
  };
  module.member_source = words("member_source");
  module.call_source = words("call_source");
  module.pin_text = words("pin_text");
  return module;
}

py::tuple LowerGroups(py::handle groups) {
  try {
    const sharding::Lowering lowering = sharding::Lower(ToModule(groups));
    py::list warnings;
    for (const auto& [message, member] : lowering.warnings) {
      warnings.append(py::make_tuple(message, member));
    }
    return py::make_tuple(lowering.groups, lowering.copied, warnings);
  } catch (const Error& error) {
    throw py::value_error(error.what());
  }
}

py::list PlanTies(const std::vector<std::vector<int>>& labels) {
  py::list groups;
  for (const std::vector<sharding::Part>& group : sharding::PlanTies(labels)) {
    py::list parts;
    for (const auto& [array, dim] : group) parts.append(py::make_tuple(array, dim));
    groups.append(parts);
  }
  return groups;
}

}  // namespace

void AddShardingFunctions(py::module_& module) {
  module.def("lower_groups", LowerGroups);
  module.def("plan_ties", PlanTies);
}

}  // namespace pocketpod::python
