#include "xla_plugin/kernels/machine.h"

#include <memory>
#include <utility>

namespace pocketpod::kernels {
namespace {

// A loop that reads semaphores this often while none is signalled is taken to spin for ever.
constexpr int64_t kMostPolls = 1 << 20;

}  // namespace

Machine::Machine(Mesh mesh, Checks checks)
    : mesh_(std::move(mesh)),
      checks_(checks),
      buffers_(mesh_),
      scheduler_(mesh_),
      places_(mesh_.cores()),
      early_reads_(mesh_.cores()) {
  for (int64_t core = 0; core < mesh_.cores(); ++core) places_[core].core = core;
}

// A load out of bounds is no fault, since kernels load a next entry that the last step ignores.
void Machine::Load(const View& view, std::span<uint8_t> out, bool is_masked) {
  const int64_t core = place().core;
  const Instance& instance = is_masked ? buffers_.Find(view.buffer, core) : ForReading(view, core);
  if (instance.is_stale && !is_masked) {
    Fault("It reads ", buffers_.spec(view.buffer).name, Where(),
          ", which is a revisited output block. A TPU does not read that back, even if the output "
          "is aliased. Read the block through the input.");
  }
  instance.memory.Read(view, out);
}

void Machine::Store(const View& view, std::span<const uint8_t> in, bool is_masked) {
  Instance& instance = buffers_.Find(view.buffer, place().core);
  if (!is_masked) {
    if (checks_.bounds) RequireInBounds(view, "A store to");
    RequireNoDma(instance.destinations, view, "writes");
    RequireNoDma(instance.sources, view, "overwrites");
  }
  instance.memory.Write(view, in);
  instance.is_stale = false;
}

void Machine::Start(const Dma& dma) {
  const int64_t sender = place().core;
  const int64_t receiver = Resolve(dma.target);
  const BufferSpec& from = buffers_.spec(dma.source.buffer);
  const BufferSpec& to = buffers_.spec(dma.destination.buffer);
  const int64_t bits = SizeInBits(dma.source);
  // Even without bounds checks, a size that is garbage must not fill this machine's memory.
  constexpr int64_t kMostPaddingBits = 8 << 20;
  if (checks_.bounds ||
      bits > from.elements * from.element_bits + to.elements * to.element_bits + kMostPaddingBits) {
    RequireInBounds(dma.source, "A DMA from");
    RequireInBounds(dma.destination, "A DMA to");
  }
  const std::string name = StrCat("the DMA from ", from.name, " to ", to.name);
  if (const int64_t room = SizeInBits(dma.destination); room != bits) {
    Fault("It starts ", name, Where(), " with a source of ", BytesFor(bits),
          " bytes and a destination of ", BytesFor(room), ".");
  }

  Instance& source = ForReading(dma.source, sender);
  Instance& destination = ForWriting(dma.destination, receiver);
  destination.memory.Write(dma.destination, source.memory.Read(dma.source));
  destination.is_stale = false;
  if (receiver != sender) {
    buffers_.MarkShared(dma.destination.buffer);
    RequireNoEarlyRead(sender);
  }

  const auto written = std::make_shared<DmaEnd>(Footprint(dma.destination), name, place());
  const auto read = std::make_shared<DmaEnd>(Footprint(dma.source), name, place(), false, written);
  const auto signal = [&](const View& view, int64_t core, const auto&... ends) {
    Semaphore& semaphore = FindSemaphore(view, core);
    semaphore.Signal(BytesFor(bits), place());
    (semaphore.Guard(ends), ...);
    scheduler_.Notify(semaphore);
  };
  if (dma.source_semaphore) {
    signal(*dma.source_semaphore, sender, read);
    signal(dma.destination_semaphore, receiver, written);
  } else {
    signal(dma.destination_semaphore, receiver, read, written);
  }
  polls_since_signal_ = 0;
  if (!checks_.hazards || bits == 0) return;
  source.sources.Add(read);
  destination.destinations.Add(written);
  if (receiver != sender) early_reads_[receiver].NoteArrival(dma.destination.buffer, written);
}

void Machine::Signal(const View& semaphore, int64_t amount, const Target& target) {
  const int64_t receiver = Resolve(target);
  if (receiver != place().core) RequireNoEarlyRead(place().core);
  Semaphore& found = FindSemaphore(semaphore, receiver);
  found.Signal(amount, place());
  scheduler_.Notify(found);
  polls_since_signal_ = 0;
}

int64_t Machine::Poll(const View& semaphore) {
  const int64_t count = FindSemaphore(semaphore, place().core).count();
  if (++polls_since_signal_ > kMostPolls) {
    Fault("It keeps reading the semaphore ",
          buffers_.SemaphoreName(semaphore.buffer, IndexOf(semaphore)), Where(), ", which is at ",
          count, ", and nothing signals it. On a TPU this deadlock hangs.");
  }
  return count;
}

void Machine::Wait(const View& semaphore, int64_t amount, bool yields) {
  Semaphore& found = FindSemaphore(semaphore, place().core);
  if (found.TryTake(amount)) return;
  scheduler_.Block(
      {&found, amount, buffers_.SemaphoreName(semaphore.buffer, IndexOf(semaphore)), place()});
  if (!yields) scheduler_.ReportDeadlock();
}

void Machine::Release(int64_t buffer) {
  if (buffers_.IsShared(buffer)) return;
  if (checks_.leftover_signals) buffers_.RequireZero(buffer, place().core);
  buffers_.Free(buffer, place().core);
}

void Machine::Finish() {
  for (int64_t core = 0; core < mesh_.cores(); ++core) RequireNoEarlyRead(core);
  if (checks_.leftover_signals) buffers_.RequireAllZero();
}

Instance& Machine::ForReading(const View& view, int64_t core) {
  Instance& instance = buffers_.Find(view.buffer, core);
  RequireNoDma(instance.destinations, view, "reads");
  if (mesh_.cores() > 1) early_reads_[core].NoteRead(view, place());
  return instance;
}

// Two DMAs to one place are no fault, since kernels send rows that do not matter to a spare one.
Instance& Machine::ForWriting(const View& view, int64_t core) {
  Instance& instance = buffers_.Find(view.buffer, core);
  RequireNoDma(instance.sources, view, "overwrites", core != place().core);
  return instance;
}

int64_t Machine::Resolve(const Target& target) {
  const int64_t per_device = mesh_.cores_per_device;
  const int64_t device = target.device.value_or(place().core / per_device);
  const int64_t core = target.core.value_or(place().core % per_device);
  if (device < 0 || device >= mesh_.devices()) {
    Fault("It addresses device ", device, Where(), ", which is out of bounds. The mesh has ",
          mesh_.devices(), ".");
  }
  if (core < 0 || core >= per_device) {
    Fault("It addresses core ", core, Where(), ", which is out of bounds. It runs on ", per_device,
          " of each device's cores.");
  }
  return device * per_device + core;
}

void Machine::RequireInBounds(const View& view, std::string_view access) {
  if (const auto slice = FindOutOfBounds(view)) {
    Fault(access, " ", buffers_.spec(view.buffer).name, Where(), " is out of bounds. It takes ",
          *slice, ".");
  }
}

void Machine::RequireNoDma(DmaEnds& ends, const View& view, std::string_view access,
                           bool is_remote) {
  if (const DmaEnd* end = ends.FindInFlight(view, is_remote)) {
    ReportRace(access, view.buffer, place(), *end);
  }
}

void Machine::RequireNoEarlyRead(int64_t core) {
  if (const auto race = early_reads_[core].Settle()) {
    ReportRace("reads", race->buffer, race->read, *race->end);
  }
}

void Machine::ReportRace(std::string_view access, int64_t buffer, const Place& place,
                         const DmaEnd& end) const {
  Fault("It ", access, " ", buffers_.spec(buffer).name, mesh_.Describe(place),
        " before the wait for ", end.dma, ", which starts", mesh_.Describe(end.started),
        " and may be in flight.");
}

int64_t Machine::IndexOf(const View& semaphore) {
  RequireInBounds(semaphore, "The semaphore");
  int64_t index = 0;
  ForEachRun(semaphore, [&](int64_t offset, int64_t) { index = offset / kSemaphoreBits; });
  return index;
}

Semaphore& Machine::FindSemaphore(const View& semaphore, int64_t core) {
  if (core != place().core) buffers_.MarkShared(semaphore.buffer);
  return buffers_.Find(semaphore.buffer, core).semaphores.at(IndexOf(semaphore));
}

}  // namespace pocketpod::kernels
