#ifndef XLA_PLUGIN_PYTHON_INTERPRETER_H_
#define XLA_PLUGIN_PYTHON_INTERPRETER_H_

#include <pybind11/pybind11.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "xla_plugin/base/status.h"
#include "xla_plugin/runtime/thread_pool.h"

namespace pocketpod::python {

namespace py = pybind11;

// Translates an Error for pybind11 into the exception that JAX raises for a PJRT_Error.
void RaiseAsJaxError(std::exception_ptr thrown);

// Lets any thread call Python and release Python objects, until the interpreter exits. It must
// outlive all that refers to it, and so is never destroyed.
class Interpreter {
 public:
  // `collect` frees the objects whose release the engine has deferred to a thread with the GIL.
  explicit Interpreter(py::object collect);

  // What to do if a signal handler raises, as Ctrl-C does, in the middle of a call. Either way the
  // exception reaches the user's code afterwards.
  enum class OnInterrupt : uint8_t {
    kGiveUp,
    // Retries the work, for when its failure would poison an array that is perfectly good.
    kRetry,
  };

  // Runs `work` with the GIL, and turns a Python exception into an Error.
  void Call(const std::function<void()>& work, OnInterrupt policy = OnInterrupt::kGiveUp);

  bool IsMainThread() const { return PyThread_get_thread_ident() == main_thread_; }

  // On the main thread, runs the handlers of pending signals. If one raises, this throws an Error,
  // and the exception reaches the user's code afterwards.
  void CheckSignals() const;

  // Runs `wait` without the GIL.
  static void WithoutGil(const std::function<void()>& wait);

  // Drops a reference soon, and never takes the GIL to do it: jaxlib destroys buffers while it
  // holds locks that a thread with the GIL may want. Pass `bytes`, the memory that this may free,
  // only if the object holds nothing but memory.
  void Release(PyObject* object, std::optional<int64_t> bytes);

  // Keeps collecting until the engine has released `borrowed`, which is `bytes` of our memory that
  // it read in place. If a run is still reading, jaxlib defers the release past the run's end until
  // the next collection, and notifies nobody.
  void Reclaim(std::weak_ptr<const void> borrowed, int64_t bytes);

  // Makes later calls fail and later releases leak. Needs the GIL.
  void Detach();

 private:
  // Drops the references that Release has queued. Needs the GIL.
  void DropReleased();
  // Runs `cleanup` on the cleanup pool. Requires the lock.
  void PostCleanup(std::function<void()> cleanup);
  void CollectWhileBorrowed();

  py::object collect_;
  uint64_t main_thread_;
  std::atomic<bool> detached_ = false;
  std::mutex mutex_;
  std::vector<PyObject*> released_;
  std::atomic<bool> any_released_ = false;
  int64_t released_bytes_ = 0;
  std::vector<std::weak_ptr<const void>> borrowed_buffers_;
  bool main_thread_notified_ = false;
  int pending_cleanups_ = 0;
  ThreadPool cleanup_pool_;
};

// An owning reference that any thread may destroy.
class Ref {
 public:
  Ref(Interpreter& interpreter, py::object object, std::optional<int64_t> bytes = std::nullopt)
      : interpreter_(interpreter), object_(object.release().ptr()), bytes_(bytes) {}
  Ref(const Ref&) = delete;
  Ref& operator=(const Ref&) = delete;
  ~Ref() { interpreter_.Release(object_, bytes_); }

  Interpreter& interpreter() const { return interpreter_; }

  // Needs the GIL.
  py::handle operator*() const { return object_; }

 private:
  Interpreter& interpreter_;
  PyObject* object_;
  std::optional<int64_t> bytes_;
};

// Calls `function`, and needs the GIL. pybind11's call builds a tuple, which slows a launch down.
py::object Invoke(const Ref& function, const auto&... arguments) {
  const std::array<PyObject*, sizeof...(arguments)> stack = {arguments.ptr()...};
  PyObject* result = PyObject_Vectorcall((*function).ptr(), stack.data(), stack.size(), nullptr);
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

}  // namespace pocketpod::python

#endif  // XLA_PLUGIN_PYTHON_INTERPRETER_H_
