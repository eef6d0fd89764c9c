// Ways between JAX's objects and ours behind them. jaxlib has none, so these ride on PJRT calls
// that it makes on the calling thread. Whoever uses one must check that those calls came.

#ifndef XLA_PLUGIN_RUNTIME_HANDOVER_H_
#define XLA_PLUGIN_RUNTIME_HANDOVER_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "xla_plugin/runtime/buffer.h"
#include "xla_plugin/runtime/engine.h"
#include "xla_plugin/runtime/storage.h"

namespace pocketpod {

// While it lives, it is shown each buffer that this thread asks whether it is deleted. jaxlib asks
// that of all of an array's buffers, to tell whether the array is ready.
class Witness {
 public:
  using See = std::function<void(const Buffer& buffer, int device_id)>;

  explicit Witness(See see);
  Witness(const Witness&) = delete;
  Witness& operator=(const Witness&) = delete;
  ~Witness();

  static void Show(const Buffer& buffer, int device_id);

 private:
  See see_;
  Witness* outer_;
};

// While it lives, it is shown each program that this thread asks for its memory figures.
class ProgramWitness {
 public:
  ProgramWitness();
  ProgramWitness(const ProgramWitness&) = delete;
  ProgramWitness& operator=(const ProgramWitness&) = delete;
  ~ProgramWitness();

  static void Show(const std::shared_ptr<const Program>& program);
  const std::shared_ptr<const Program>& latest() const { return latest_; }

 private:
  std::shared_ptr<const Program> latest_;
  ProgramWitness* outer_;
};

// While it lives, an upload by this thread from the i-th mark gets the i-th window, ready or not.
// The marks are addresses from `first_mark` on, which are never read.
class Adoption {
 public:
  static constexpr size_t kMarkBytes = 16;

  Adoption(const std::byte* first_mark, std::span<const Window> windows);
  Adoption(const Adoption&) = delete;
  Adoption& operator=(const Adoption&) = delete;
  ~Adoption();

  // Null for an ordinary upload.
  static const Window* Claim(const std::byte* address);
  size_t claims() const { return claims_; }

 private:
  const std::byte* first_mark_;
  std::span<const Window> windows_;
  size_t claims_ = 0;
  Adoption* outer_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_HANDOVER_H_
