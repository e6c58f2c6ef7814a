// The threads of one step: one parallel region, in which kernels are separated by barriers only where needed.
#pragma once
#include "words.h"

extern "C" int sched_yield() noexcept;

#define EXPORT __attribute__((visibility("default")))

namespace nnf {

struct alignas(128) Counter { u64 value; };  // alone in its pair of cache lines

// How far the parts in one thread's share of a kernel have been taken. The thread takes them from the front,
// and others that have run out take them from the back. It packs into one word, which changes atomically.
struct Queue {
  u64 round;  // which of the kernels whose parts are taken this way, counting from 1
  int from_front, from_back;

  static Queue unpacked(u64 word) { return {word >> 32, int(word >> 16 & 0xffff), int(word & 0xffff)}; }
  u64 packed() const { return round << 32 | u64(from_front) << 16 | u64(from_back); }
};

constexpr u32 SPINS_BEFORE_PAUSING = 500, SPINS_BEFORE_YIELDING = 20000;
constexpr int NO_PART = -1;

// The actions of team.py. Each begins with its kind.
struct Action {
  enum : Word { BARRIER, OWN_PARTS, ANY_PARTS, LOCKSTEP_LOOP, INDEPENDENT_LOOP, CHECK } kind;
};
using Actions = Sequence<Pointer<const Action>>;

struct SharedKernel : Action {
  Word parts;
  Kernel kernel;
};

struct Loop : Action {
  Word start, stop, step;
};

struct LockstepLoop : Loop {
  Actions body;
};

struct IndependentLoop : Loop {
  Word parts;
  Sequence<Kernel> body;
};

struct Check : Action {
  Word place, offset;  // of a bool
  Word failure;        // the step's status, unless that is true
};

// One thread's view of its team.
struct Worker {
  int id, team_size;
  Counter* arrivals;  // of the whole team, over all barriers so far
  Counter* queues;    // a packed Queue for each thread
  Table table;
  void* scratch;
  u64 expected_arrivals = 0, round = 0;

  // Returns the status of a check that fails, or 0. A loop holds no checks.
  NOINLINE int perform(Actions actions, i64 t) {
    for (const Action* action : actions) {
      switch (action->kind) {
        case Action::BARRIER: barrier(); break;
        case Action::OWN_PARTS: own_parts(*(const SharedKernel*)action, t); break;
        case Action::ANY_PARTS: any_parts(*(const SharedKernel*)action, t); break;
        case Action::LOCKSTEP_LOOP: in_lockstep(*(const LockstepLoop*)action); break;
        case Action::INDEPENDENT_LOOP: independently(*(const IndependentLoop*)action); break;
        case Action::CHECK:
          const Check& check = *(const Check*)action;
          if (!((const u8*)buffer(table, check.place))[check.offset]) return check.failure;
      }
    }
    return 0;
  }

  // Runs every part of a kernel. A part stays with one thread, even if fewer threads came than were asked for.
  INLINE void own_parts(const SharedKernel& shared, i64 t) {
    for (int part = id; part < shared.parts; part += team_size) shared.kernel(table, t, part, true, scratch);
  }

  // Runs every part on whichever thread gets to it. Which one does has no effect on the result.
  INLINE void any_parts(const SharedKernel& shared, i64 t) {
    for (int first = true, part = start(shared.parts); part != NO_PART; part = take(shared.parts), first = false)
      shared.kernel(table, t, part, first, scratch);
  }

  INLINE void in_lockstep(const LockstepLoop& loop) {
    for (i64 t = loop.start; t != loop.stop; t += loop.step) perform(loop.body, t);
  }

  INLINE void independently(const IndependentLoop& loop) {
    for (int part = start(loop.parts); part != NO_PART; part = take(loop.parts))
      for (i64 t = loop.start; t != loop.stop; t += loop.step)
        for (Kernel kernel : loop.body) kernel(table, t, part, true, scratch);
  }

