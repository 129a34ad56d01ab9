// Runs a kernel's threads on the CPU, a fibre for each, a cluster at a time. Clusters, warps and lanes take turns in a
// shuffled order. Each runs as far as it can go, and some warps or blocks lag, so that a missing barrier shows.
#include "threads.h"

#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "common/ptx.cuh"

dim3 threadIdx, blockIdx, gridDim;
uint4 (*specops::shim_shared_memory)[];
std::unordered_map<const void*, int>* shim::copies_from;

namespace shim {
namespace {

constexpr size_t kStackBytes = 256 << 10;
constexpr int kPoison = 0xa5;

[[noreturn]] void fail(const char* why) {
  fprintf(stderr, "CUDA shim: %s, in block (%u, %u, %u)\n", why, blockIdx.x, blockIdx.y, blockIdx.z);
  abort();
}

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
  unsigned batch;
};

struct Fibre {
  void* jump[5];
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  bool has_ended = false;
  const uint8_t* phase = nullptr;  // it waits for as long as this equals `blocked_in`
  uint8_t blocked_in = 0;
  std::vector<Copy> copies;  // not yet waited for
  unsigned batches = 0;

  bool can_run() const { return !has_ended && !(phase && *phase == blocked_in); }
};

struct Barrier {
  unsigned arrived = 0;
  uint8_t phase = 0;
};

struct Block {
  dim3 index;
  std::unique_ptr<uint4[]> shared;
  unsigned live_threads;
  Barrier barrier;
  int votes = 0, voted = 0;  // before the next barrier, and before the last
};

struct Warp {
  Block* block;
  unsigned first_thread;
  Fibre* lanes[32];
  Barrier barrier;
  Exchanged given, exchanged;
};

struct Cluster {
  std::vector<Block> blocks;
  std::vector<Warp> warps;
  unsigned block_threads;
  size_t shared_bytes;
  Barrier barrier;
} cluster;

// It lives in the eight bytes that the kernel gives it, so one that was never initialised holds poison.
struct Mbarrier {
  int32_t bytes_due;
  uint8_t phase, is_expecting;
  uint16_t poison;
};

std::minstd_rand order;
Fibre scheduler;
Fibre* running = &scheduler;
Warp* running_warp;
unsigned lane_order[32], turn;
const std::function<void()>* body;
std::vector<Fibre*> pool;

__attribute__((noinline, no_sanitize("address"))) void jump_to(Fibre* fibre) { __builtin_longjmp(fibre->jump, 1); }

// swapcontext would make two system calls for each switch.
__attribute__((noinline, no_sanitize("address"))) void switch_to(Fibre* next, ucontext_t* first_time = nullptr) {
  Fibre* const previous = running;
  void* fake_stack;
  __sanitizer_start_switch_fiber(&fake_stack, next->stack, next->stack_bytes);
  running = next;
  if (!__builtin_setjmp(previous->jump)) first_time ? void(setcontext(first_time)) : jump_to(next);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

// Goes on to the running warp's next lane that can run, or else to the scheduler. Says whether it went anywhere.
bool yield() {
  Fibre* next = &scheduler;
  for (int tried = 0; tried < 32 && next == &scheduler; ++tried) {
    const unsigned lane = lane_order[++turn % 32];
    if (running_warp->lanes[lane]->can_run())
      next = running_warp->lanes[lane], threadIdx.x = running_warp->first_thread + lane;
  }
  if (next == running) return false;
  switch_to(next);
  return true;
}

void wait_while(const uint8_t& phase, uint8_t value) {
  running->phase = &phase, running->blocked_in = value;
  yield();
  running->phase = nullptr;
}

// The last to arrive runs `complete`.
template <class Complete>
void meet(Barrier& barrier, size_t threads, Complete complete) {
  const uint8_t phase = barrier.phase;
  if (++barrier.arrived == threads) complete(), barrier.arrived = 0, barrier.phase ^= 1;
  wait_while(barrier.phase, phase);
}

void fibre_main() {
  const void* stack;
  size_t bytes;
  __sanitizer_finish_switch_fiber(nullptr, &stack, &bytes);
  scheduler.stack = stack, scheduler.stack_bytes = bytes;
  for (switch_to(&scheduler);; yield()) {
    (*body)();
    if (!running->copies.empty()) fail("a thread exited with a copy on its way");
    running->has_ended = true, --running_warp->block->live_threads;
  }
}

Fibre* fibre_at(size_t index) {
  while (pool.size() <= index) {
    void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ucontext_t context;
    getcontext(&context);
    // Staggered, or every stack's top would fall in the same sets of the CPU's caches.
    context.uc_stack = {stack, 0, kStackBytes - pool.size() % 251 * 448};
    makecontext(&context, fibre_main, 0);
    pool.push_back(new Fibre);
    pool.back()->stack = stack, pool.back()->stack_bytes = kStackBytes;
    switch_to(pool.back(), &context);
  }
  pool[index]->has_ended = false;
  return pool[index];
}

// Until all its lanes wait or have ended. Says whether any ran.
bool run_warp(Warp& warp) {
  running_warp = &warp, blockIdx = warp.block->index;
  specops::shim_shared_memory = reinterpret_cast<uint4(*)[]>(warp.block->shared.get());
  turn = order() % 32;
  return yield();
}

void run_cluster() {
  std::vector<Warp*> warps;
  for (Warp& warp : cluster.warps) warps.push_back(&warp);
  for (bool all_ran = false;;) {
    std::shuffle(warps.begin(), warps.end(), order);
    std::shuffle(lane_order, lane_order + 32, order);
    // A warp, or its whole block, lags for as long as any other can run.
    const Warp* const laggard = warps.back();
    const bool whole_block = order() % 2;
    const auto lags = [&](Warp* warp) { return whole_block ? warp->block == laggard->block : warp == laggard; };
    const auto run = [&](bool lagging) {
      bool ran = false;
      for (Warp* warp : warps) ran |= lags(warp) == lagging && run_warp(*warp);
      return ran;
    };
    for (all_ran = true; run(false);) all_ran = false;
    if (!run(true) && all_ran) break;
  }
  for (const Block& block : cluster.blocks) {
    blockIdx = block.index;
    if (block.live_threads) fail("threads wait for ever, at a barrier, a shuffle or an mbarrier");
  }
}

// The same place in another block's shared memory.
template <class T>
T* mapped(const uint64_t* own, const Block& block) {
  const size_t offset = uintptr_t(own) - uintptr_t(running_warp->block->shared.get());
  if (offset >= cluster.shared_bytes || offset % 8) fail("an address outside shared memory, or unaligned");
  return reinterpret_cast<T*>(reinterpret_cast<char*>(block.shared.get()) + offset);
}

Mbarrier& mbarrier_at(const uint64_t* own, const Block& block) {
  Mbarrier& mbarrier = *mapped<Mbarrier>(own, block);
  if (mbarrier.poison) fail("an mbarrier is used before it is initialised");
  return mbarrier;
}

void add_bytes_due(Mbarrier& mbarrier, int bytes) {
  if ((mbarrier.bytes_due += bytes) == 0 && mbarrier.is_expecting) mbarrier.is_expecting = 0, mbarrier.phase ^= 1;
}

}  // namespace

void seed_order(unsigned seed) {
  order.seed(seed);
  std::iota(lane_order, lane_order + 32, 0);
}

void run_grid(const cudaLaunchConfig_t& config, unsigned cluster_size, const std::function<void()>& thread) {
  gridDim = config.gridDim, threadIdx = dim3(0, 0, 0), body = &thread;
  std::vector<unsigned> indices(size_t(gridDim.x) * gridDim.y * gridDim.z / cluster_size);
  std::iota(indices.begin(), indices.end(), 0);
  std::shuffle(indices.begin(), indices.end(), order);
  for (const unsigned index : indices) {
    cluster = {std::vector<Block>(cluster_size), {}, config.blockDim.x, config.dynamicSmemBytes, {}};
    size_t flat = size_t(index) * cluster_size, fibres = 0;
    for (Block& block : cluster.blocks) {
      const size_t units = (cluster.shared_bytes + 15) / 16;
      block.index = dim3(flat % gridDim.x, flat / gridDim.x % gridDim.y, flat / gridDim.x / gridDim.y), ++flat;
      block.shared.reset(new uint4[units]);
      memset(block.shared.get(), kPoison, units * 16);
      for (block.live_threads = 0; block.live_threads < cluster.block_threads; block.live_threads += 32) {
        Warp& warp = cluster.warps.emplace_back();
        warp.block = &block, warp.first_thread = block.live_threads;
        for (Fibre*& lane : warp.lanes) lane = fibre_at(fibres++);
      }
    }
    run_cluster();
  }
}

const Exchanged& exchange(unsigned mask, uint64_t value) {
  if (mask != 0xffffffffu) fail("partial warp masks are not emulated");
  Warp& warp = *running_warp;
  Exchanged& given = warp.given;
  given.values[threadIdx.x % 32] = value;
  given.ballot |= unsigned(value != 0) << threadIdx.x % 32;
  given.sum += unsigned(value), given.max = std::max(given.max, unsigned(value));
  meet(warp.barrier, 32, [&] { warp.exchanged = given, given.ballot = given.sum = given.max = 0; });
  return warp.exchanged;
}

void copy_async(void* to, const void* from, size_t bytes) {
  if (copies_from) ++(*copies_from)[from];
  memset(to, 0xff, bytes);  // NaN in every type
  running->copies.push_back({to, from, bytes, running->batches});
}

void wait_for_copies(unsigned pending) {
  std::erase_if(running->copies, [&](const Copy& copy) {
    return running->batches - copy.batch > pending && memcpy(copy.to, copy.from, copy.bytes);
  });
}

}  // namespace shim

