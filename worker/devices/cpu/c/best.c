// The best logits of each row, for the sampler. onnxruntime's TopK takes several times as long to find a few thousand.
#include <string.h>

#include "kernel.h"
#include "vector.h"

// Distances are counted in steps of 1/64, and the last bucket takes the rest.
enum { BUCKETS = 2048, BUCKETS_PER_UNIT = 64, DIGIT_BITS = 11 };
// Up to this many are found in one pass.
enum { FEW = 32 };

typedef struct {
  const float *logits;
  // Where in the logits each row is, or NULL if they are in order.
  const int32_t *sources;
  size_t rows, width, count, tasks;
  float *values;
  int32_t *ids;
  // For each task, two lists of `width` entries, and as many keys. An entry is a key above a token's ID.
  uint64_t *scratch;
} Selection;

// Keys rise as floats fall. The mapping of their bits is its own inverse.
static inline uint32_t flipped(uint32_t bits) { return bits >> 31 ? bits : bits ^ 0x7fffffff; }

static inline uint32_t lower(uint32_t a, uint32_t b) { return a < b ? a : b; }

static inline uint32_t key_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return flipped(bits == 0x80000000 ? 0 : bits);
}

static inline float value_of(uint32_t key) {
  uint32_t bits = flipped(key);
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// A key that at least `count` of the row's keys do not exceed, and few more. It is found among the best key of each of
// some interleaved sets of tokens, which are counted by their distance from the row's best logit.
static uint32_t bound_of(const float *logits, size_t width, size_t count, uint32_t *bests) {
  size_t sets = least(width, 3 * count + 256);
  for (size_t set = 0; set < sets; set++) bests[set] = UINT32_MAX;
  for (size_t start = 0; start < width; start += sets) {
    const float *run = logits + start;
    for (size_t set = 0, end = least(sets, width - start); set < end; set++)
      bests[set] = lower(bests[set], key_of(run[set]));
  }
  uint32_t first = UINT32_MAX, sizes[BUCKETS] = {0}, lasts[BUCKETS] = {0};
  for (size_t set = 0; set < sets; set++) first = lower(first, bests[set]);
  for (size_t set = 0; set < sets; set++) {
    float distance = (value_of(first) - value_of(bests[set])) * BUCKETS_PER_UNIT;
    size_t bucket = distance < BUCKETS - 1 ? (size_t)(int32_t)distance : BUCKETS - 1;
    sizes[bucket]++;
    lasts[bucket] = bests[set] > lasts[bucket] ? bests[set] : lasts[bucket];
  }
  size_t bucket = 0;
  for (size_t total = sizes[0]; total < count; total += sizes[bucket]) bucket++;
  return lasts[bucket];
}

// Lists the tokens whose keys do not exceed the bound, in the order of their IDs, and returns how many they are.
static size_t gather(const float *logits, size_t width, uint32_t bound, uint64_t *entries) {
  size_t found = 0;
  for (size_t start = 0; start < width; start += 32) {
    uint32_t wanted = 0;
    for (uint32_t at = 0, end = (uint32_t)least(32, width - start); at < end; at++)
      wanted |= (uint32_t)(key_of(logits[start + at]) <= bound) << at;
    for (; wanted; wanted &= wanted - 1) {
      size_t id = start + (size_t)__builtin_ctz(wanted);
      entries[found++] = (uint64_t)key_of(logits[id]) << 32 | id;
    }
  }
  return found;
}

// One pass of a stable radix sort.
static void sort_by_digit(const uint64_t *from, uint64_t *to, size_t length, unsigned shift) {
  enum { DIGITS = 1 << DIGIT_BITS };
  uint32_t next[DIGITS + 1] = {0};
  for (size_t at = 0; at < length; at++) next[((from[at] >> shift) % DIGITS) + 1]++;
  for (size_t digit = 1; digit < DIGITS; digit++) next[digit] += next[digit - 1];
  for (size_t at = 0; at < length; at++) to[next[(from[at] >> shift) % DIGITS]++] = from[at];
}

// Keeps the best so far in order. Hardly any vector has a logit that passes the last of them.
static void find_few(const float *logits, size_t width, size_t count, uint64_t *sorted) {
  for (size_t start = 0; start < width; start += LANES) {
    if (start >= count && start + LANES <= width &&
        !any_above(load(logits + start), value_of((uint32_t)(sorted[count - 1] >> 32))))
      continue;
    for (size_t id = start; id < least(start + LANES, width); id++) {
      uint64_t entry = (uint64_t)key_of(logits[id]) << 32 | id;
      size_t place = least(id, count);
      for (; place > 0 && entry < sorted[place - 1]; place--) sorted[place] = sorted[place - 1];
      sorted[place] = entry;
    }
  }
}

static void select_rows(void *context, size_t task) {
  const Selection *job = context;
  uint64_t *entries = job->scratch + task * 3 * job->width, *sorted = entries + job->width;
  uint32_t *bests = (uint32_t *)(sorted + job->width);
  for (size_t row = task; row < job->rows; row += job->tasks) {
    const float *logits = job->logits + (job->sources ? (size_t)job->sources[row] : row) * job->width;
    if (job->count <= FEW) {
      find_few(logits, job->width, job->count, sorted);
    } else {
      size_t found = gather(logits, job->width, bound_of(logits, job->width, job->count, bests), entries);
      sort_by_digit(entries, sorted, found, 32);
      sort_by_digit(sorted, entries, found, 32 + DIGIT_BITS);
      sort_by_digit(entries, sorted, found, 32 + 2 * DIGIT_BITS);
    }
    for (size_t at = 0; at < job->count; at++) {
      job->values[row * job->count + at] = value_of((uint32_t)(sorted[at] >> 32));
      job->ids[row * job->count + at] = (int32_t)(uint32_t)sorted[at];
    }
  }
}

// Inputs: the logits; how many of a row to give, as int64; the length of a row; optionally which rows.
// Outputs: those logits, best first and of equals the lowest ID first; their IDs; scratch memory.
EXPORT Status best(const Kernel *kernel, void *context) {
  Input logits = input(kernel, context, 0);
  Selection job = {
      .logits = logits.data,
      .sources = optional(kernel, context, 3),
      .count = (size_t) * (const int64_t *)input(kernel, context, 1).data,
      .width = (size_t) * (const int32_t *)input(kernel, context, 2).data,
  };
  job.rows = job.sources ? input(kernel, context, 3).length : logits.length / job.width;
  job.tasks = least(job.rows, kernel->threads);
  Status error = output(kernel, context, 0, job.rows, job.count, &job.values);
  if (!error) error = output(kernel, context, 1, job.rows, job.count, &job.ids);
  if (!error) error = output(kernel, context, 2, job.tasks, 6 * job.width, &job.scratch);
  return error || job.rows == 0 ? error : kernel->parallel(context, select_rows, job.tasks, job.tasks, &job);
}
