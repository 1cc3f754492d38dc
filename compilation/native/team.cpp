// The threads that run our kernels.
//
// They are OpenMP's own, so that two pools never spin against each other, but they stay in one region for a
// whole step and wait in their own way. OpenMP's barriers wait for every thread, and spin without yielding:
// beside another busy process, each of a step's hundreds would cost a time slice.
#include <omp.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <vector>

// The form of a region that can outlast a call. GNU's, LLVM's and Intel's runtimes all have it.
extern "C" void GOMP_parallel_start(void (*body)(void*), void* data, unsigned threads);
extern "C" void GOMP_parallel_end();

namespace {

using Work = void (*)(void* data, int64_t thread);

// Decoding is bound by memory, which would stand idle whenever a thread waits. Each step reads the same weights in
// the same order, so a waiting thread fetches those that it read next the last time. A stale address does no harm.
class Foresight {
 public:
  void note(const char* const* streams, int64_t count, int64_t bytes) {
    std::copy_n(streams, next_->count = std::min(count, MOST_STREAMS), next_->streams);
    next_->bytes = std::min(bytes, MOST_BYTES / next_->count);
    next_ = &after_[reinterpret_cast<uintptr_t>(streams[0]) * 0x9e3779b97f4a7c15 >> (64 - HASH_BITS)], fetched_ = 0;
    __builtin_prefetch(next_);
  }

  bool fetch_some() {
    if (fetched_ >= next_->bytes) return false;
    for (const int64_t end = fetched_ + 256; fetched_ < end; fetched_ += 64)
      for (int64_t i = 0; i < next_->count; i++) __builtin_prefetch(next_->streams[i] + fetched_, 0, 2);
    return true;
  }

 private:
  static constexpr int64_t MOST_STREAMS = 4, MOST_BYTES = 256 << 10, HASH_BITS = 12;
  struct Reads {
    const char* streams[MOST_STREAMS];
    int64_t count, bytes;
  };
  std::vector<Reads> after_ = std::vector<Reads>(1 << HASH_BITS);
  Reads* next_ = after_.data();
  int64_t fetched_ = 0;
};

thread_local Foresight foresight;

template <class Ready> void wait_until(Ready ready) {
  for (Foresight& own = foresight; own.fetch_some();)
    if (ready()) return;
  for (int i = 0; i < 256; i++) {
    if (ready()) return;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
  // Only a sleep frees this core for a thread of ours that is queued on another.
  const auto patience = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
  while (!ready())
    if (std::chrono::steady_clock::now() < patience) sched_yield();
    else usleep(50);
}

class Team {
 public:
  // How many callers want the region kept open between kernels.
  int holds = 0;

  void run(Work work, void* data, int64_t threads) {
    if (size_ != threads) open(threads);
    work_ = work, data_ = data;
    job_++;
    try {
      work(data, 0);
    } catch (...) {  // the others still use the caller's stack
      finish();
      throw;
    }
    finish();
  }

  void close() {
    if (size_ == 0) return;
    job_ = DISMISSED;
    wait_until([&] { return present_ == 0; });
    GOMP_parallel_end();
    size_ = 0;
  }

 private:
  static constexpr int64_t DISMISSED = -2;
  struct alignas(64) Seat {
    std::atomic<bool> working{false};
  };

  void finish() {
    job_++;
    for (int64_t i = 1; i < size_; i++) wait_until([&] { return !seats_[i].working; });
    if (holds == 0) close();
  }

  void open(int64_t threads) {
    close();
    if (threads > capacity_) seats_ = std::make_unique<Seat[]>(capacity_ = threads);
    size_ = threads, job_ = 0;
    GOMP_parallel_start([](void* team) { static_cast<Team*>(team)->serve(); }, this, threads);
    present_ += omp_get_num_threads() - 1;
  }

  void serve() {
    const int thread = omp_get_thread_num();
    for (int64_t seen = 0, job; seen != DISMISSED; seen = job) {
      wait_until([&] { return (job = job_) != seen; });
      if (job % 2 == 0) continue;
      // The leader waits only for those who sit down while the job is still open.
      seats_[thread].working = true;
      if (job_ == job) work_(data_, thread);
      seats_[thread].working.store(false, std::memory_order_release);
    }
    present_--;
  }

  // Odd while a job is open.
  alignas(64) std::atomic<int64_t> job_{0};
  Work work_;
  void* data_;
  alignas(64) std::atomic<int64_t> present_{0};
  int64_t size_ = 0, capacity_ = 0;
  std::unique_ptr<Seat[]> seats_;
};

thread_local Team team;

}  // namespace

extern "C" void run_in_team(Work work, void* data, int64_t threads) { team.run(work, data, threads); }

extern "C" void note_streams(const char* const* streams, int64_t count, int64_t bytes) { foresight.note(streams, count, bytes); }

extern "C" void hold_team() { team.holds++; }

extern "C" void release_team() {
  if (--team.holds == 0) team.close();
}

// Inside our region, another's would get one thread.
extern "C" void close_team() { team.close(); }
