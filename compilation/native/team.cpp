// The threads that run our kernels.
//
// They are OpenMP's own, so that two pools never spin against each other, but they stay in one region for a
// whole step and wait in their own way. OpenMP's barriers wait for every thread, and spin without yielding:
// beside another busy process, each of a step's hundreds would cost a time slice.
#include <omp.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>

// The form of a region that can outlast a call. GNU's, LLVM's and Intel's runtimes all have it.
extern "C" void GOMP_parallel_start(void (*body)(void*), void* data, unsigned threads);
extern "C" void GOMP_parallel_end();

namespace {

using Work = void (*)(void* data, int64_t thread);

template <class Ready> void wait_until(Ready ready) {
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

extern "C" void hold_team() { team.holds++; }

extern "C" void release_team() {
  if (--team.holds == 0) team.close();
}

// Inside our region, another's would get one thread.
extern "C" void close_team() { team.close(); }
