#include "xla_plugin/kernels/buffers.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace pocketpod::kernels {
namespace {

template <typename Byte>
std::span<Byte> RowOf(std::span<Byte> rows, const BufferSpec& spec, int64_t device) {
  const int64_t bytes = spec.elements * BytesFor(spec.element_bits);
  if ((device + 1) * bytes > std::ssize(rows)) {
    throw Error(Code::kInternal, "The array for ", spec.name, " is too small.");
  }
  return rows.subspan(device * bytes, bytes);
}

}  // namespace

void Buffers::Declare(int64_t buffer, BufferSpec spec) {
  if (buffers_.contains(buffer)) return;
  const int64_t owners = spec.is_operand ? mesh_.devices() : mesh_.cores();
  buffers_[buffer] = {std::move(spec), std::vector<std::unique_ptr<Instance>>(owners)};
}

Instance& Buffers::Find(int64_t buffer, int64_t core) {
  auto& [spec, instances, is_shared] = buffers_.at(buffer);
  auto& instance = instances.at(spec.is_operand ? core / mesh_.cores_per_device : core);
  if (!instance) {
    instance = std::make_unique<Instance>(
        Memory(spec.elements * spec.element_bits, spec.poison),
        std::vector<Semaphore>(spec.holds_semaphores ? spec.elements : 0));
  }
  return *instance;
}

void Buffers::Import(int64_t buffer, std::span<const uint8_t> rows) {
  const int64_t bits = spec(buffer).element_bits;
  for (int64_t device = 0; device < mesh_.devices(); ++device) {
    const auto row = RowOf(rows, spec(buffer), device);
    Instance& instance = Find(buffer, device * mesh_.cores_per_device);
    if (bits < 8) {
      std::ranges::copy(Pack(row, bits), instance.memory.bytes().begin());
    } else {
      std::ranges::copy(row, instance.memory.bytes().begin());
    }
    for (size_t i = 0; i < instance.semaphores.size(); ++i) {
      int32_t count = 0;
      std::memcpy(&count, &row[i * sizeof count], sizeof count);
      instance.semaphores[i].Signal(count, {});
    }
  }
}

void Buffers::Export(int64_t buffer, std::span<uint8_t> rows) {
  const int64_t bits = spec(buffer).element_bits;
  for (int64_t device = 0; device < mesh_.devices(); ++device) {
    const auto row = RowOf(rows, spec(buffer), device);
    Instance& instance = Find(buffer, device * mesh_.cores_per_device);
    if (bits < 8) {
      Unpack(instance.memory.bytes(), bits, row);
    } else {
      std::ranges::copy(instance.memory.bytes(), row.begin());
    }
    for (size_t i = 0; i < instance.semaphores.size(); ++i) {
      const auto count = static_cast<int32_t>(instance.semaphores[i].count());
      std::memcpy(&row[i * sizeof count], &count, sizeof count);
    }
  }
}

void Buffers::RequireZero(int64_t buffer, int64_t core) const {
  const auto& instance = buffers_.at(buffer).instances.at(core);
  for (int64_t i = 0; instance && i < std::ssize(instance->semaphores); ++i) {
    const Semaphore& semaphore = instance->semaphores[i];
    if (semaphore.count() == 0) continue;
    const std::string name =
        SemaphoreName(buffer, i) + mesh_.Describe({.line = {}, .step = {}, .core = core});
    if (const DmaEnd* end = semaphore.FirstInFlight()) {
      Fault("It starts ", end->dma, mesh_.Describe(end->started),
            ", which is never awaited. The semaphore ", name, " ends at ", semaphore.count(),
            " and not at zero. Wait for as many bytes as were copied.");
    }
    Fault("The semaphore ", name, " ends at ", semaphore.count(),
          " and not at zero. It was last signalled", mesh_.Describe(semaphore.last_signal()),
          ". Every signal needs a wait.");
  }
}

void Buffers::RequireAllZero() const {
  for (const auto& [id, buffer] : buffers_) {
    if (buffer.spec.is_operand || !buffer.spec.holds_semaphores) continue;
    for (int64_t core = 0; core < mesh_.cores(); ++core) RequireZero(id, core);
  }
}

std::string Buffers::SemaphoreName(int64_t buffer, int64_t index) const {
  const BufferSpec& named = spec(buffer);
  return named.elements == 1 ? named.name : StrCat(named.name, "[", index, "]");
}

}  // namespace pocketpod::kernels
