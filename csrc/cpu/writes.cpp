#include "writes.h"

#include <pthread.h>

#include <cstring>
#include <mutex>
#include <new>

namespace prelayer::cpu {
namespace {

std::shared_mutex mutex;

// A forked child lacks the threads that held it.
[[maybe_unused]] const int renews_in_child = pthread_atfork(nullptr, nullptr, [] { new (&mutex) std::shared_mutex; });

template <typename T>
T take(const char*& at) {
  T value;
  memcpy(&value, at, sizeof(T));
  at += sizeof(T);
  return value;
}

}  // namespace

std::shared_mutex& tables_mutex() { return mutex; }

void apply_writes(const char* script, int64_t num_bytes) {
  const std::unique_lock lock(mutex);
  for (const char* at = script; at < script + num_bytes;) {
    void* to = take<void*>(at);
    const auto size = take<int32_t>(at);
    memcpy(to, at, size);
    at += size;
  }
}

}  // namespace prelayer::cpu
