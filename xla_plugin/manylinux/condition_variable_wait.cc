// GCC 12 gave std::condition_variable::wait a new symbol version, GLIBCXX_3.4.30. Built with that
// compiler, the plugin needs nothing else that is so new. Without the symbol it also loads with
// GCC 11's libstdc++, as on RHEL 9 and Amazon Linux 2023, and its wheel is manylinux_2_34.

#include <pthread.h>

#include <condition_variable>
#include <mutex>

namespace pocketpod {

void ConditionVariableWait(
    std::condition_variable& condition,
    std::unique_lock<std::mutex>&
        lock) __asm__("__wrap__ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE");

void ConditionVariableWait(std::condition_variable& condition, std::unique_lock<std::mutex>& lock) {
  pthread_cond_wait(condition.native_handle(), lock.mutex()->native_handle());
}

}  // namespace pocketpod
