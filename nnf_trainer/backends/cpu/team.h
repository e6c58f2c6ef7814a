// The threads of one step: one parallel region, in which kernels are separated by barriers only where needed.
#pragma once
#include "vector.h"

#ifdef _OPENMP
extern "C" int omp_get_thread_num() noexcept;
extern "C" int omp_get_num_threads() noexcept;
#endif
extern "C" int sched_yield() noexcept;

#define KERNEL __attribute__((noinline))
#define EXPORT __attribute__((visibility("default")))

// Runs every part of a kernel. A part stays with one thread, even if fewer threads came than were asked for.
#define OWN_PARTS(count) for (int part = worker.id, first = true; part < count; part += worker.team_size)

// Runs every part on whichever thread gets to it. Which one does has no effect on the result.
#define ANY_PARTS(count) \
  for (int first = true, part = worker.start(count); part >= 0; part = worker.take(count), first = false)

namespace nnf {

struct alignas(128) Counter { u64 value; };

struct Worker {
  int id, team_size;
  Counter* arrivals;  // of the whole team, over all barriers so far
  Counter* queues;    // for each thread: a round, and how many parts have gone from the front and the back
  u64 expected = 0, round = 0;

  // Spins briefly, then gives way: a core may be shared with a data loader.
  void barrier() {
    if (team_size == 1) return;
    expected += team_size;
    __atomic_add_fetch(&arrivals->value, 1, __ATOMIC_ACQ_REL);
    for (u32 spins = 0; __atomic_load_n(&arrivals->value, __ATOMIC_ACQUIRE) < expected; spins++) {
      if (spins > 20000) sched_yield();
#ifdef __x86_64__
      else if (spins > 500) __builtin_ia32_pause();
#endif
    }
  }

  int start(int parts) {
    round++;
    return take(parts);
  }

  // The next part of this thread's share, else the last of another's, else -1.
  KERNEL int take(int parts) {
    for (int distance = 0; distance < team_size; distance++) {
      const int owner = (id + distance) % team_size;
      const int low = parts * owner / team_size, high = parts * (owner + 1) / team_size;
      u64* const queue = &queues[owner].value;
      for (u64 seen = __atomic_load_n(queue, __ATOMIC_RELAXED); seen >> 32 <= round;) {
        const u64 state = seen >> 32 == round ? seen : round << 32;
        const int front = state >> 16 & 0xffff, back = state & 0xffff;
        if (front + back == high - low) break;
        const u64 claimed = state + (distance ? 1 : 1 << 16);
        if (__atomic_compare_exchange_n(queue, &seen, claimed, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
          return distance ? high - 1 - back : low + front;
      }
    }
    return -1;
  }
};

// Runs `work` on each thread. All return the same status.
template <int THREADS, class F> INLINE int in_team(F work) {
  Counter arrivals = {}, queues[THREADS] = {};
#ifdef _OPENMP
  if constexpr (THREADS > 1) {
    int status = 0;
#pragma omp parallel num_threads(THREADS)
    {
      const int own = work(Worker{omp_get_thread_num(), omp_get_num_threads(), &arrivals, queues});
      if (omp_get_thread_num() == 0) status = own;
    }
    return status;
  }
#endif
  return work(Worker{0, 1, &arrivals, queues});
}

// Runs a step of one segment up to `count` times, moving each pointer of the table on by its stride.
template <class F>
INLINE int repeat(F run, void** table, const i64* strides, int slots, i64 count, i64* done) {
  for (*done = 0; *done < count; ++*done) {
    if (int failed = run(table, 0)) return failed;
    for (int slot = 0; slot < slots; slot++) table[slot] = (char*)table[slot] + strides[slot];
  }
  return 0;
}

}  // namespace nnf
