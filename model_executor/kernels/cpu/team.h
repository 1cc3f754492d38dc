// How a kernel uses several threads. compilation/native/team.cpp has them.
#pragma once

#include <atomic>

#include "vec.h"

extern "C" {
// Set when the library is loaded.
__attribute__((weak)) void (*team_runner)(void (*work)(void*, i64), void* data, i64 threads);
// Tells the team, if there is one, where this thread begins to read weights, and how far each stream goes.
__attribute__((weak)) void (*stream_noter)(const void* const* streams, i64 count, i64 bytes);
}

// Calls body(thread) on this thread, as number 0, and on those of the others that are ready before it returns.
// So the body must take its work from a common store until none is left. It may not throw, or nest.
template <class Body> void parallel(i64 threads, Body body) {
  if (threads <= 1) return body(0);
  team_runner([](void* data, i64 thread) { (*static_cast<Body*>(data))(thread); }, &body, threads);
}

// The start of share `index` when `total` is cut into `shares` nearly equal ones.
constexpr i64 cut(i64 total, i64 shares, i64 index) { return total * index / shares; }

// Each thread goes through a share of its own in order, then helps with others': cores seldom run equally fast.
class Shares {
 public:
  // Threads take whole bites, and work on one at a time or on up to `most` tasks.
  Shares(i64 tasks, i64 threads, i64 bite, i64 most = 0) : tasks_(tasks), threads_(threads) {
    static thread_local Scratch scratch;
    shares_ = scratch.get<Share>(threads);
    for (i64 i = 0; i < threads; i++) shares_[i] = {cut(tasks, threads, i), cut(tasks, threads, i + 1)};
    const i64 per_thread = std::max<i64>(1, ceil_div(tasks, threads));
    bite_ = ceil_div(per_thread, ceil_div(per_thread, std::max<i64>(1, bite)));
    most_ = std::max(most, bite_);
  }

  i64 first_of(i64 thread) const { return cut(tasks_, threads_, thread); }

  template <class Body> INLINE void take(i64 thread, Body body) const {
    // Only the first thread is sure to come.
    for (i64 i = 0; i < (thread == 0 ? threads_ : std::min<i64>(threads_, 4)); i++) {
      Share& share = shares_[(thread + i) % threads_];
      // A read is far cheaper than a write where a hundred threads have touched the line.
      for (i64 left; (left = share.end - __atomic_load_n(&share.next, __ATOMIC_RELAXED)) > 0;) {
        // Taking waits for this core's stores to reach the others, so it is done seldom until the share runs low.
        const i64 size = std::max<i64>(1, left / 2 / bite_) * bite_, first = __atomic_fetch_add(&share.next, size, __ATOMIC_RELAXED);
        for (i64 task = first, end = std::min(first + size, share.end); task < end; task += most_) body(task, std::min(task + most_, end));
      }
    }
  }

 private:
  struct alignas(64) Share {
    i64 next, end;
  };
  Share* shares_;
  i64 tasks_, threads_, bite_, most_;
};

// Calls body(row) for each row. `row_size` is about how many elements one touches.
template <class Body> INLINE void for_each_row(i64 rows, i64 row_size, i64 threads, Body body) {
  // Below this many elements, another thread's help costs more than it saves.
  constexpr i64 BITE_ELEMENTS = 4096;
  if (rows == 1 || rows * row_size < 2 * BITE_ELEMENTS) threads = 1;
  const Shares shares(rows, threads, BITE_ELEMENTS / std::max<i64>(1, row_size));
  parallel(threads, [&](i64 thread) {
    shares.take(thread, [&](i64 row, i64 end) {
      for (; row < end; row++) body(row);
    });
  });
}
