// The one parallel loop.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <thread>

namespace headscope {

struct Threads {
  int count;
  void (*poll)();  // called now and then on the calling thread; it throws to end the loop (Ctrl-C)
};

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

using Work = void (*)(void* data);

// From now on, work runs on the threads of the OpenMP runtime whose GOMP_parallel has this address: torch's, since two
// pools would spin against each other. With 0, or in a build with HEADSCOPE_OPENMP off, it runs on threads of our own.
// Returns whether OpenMP is used.
bool use_openmp(uintptr_t address);

// Runs work(data) on the calling thread and on up to count - 1 others. It must not throw, and the calling thread must
// be able to finish it alone.
void run_together(int count, Work work, void* data);

// Runs body(0) .. body(tasks - 1), handed out in order. The first exception ends the loop and is rethrown.
template <class Body>
void parallel_for(int64_t tasks, Threads threads, const Body& body) {
  using Clock = std::chrono::steady_clock;
  constexpr auto kPollEvery = std::chrono::milliseconds(100);
  auto next_poll = Clock::now() + kPollEvery;
  std::atomic<int64_t> next_task{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  const auto caller = std::this_thread::get_id();
  auto take_tasks = [&] {
    for (int64_t task; !failed && (task = next_task++) < tasks;) {
      try {
        body(task);
        if (std::this_thread::get_id() == caller && Clock::now() > next_poll) {
          threads.poll();
          next_poll = Clock::now() + kPollEvery;
        }
      } catch (...) {
        if (!failed.exchange(true)) failure = std::current_exception();
      }
    }
  };
  const Work work = [](void* loop) { (*static_cast<decltype(take_tasks)*>(loop))(); };
  run_together(tasks > 1 ? threads.count : 1, work, &take_tasks);
  if (failure) std::rethrow_exception(failure);
}

// As parallel_for, but a thread takes up to `most` tasks in a row. That suits short sequences: a model's heads lie side
// by side in memory, and threads that took turns would fight over it.
template <class Body>
void parallel_for_runs(int64_t tasks, int64_t most, Threads threads, const Body& body) {
  const int64_t run = std::clamp<int64_t>(tasks / (4 * std::max(threads.count, 1)), 1, most);
  parallel_for(ceil_div(tasks, run), threads, [&](int64_t index) {
    for (int64_t task = index * run; task < std::min(index * run + run, tasks); ++task) body(task);
  });
}

// A task's place in a queue of tasks that parallel_for hands out in the same order, so none waits for one that has not
// begun. The turn passes on when this goes out of scope, even by an exception.
struct Turn {
  std::atomic<int64_t>* finished;  // how many of the queue have had their turn; null for no queue
  int64_t place;

  void wait() const {
    while (finished && *finished < place) std::this_thread::yield();
  }
  ~Turn() {
    wait();
    if (finished) ++*finished;
  }
};

}  // namespace headscope
