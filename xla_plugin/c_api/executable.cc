#include <algorithm>
#include <memory>
#include <string>
#include <utility>

#include "xla_plugin/c_api/handles.h"
#include "xla_plugin/c_api/shapes.h"
#include "xla_plugin/c_api/table.h"
#include "xla_plugin/runtime/scoped_hooks.h"

namespace pocketpod::c_api {
namespace {

void ExecutableOptimizedProgram(PJRT_Executable_OptimizedProgram_Args& args) {
  // Of PJRT's formats, only this one lets JAX read shardings and layouts.
  constexpr std::string_view kFormat = "hlo_with_config";
  const std::string& code = args.executable->info.hlo_module_with_config;
  PJRT_Program& program = *args.program;
  SetOutput(kFormat, program.format, program.format_size);
  if (program.code != nullptr) {
    if (program.code_size < code.size()) {
      throw Error(Code::kInvalidArgument, "The program needs ", code.size(), " bytes, not ",
                  program.code_size, ".");
    }
    std::ranges::copy(code, program.code);
  }
  program.code_size = code.size();
}

void ExecutableGetCompiledMemoryStats(PJRT_Executable_GetCompiledMemoryStats_Args& args) {
  const ProgramInfo& info = args.executable->info;
  ScopedProgramCapture::Notify(args.executable->program);
  ZeroFrom(args, args.generated_code_size_in_bytes);
  args.generated_code_size_in_bytes = info.device_memory.code;
  args.argument_size_in_bytes = info.device_memory.arguments;
  args.output_size_in_bytes = info.device_memory.outputs;
  args.alias_size_in_bytes = info.device_memory.aliased;
  args.temp_size_in_bytes = info.device_memory.temporaries;
  args.host_generated_code_size_in_bytes = info.host_memory.code;
  args.host_argument_size_in_bytes = info.host_memory.arguments;
  args.host_output_size_in_bytes = info.host_memory.outputs;
  args.host_alias_size_in_bytes = info.host_memory.aliased;
  args.host_temp_size_in_bytes = info.host_memory.temporaries;
  args.peak_memory_in_bytes = info.peak_bytes;
}

void ExecutableSerialize(PJRT_Executable_Serialize_Args& args) {
  args.serialized_executable = new PJRT_SerializedExecutable{args.executable->program->Serialize()};
  args.serialized_executable_deleter = [](PJRT_SerializedExecutable* bytes) { delete bytes; };
  SetOutput(args.serialized_executable->bytes, args.serialized_bytes, args.serialized_bytes_size);
}

void SetShardings(const StringList& list, auto& args, size_t& count) {
  // Null stands for a program that is not partitioned.
  args.shardings = list.starts.empty() ? nullptr : list.starts.data();
  SetOutput(list.sizes, args.sharding_sizes, count);
}

void SetMemoryKinds(const StringList& list, auto& args, size_t& count) {
  args.memory_kinds = list.starts.data();
  SetOutput(list.sizes, args.memory_kind_sizes, count);
}

}  // namespace

void AddExecutableFunctions(PJRT_Api& api, PJRT_Shardings_Extension& shardings) {
  Bind(api.PJRT_Compile, [](auto& args) {
    args.executable = new PJRT_Executable(
        InstalledRuntime().engine().CompileOnly(ToProgramSource(args), *args.topology->topology));
  });
  Bind(api.PJRT_Executable_Destroy, [](auto& args) { delete args.executable; });
  Bind<ExecutableSerialize>(api.PJRT_Executable_Serialize);

  Bind(api.PJRT_Executable_Name, [](auto& args) {
    SetOutput(args.executable->info.name, args.executable_name, args.executable_name_size);
  });
  Bind(api.PJRT_Executable_Fingerprint, [](auto& args) {
    SetOutput(args.executable->info.fingerprint, args.executable_fingerprint,
              args.executable_fingerprint_size);
  });
  Bind(api.PJRT_Executable_NumReplicas,
       [](auto& args) { args.num_replicas = args.executable->info.replicas; });
  Bind(api.PJRT_Executable_NumPartitions,
       [](auto& args) { args.num_partitions = args.executable->info.partitions; });
  Bind(api.PJRT_Executable_GetCompileOptions, [](auto& args) {
    SetOutput(args.executable->info.compile_options, args.serialized_bytes,
              args.serialized_bytes_size);
    args.serialized_compile_options = nullptr;
    args.serialized_compile_options_deleter = KeepAlive;
  });
  Bind<ExecutableOptimizedProgram>(api.PJRT_Executable_OptimizedProgram);

  Bind(api.PJRT_Executable_GetCostAnalysis,
       [](auto& args) { SetOutput(args.executable->costs, args.properties, args.num_properties); });
  Bind<ExecutableGetCompiledMemoryStats>(api.PJRT_Executable_GetCompiledMemoryStats);
  Bind(api.PJRT_Executable_SizeOfGeneratedCodeInBytes,
       [](auto& args) { args.size_in_bytes = args.executable->info.device_memory.code; });

  Bind(api.PJRT_Executable_NumOutputs,
       [](auto& args) { args.num_outputs = args.executable->info.results.size(); });
  Bind(api.PJRT_Executable_OutputElementTypes, [](auto& args) {
    args.output_types = args.executable->results.types.data();
    args.num_output_types = args.executable->results.types.size();
  });
  Bind(api.PJRT_Executable_OutputDimensions, [](auto& args) {
    args.dims = args.executable->results.dims.data();
    SetOutput(args.executable->results.ranks, args.dim_sizes, args.num_outputs);
  });
  Bind(api.PJRT_Executable_ParameterMemoryKinds, [](auto& args) {
    SetMemoryKinds(args.executable->parameters.memory_kinds, args, args.num_parameters);
  });
  Bind(api.PJRT_Executable_OutputMemoryKinds, [](auto& args) {
    SetMemoryKinds(args.executable->results.memory_kinds, args, args.num_outputs);
  });
  Bind(shardings.PJRT_Shardings_PJRT_Executable_ParameterShardings, [](auto& args) {
    SetShardings(args.executable->parameters.shardings, args, args.num_parameters);
  });
  Bind(shardings.PJRT_Shardings_PJRT_Executable_OutputShardings, [](auto& args) {
    SetShardings(args.executable->results.shardings, args, args.num_outputs);
  });
}

}  // namespace pocketpod::c_api

PJRT_Executable::ArrayMetadata::ArrayMetadata(const std::vector<pocketpod::ArraySpec>& specs,
                                              const std::vector<std::string>& shardings) {
  for (const pocketpod::ArraySpec& spec : specs) {
    types.push_back(pocketpod::c_api::ToBufferType(spec.shape->type()));
    dims.insert(dims.end(), spec.shape->dims().begin(), spec.shape->dims().end());
    ranks.push_back(spec.shape->dims().size());
    memory_kinds.Add(Name(spec.memory_kind));
    layouts.Add(*spec.shape);
  }
  for (const std::string& sharding : shardings) this->shardings.Add(sharding);
}

PJRT_Executable::PJRT_Executable(std::shared_ptr<const pocketpod::CompiledProgram> program)
    : program(std::move(program)),
      info(this->program->info()),
      parameters(info.parameters, info.parameter_shardings),
      results(info.results, info.result_shardings),
      costs({info.costs.begin(), info.costs.end()}) {}
