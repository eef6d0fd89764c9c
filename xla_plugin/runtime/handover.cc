#include "xla_plugin/runtime/handover.h"

#include <cstdint>
#include <utility>

namespace pocketpod {
namespace {

thread_local Witness* witness = nullptr;
thread_local ProgramWitness* program_witness = nullptr;
thread_local Adoption* adoption = nullptr;

}  // namespace

Witness::Witness(See see) : see_(std::move(see)), outer_(std::exchange(witness, this)) {}

Witness::~Witness() { witness = outer_; }

void Witness::Show(const Buffer& buffer, int device_id) {
  if (witness != nullptr) witness->see_(buffer, device_id);
}

ProgramWitness::ProgramWitness() : outer_(std::exchange(program_witness, this)) {}

ProgramWitness::~ProgramWitness() { program_witness = outer_; }

void ProgramWitness::Show(const std::shared_ptr<const Program>& program) {
  if (program_witness != nullptr) program_witness->latest_ = program;
}

Adoption::Adoption(const std::byte* first_mark, std::span<const Window> windows)
    : first_mark_(first_mark), windows_(windows), outer_(std::exchange(adoption, this)) {}

Adoption::~Adoption() { adoption = outer_; }

const Window* Adoption::Claim(const std::byte* address) {
  if (adoption == nullptr) return nullptr;
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(adoption->first_mark_);
  if (offset / kMarkBytes >= adoption->windows_.size()) return nullptr;
  ++adoption->claims_;
  return &adoption->windows_[offset / kMarkBytes];
}

}  // namespace pocketpod
