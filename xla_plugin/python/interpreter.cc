#include "xla_plugin/python/interpreter.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

namespace pocketpod::python {
namespace {

// Small arrays are freed by the next call into Python, which is cheapest. Once this much memory is
// waiting, a cleanup thread frees it at once.
constexpr int64_t kUrgentBytes = 1 << 20;
constexpr int64_t kObjectBytes = 1024;

constexpr std::chrono::milliseconds kFirstPause(2);
constexpr std::chrono::milliseconds kLongestPause(50);

constexpr int kMaxAttempts = 3;

constexpr auto kCodeNames = std::to_array<std::string_view>(
    {"OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND",
     "ALREADY_EXISTS", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED",
     "OUT_OF_RANGE", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED"});

// Converts a Python exception. XLA's messages start with their code, which JAX will prepend again.
Error ToError(const py::error_already_set& error) {
  const std::string text =
      py::bytes(py::str(error.value()).attr("encode")("utf-8", "backslashreplace"));
  for (size_t code = 1; code < kCodeNames.size(); ++code) {
    const std::string prefix = std::string(kCodeNames[code]) + ": ";
    if (text.starts_with(prefix)) return Error(static_cast<Code>(code), text.substr(prefix.size()));
  }
  return Error(error.matches(PyExc_MemoryError) ? Code::kResourceExhausted : Code::kInternal,
               error.what());
}

// Raises `exception` in the main thread as soon as that runs Python code again.
void RaiseLater(py::object exception) {
  Py_AddPendingCall(
      [](void* pending) {
        const auto raised = py::reinterpret_steal<py::object>(static_cast<PyObject*>(pending));
        PyErr_SetObject(py::type::handle_of(raised).ptr(), raised.ptr());
        return -1;
      },
      exception.release().ptr());
}

}  // namespace

void RaiseAsJaxError(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Error& error) {
    const std::string text =
        StrCat(kCodeNames[static_cast<size_t>(error.code())], ": ", error.what());
    const py::object type = py::module_::import("jax.errors").attr("JaxRuntimeError");
    py::set_error(type, py::bytes(text).attr("decode")("utf-8", "replace"));
  }
}

Interpreter::Interpreter(py::object collect)
    : collect_(std::move(collect)),
      main_thread_(
          py::module_::import("threading").attr("main_thread")().attr("ident").cast<uint64_t>()) {}

void Interpreter::Call(const std::function<void()>& work, OnInterrupt policy) {
  if (detached_) throw Error(Code::kCancelled, "The Python interpreter is exiting.");
  const py::gil_scoped_acquire gil;
  DropReleased();
  py::object interrupt;
  for (int attempt = 1;; ++attempt) {
    try {
      work();
      break;
    } catch (const py::error_already_set& error) {
      // A handler may raise any exception, so only a second try tells it from the work's own.
      if (policy == OnInterrupt::kRetry && attempt < kMaxAttempts) {
        // Handlers run on the main thread alone, and nothing else is the user's to catch.
        if (!interrupt && IsMainThread()) interrupt = error.value();
      } else if (error.matches(PyExc_Exception)) {
        throw ToError(error);
      } else {
        RaiseLater(error.value());
        throw Error(Code::kCancelled, "Interrupted.");
      }
    }
  }
  if (interrupt) RaiseLater(std::move(interrupt));
}

void Interpreter::CheckSignals() const {
  if (detached_ || !IsMainThread()) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() == 0) return;
  RaiseLater(py::error_already_set().value());
  throw Error(Code::kCancelled, "Interrupted.");
}

void Interpreter::WithoutGil(const std::function<void()>& wait) {
  PyThreadState* const thread = PyGILState_Check() != 0 ? PyEval_SaveThread() : nullptr;
  wait();
  if (thread != nullptr) PyEval_RestoreThread(thread);
}

void Interpreter::Release(PyObject* object, std::optional<int64_t> bytes) {
  const std::scoped_lock lock(mutex_);
  if (detached_) return;
  released_.push_back(object);
  any_released_.store(true, std::memory_order_relaxed);
  if (bytes) {
    const int64_t before = std::exchange(released_bytes_, released_bytes_ + *bytes + kObjectBytes);
    if (before < kUrgentBytes && released_bytes_ >= kUrgentBytes) {
      PostCleanup([this] { Call([] {}); });
    }
    return;
  }
  // Anything else may hold the user's objects. The main thread drops it when it next runs Python.
  if (main_thread_notified_) return;
  const auto drop = [](void* self) {
    auto& interpreter = *static_cast<Interpreter*>(self);
    {
      const std::scoped_lock lock(interpreter.mutex_);
      interpreter.main_thread_notified_ = false;
    }
    interpreter.DropReleased();
    return 0;
  };
  main_thread_notified_ = Py_AddPendingCall(drop, this) == 0;
}

void Interpreter::Reclaim(std::weak_ptr<const void> borrowed, int64_t bytes) {
  if (bytes < kUrgentBytes) return;
  const std::scoped_lock lock(mutex_);
  if (detached_) return;
  borrowed_buffers_.push_back(std::move(borrowed));
  if (borrowed_buffers_.size() == 1) PostCleanup([this] { CollectWhileBorrowed(); });
}

void Interpreter::CollectWhileBorrowed() {
  for (auto pause = kFirstPause;; pause = std::min(2 * pause, kLongestPause)) {
    std::this_thread::sleep_for(pause);
    {
      const std::scoped_lock lock(mutex_);
      std::erase_if(borrowed_buffers_, [](const auto& borrowed) { return borrowed.expired(); });
      if (borrowed_buffers_.empty()) return;
    }
    Call([this] { collect_(); });
  }
}

void Interpreter::PostCleanup(std::function<void()> cleanup) {
  ++pending_cleanups_;
  cleanup_pool_.Post([this, cleanup = std::move(cleanup)] {
    Catch(cleanup);
    const std::scoped_lock lock(mutex_);
    --pending_cleanups_;
  });
}

void Interpreter::DropReleased() {
  if (!any_released_.load(std::memory_order_relaxed)) return;
  std::vector<PyObject*> objects;
  {
    const std::scoped_lock lock(mutex_);
    objects.swap(released_);
    released_bytes_ = 0;
    any_released_.store(false, std::memory_order_relaxed);
  }
  for (PyObject* object : objects) Py_DECREF(object);
  collect_();
}

void Interpreter::Detach() {
  WithoutGil([this] {
    std::unique_lock lock(mutex_);
    detached_ = true;
    while (pending_cleanups_ > 0) {
      lock.unlock();
      std::this_thread::yield();
      lock.lock();
    }
  });
}

}  // namespace pocketpod::python
