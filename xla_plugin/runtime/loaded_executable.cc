#include "xla_plugin/runtime/loaded_executable.h"

#include <algorithm>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>

#include "xla_plugin/runtime/out_of_memory.h"

namespace pocketpod {
namespace {

// A donated buffer is gone once the program starts, so the call cannot use it a second time.
void CheckDonations(const std::string& program, LoadedExecutable::Arguments buffers,
                    const std::vector<Argument>& arguments) {
  if (std::ranges::none_of(arguments, &Argument::donated)) return;
  const size_t devices = buffers.size() / arguments.size();
  std::unordered_map<const Buffer*, size_t> first_use(arguments.size());
  for (size_t device = 0; device < devices; ++device, first_use.clear()) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      const size_t first = first_use.try_emplace(buffers[(i * devices) + device], i).first->second;
      if (first == i || !(arguments[first].donated || arguments[i].donated)) continue;
      throw Error(Code::kInvalidArgument,
                  arguments[first].donated && arguments[i].donated
                      ? "Attempt to donate the same buffer twice"
                      : "Attempt to donate a buffer that the same call also reads",
                  ": flattened arguments ", first, " and ", i, " of ", program,
                  " are one array. Pass a copy as one of them.");
    }
  }
}

int64_t BytesInHbm(const ArraySpec& spec) {
  return spec.memory_kind == MemoryKind::kDevice ? spec.shape->bytes_on_chip() : 0;
}

}  // namespace

LoadedExecutable::LoadedExecutable(Client& client, std::shared_ptr<const CompiledProgram> program)
    : client_(client), program_(std::move(program)) {
  const std::vector<int>& ids = program_->info().device_ids;
  std::set<int> peers;
  for (int position = 0; position < std::ssize(ids); ++position) {
    const int index = client.IndexOfDevice(ids[position]);
    if (client.ownership().IsLocal(index)) {
      devices_.push_back(index);
      positions_.push_back(position);
    } else {
      peers.insert(client.ownership().OwnerOf(index));
    }
  }
  peers_.assign(peers.begin(), peers.end());
}

std::optional<SequencedLaunch::Spec> LoadedExecutable::MakeSequencedSpec() const {
  if (peers_.empty()) return std::nullopt;
  ThrowIfError(client_.sequencer().hosts().failure());
  const ProgramInfo& info = program_->info();
  const std::string description = info.name + info.origin + client_.runtime().engine().CallSite();
  return SequencedLaunch::Spec{.peers = peers_,
                               .signature = {info.cross_host_fingerprint, description},
                               .failure_policy = info.failure_policy};
}

void LoadedExecutable::CheckRoom(Arguments buffers, const std::vector<Argument>& arguments,
                                 std::span<const int> devices) const {
  const ProgramInfo& info = program_->info();
  int64_t wanted = info.device_memory.temporaries;
  for (const ArraySpec& result : info.results) wanted += BytesInHbm(result);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].donated) wanted -= BytesInHbm(info.parameters[i]);
  }
  for (size_t shard_index = 0; shard_index < devices.size(); ++shard_index) {
    Memory& memory = client_.memory(devices[shard_index]);
    if (memory.account().HasRoom(wanted)) continue;
    OutOfMemoryInfo out_of_memory = {
        .memory = memory, .what = info.name, .wanted = wanted, .program = program_.get()};
    for (size_t i = shard_index; i < buffers.size(); i += devices.size()) {
      out_of_memory.arguments.push_back(buffers[i]);
    }
    Refuse(out_of_memory);
  }
  client_.runtime().allocator().machine().Require(info.machine_bytes, info.name);
}

Argument LoadedExecutable::Gather(size_t parameter, Arguments buffers, std::span<const int> devices,
                                  bool kept) const {
  const ArraySpec& spec = program_->info().parameters[parameter];
  Argument argument;
  argument.shards.reserve(buffers.size());
  bool whole = true;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Buffer& buffer = *buffers[i];
    const auto reject = [&](const auto&... reason) {
      throw Error(Code::kInvalidArgument, "Flattened argument ", parameter, " of ",
                  program_->info().name, " ", reason..., ".");
    };
    // JAX passes an empty array in place of a token.
    const bool is_empty = spec.shape->bytes() == 0 && buffer.shape().bytes() == 0;
    if (!is_empty && !buffer.shape().Matches(*spec.shape)) {
      reject("is ", buffer.shape().ToString(), ", not ", spec.shape->ToString());
    }
    if (buffer.memory().device_index() != devices[i]) {
      const auto sites = client_.topology().sites();
      reject("is on device ", sites[buffer.memory().device_index()].id, ", not on device ",
             sites[devices[i]].id);
    }
    const ShardRef& shard = argument.shards.emplace_back(buffer.shard());
    whole = whole && shard.storage == argument.shards[0].storage && std::cmp_equal(shard.index, i);
  }
  if (whole && argument.shards[0].storage->layout_id() == spec.layout_id &&
      !(spec.donated && kept)) {
    argument.whole = argument.shards[0].storage;
    argument.shards.clear();
  } else if (!spec.donated) {
    argument.import_cache = Buffer::SharedImportCache(buffers, spec.layout_id);
  }
  // The program consumes an import of a kept buffer, so the buffer itself is not donated.
  argument.donated = spec.donated && !kept;
  return argument;
}