  // Spins briefly, then gives way: a core may be shared with a data loader.
  INLINE void barrier() {
    if (team_size == 1) return;
    expected_arrivals += team_size;
    __atomic_add_fetch(&arrivals->value, 1, __ATOMIC_ACQ_REL);
    for (u32 spins = 0; __atomic_load_n(&arrivals->value, __ATOMIC_ACQUIRE) < expected_arrivals; spins++) {
      if (spins > SPINS_BEFORE_YIELDING) sched_yield();
#ifdef __x86_64__
      else if (spins > SPINS_BEFORE_PAUSING) __builtin_ia32_pause();
#endif
    }
  }

  // Goes on to the next kernel, and takes a first part of it.
  int start(int parts) {
    round++;
    return take(parts);
  }

  // The next part of this thread's share, else the last of another's, else NO_PART.
  NOINLINE int take(int parts) {
    for (int distance = 0; distance < team_size; distance++) {
      const int part = take_from((id + distance) % team_size, parts);
      if (part != NO_PART) return part;
    }
    return NO_PART;
  }

  INLINE int take_from(int owner, int parts) {
    const int low = parts * owner / team_size, high = parts * (owner + 1) / team_size;
    u64* const word = &queues[owner].value;
    u64 seen = __atomic_load_n(word, __ATOMIC_RELAXED);
    while (true) {
      Queue queue = Queue::unpacked(seen);
      if (queue.round > round) return NO_PART;  // a thread goes on only when all parts are taken
      if (queue.round < round) queue = {round, 0, 0};
      if (queue.from_front + queue.from_back == high - low) return NO_PART;
      const int part = owner == id ? low + queue.from_front++ : high - ++queue.from_back;
      // On failure, this updates `seen`.
      if (__atomic_compare_exchange_n(word, &seen, queue.packed(), false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        return part;
    }
  }
};

// Torch's OpenMP runtime, as openmp.py describes it.
struct ThreadPool {
  void (*parallel)(void (*function)(void*), void* argument, unsigned threads, unsigned flags);
  int (*thread_number)();
  int (*thread_count)();
  int size;  // as many threads as torch's own ops use, or 1 for no region
};

// The statements between two library calls.
struct Segment {
  Word threads;        // the most that it uses
  Word scratch_bytes;  // for each
  Actions actions;
};

enum { ARENA, SCRATCH, POOL };  // the first slots of the table

// Returns 0, or the status of a check that failed. Every thread finds the same.
//
// The region takes the whole pool, and those that are not needed leave at once. GCC's runtime ends the
// threads that a region does without, and torch's next op would have to make them again.
inline int run(const Segment* segment, Table table) {
  const ThreadPool* const pool = (const ThreadPool*)table[POOL];
  Counter counters[1 + segment->threads];
  for (Counter& counter : counters) counter.value = 0;
  Counter *const arrivals = counters, *const queues = counters + 1;
  const auto work = [&](int id, int team_size) {
    void* const scratch = (char*)table[SCRATCH] + id * segment->scratch_bytes;
    return Worker{id, team_size, arrivals, queues, table, scratch}.perform(segment->actions, 0);
  };
  if (segment->threads == 1 || pool->size == 1) return work(0, 1);
  int status = 0;
  auto on_each_thread = [&] {
    const int id = pool->thread_number(), team_size = least(segment->threads, pool->thread_count());
    if (id >= team_size) return;
    const int own = work(id, team_size);
    if (id == 0) status = own;
  };
  const auto call = [](void* function) { (*(decltype(on_each_thread)*)function)(); };
  pool->parallel(call, &on_each_thread, pool->size, 0);
  return status;
}

// Runs a step of one segment up to `count` times, moving each pointer of the table on by its stride.
inline int repeat(decltype(run)* run, const Segment* segment, void** table, const i64* strides, i64 slots,
                  i64 count, i64* done) {
  for (*done = 0; *done < count; ++*done) {
    if (int failed = run(segment, table)) return failed;
    for (i64 slot = 0; slot < slots; slot++) table[slot] = (char*)table[slot] + strides[slot];
  }
  return 0;
}

}  // namespace nnf