using namespace shim;

void __syncthreads() {
  Block& block = *running_warp->block;
  meet(block.barrier, cluster.block_threads, [&] { block.voted = std::exchange(block.votes, 0); });
}

int __syncthreads_count(int vote) {
  running_warp->block->votes += vote != 0;
  __syncthreads();
  return running_warp->block->voted;
}

namespace specops::ptx {

void commit_copies() { ++running->batches; }

unsigned cluster_size() { return unsigned(cluster.blocks.size()); }
unsigned cluster_rank() { return unsigned(running_warp->block - cluster.blocks.data()); }

void cluster_barrier() {
  meet(cluster.barrier, cluster.warps.size() * 32, [] {});
}

void init_mbarrier(uint64_t* mbarrier) { *mapped<Mbarrier>(mbarrier, *running_warp->block) = {}; }

void send(unsigned rank, uint64_t* to, uint64_t value, uint64_t* mbarrier) {
  if (cluster_size() == 1 || rank >= cluster_size()) fail("a store to a block outside the cluster");
  const Block& block = cluster.blocks[rank];
  if (!block.live_threads) fail("a store to the shared memory of a block that has exited");
  add_bytes_due(mbarrier_at(mbarrier, block), -int(sizeof value));
  *mapped<uint64_t>(to, block) = value;
}

void expect_bytes(uint64_t* own, unsigned bytes) {
  Mbarrier& mbarrier = mbarrier_at(own, *running_warp->block);
  if (std::exchange(mbarrier.is_expecting, 1)) fail("two arrivals in one phase of an mbarrier");
  add_bytes_due(mbarrier, int(bytes));
}

void wait_for_phase(uint64_t* mbarrier, unsigned parity) {
  wait_while(mbarrier_at(mbarrier, *running_warp->block).phase, uint8_t(parity));
}

}  // namespace specops::ptx