void LoadedExecutable::RecordCall(std::span<const int> devices,
                                  const std::shared_ptr<Event>& end) const {
  const ProgramInfo& info = program_->info();
  const int64_t temporaries = info.device_memory.temporaries;
  if (temporaries > 0) {
    for (const int index : devices) client_.memory(index).account().ChargeUntil(temporaries, end);
  }
  RunStats& run_stats = client_.runtime().run_stats();
  if (!run_stats.is_open()) return;
  for (const int index : devices) {
    run_stats.RecordHbm(client_.memory(index).account().array_bytes() + temporaries);
  }
  run_stats.RecordCall(info.stats_index);
}

bool LoadedExecutable::IsPaced() const {
  return program_->info().pod_seconds && client_.runtime().clock().is_running();
}

std::shared_ptr<Event> LoadedExecutable::Schedule(Launch& launch,
                                                  std::span<const int> devices) const {
  Runtime& runtime = client_.runtime();
  const bool is_paced = IsPaced();
  if (!is_paced && !runtime.tracer().is_on()) return launch.ready();
  PodClock& clock = runtime.clock();
  const auto slot = std::make_shared<LaunchSlot>(clock.Now());
  for (const auto& result : launch.results()) result->set_slot(slot);
  LaunchSlots inputs = launch.InputSlots();
  if (runtime.tracer().is_on()) runtime.tracer().Record(client_, program_, devices, slot, inputs);
  if (!is_paced) return launch.ready();
  const ProgramInfo& info = program_->info();
  launch.Pace(clock, clock.Dispatch(slot, devices, std::move(inputs), info.pod_seconds.value_or(0),
                                    info.stats_index, *launch.ready()));
  return slot->due;
}

void LoadedExecutable::Submit(std::unique_ptr<Launch> launch,
                              std::optional<SequencedLaunch::Spec>& sequenced) const {
  Runtime& runtime = client_.runtime();
  if (sequenced) {
    sequenced->placed = launch->placed();
    sequenced->ready = launch->ready();
    launch->Await(client_.sequencer().Enqueue(*std::move(sequenced),
                                              [&](Event& event) { runtime.Await(event); }));
  }
  runtime.queue().Submit(std::move(launch));
}

LoadedExecutable::Results LoadedExecutable::Execute(Arguments arguments,
                                                    std::span<const int64_t> kept,
                                                    std::optional<int> device) const {
  const ProgramInfo& info = program_->info();
  const std::span<const int> devices = device ? std::span(&*device, 1) : this->devices();
  const size_t count = devices.size();
  const size_t expected = peers_.empty() ? info.devices() : devices_.size();
  if (count != expected || arguments.size() != info.parameters.size() * count) {
    throw Error(Code::kInvalidArgument, info.name, " takes ", info.parameters.size(),
                " arguments on each of ", expected, " devices, and got ", arguments.size(),
                " in all on ", count, ".");
  }
  if (count == 0) return {.buffers = {}, .done = Event::Finished()};  // No device is local.
  std::optional<SequencedLaunch::Spec> sequenced = MakeSequencedSpec();
  Runtime& runtime = client_.runtime();
  while (const auto room = IsPaced() ? runtime.clock().NextRoom(devices.front()) : nullptr) {
    // After Ctrl-C the call goes ahead, so that the script gets the interrupt and no error of ours.
    if (!Catch([&] { runtime.AwaitInterruptibly(*room); }).ok()) break;
  }
  std::vector<Argument> gathered;
  gathered.reserve(info.parameters.size());
  const Status refusal = Catch([&] {
    for (size_t i = 0; i < info.parameters.size(); ++i) {
      const bool is_kept = std::ranges::find(kept, static_cast<int64_t>(i)) != kept.end();
      gathered.push_back(Gather(i, arguments.subspan(i * count, count), devices, is_kept));
    }
    CheckDonations(info.name, arguments, gathered);
    CheckRoom(arguments, gathered, devices);
  });
  if (!refusal.ok() && sequenced) {
    // If this host skipped the launch, the others would pair theirs with this host's next one.
    auto refused =
        std::make_unique<Launch>(program_, std::vector<Argument>(), count, runtime.allocator());
    refused->Refuse(refusal);
    Submit(std::move(refused), sequenced);
  }
  ThrowIfError(refusal);
  const int64_t array_bytes =
      info.is_watched ? client_.memory(devices.front()).account().array_bytes() : 0;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (gathered[i / count].donated) arguments[i]->Delete();
  }

  auto launch = std::make_unique<Launch>(program_, std::move(gathered), count, runtime.allocator());
  Results results = {.buffers = {}, .done = Schedule(*launch, devices)};
  results.buffers.reserve(info.results.size() * count);
  for (size_t i = 0; i < info.results.size(); ++i) {
    for (size_t shard_index = 0; shard_index < count; ++shard_index) {
      results.buffers.push_back(std::make_unique<Buffer>(
          client_.memory(devices[shard_index], info.results[i].memory_kind), info.results[i].shape,
          ShardRef{launch->results()[i], static_cast<int>(shard_index)}));
    }
  }
  RecordCall(devices, launch->ready());
  Submit(std::move(launch), sequenced);
  if (info.is_watched) {
    runtime.engine().NoteCall(info.stats_index, array_bytes,
                              [&] { ThrowIfError(runtime.AwaitInterruptibly(*results.done)); });
  }
  return results;
}

}  // namespace pocketpod
