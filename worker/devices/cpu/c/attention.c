// Causal attention over a paged cache, with the norm and rotation of queries and keys before it, and a gate after it.
//
// A block holds keys as [KV head][BLOCK / LINE][channel][LINE] and values as [KV head][BLOCK][channel]. A query takes
// its blocks in order, and keeps a running softmax. Only its position decides the order of its sums, and it never
// multiplies by a value that it may not see, so nothing else in the step or in the cache reaches its result.
#include "kernel.h"
#include "vector.h"

// As in kernels.ts.
#define BLOCK 64
// The floats in a cache line.
#define LINE 16
#define TILE_ROWS 6
#define TILE_VECTORS (REGISTERS == 32 ? 4 : 2)
// About how many queries go through the blocks together, so that each block is read once for them all.
#define TEAM_ROWS 48

typedef struct {
  const int32_t *blocks;
  // It sees the positions from `oldest` to its own.
  size_t position, oldest;
} Token;

typedef struct {
  const float *qkv, *cos, *sin, *query_gain, *key_gain;
  float *keys, *values, *y;
  size_t heads, kv_heads, size, rotated;
  // Each query is followed by the gates of its head's outputs.
  bool gated;
  float epsilon, scale;
  Token *tokens;
  // Team i is the tokens from teams[i] to teams[i + 1].
  size_t *teams, team_count;
} Attention;

// Heads are counted through the queries, the keys and the values.
INLINE const float *head_of(const Attention *job, size_t token, size_t head) {
  size_t gates = job->gated ? job->heads : 0;
  return job->qkv + (token * (job->heads + gates + 2 * job->kv_heads) + head + least(head, gates)) * job->size;
}

INLINE size_t block_offset(const Attention *job, const Token *token, size_t block, size_t kv_head) {
  return ((size_t)token->blocks[block] * job->kv_heads + kv_head) * BLOCK * job->size;
}

static void prepare_head(const Attention *job, float *to, const float *head, const float *gain, size_t position) {
  size_t half = job->rotated / 2;
  if (gain) normalize(to, head, gain, job->size, job->epsilon);
  else memcpy(to, head, job->size * sizeof(float));
  if (!job->cos) return;
  const float *cos = job->cos + position * half, *sin = job->sin + position * half;
  for (size_t at = 0; at < half; at++) {
    float a = to[at], b = to[at + half];
    to[at] = a * cos[at] - b * sin[at];
    to[at + half] = b * cos[at] + a * sin[at];
  }
}

static void write_cache(void *context, size_t task) {
  const Attention *job = context;
  size_t team = task % job->team_count, kv_head = task / job->team_count, size = job->size;
  float key[size];
  for (size_t index = job->teams[team]; index < job->teams[team + 1]; index++) {
    const Token *token = &job->tokens[index];
    size_t offset = block_offset(job, token, token->position / BLOCK, kv_head), cell = token->position % BLOCK;
    prepare_head(job, key, head_of(job, index, job->heads + kv_head), job->key_gain, token->position);
    float *to = job->keys + offset + cell / LINE * size * LINE + cell % LINE;
    for (size_t at = 0; at < size; at++) to[at * LINE] = key[at];
    const float *value = head_of(job, index, job->heads + job->kv_heads + kv_head);
    memcpy(job->values + offset + cell * size, value, size * sizeof(float));
  }
}

// The keys and values that are needed next. Each step of a product fetches `stride` floats of both, since two streams
// come from memory sooner than one.
typedef struct {
  const float *keys, *values;
  size_t at, stride;
} Fetch;

INLINE void fetch_lines(Fetch fetch) {
  __builtin_prefetch(fetch.keys + fetch.at, 0, 2);
  __builtin_prefetch(fetch.values + fetch.at, 0, 2);
}

// c += a × b, where a is [rows, depth] and c is [rows, width], in the first `columns` or a few more. b's rows are
// `b_pitch` apart, and their lines `line_pitch`.
typedef struct {
  const float *a, *b;
  float *c;
  size_t a_pitch, b_pitch, line_pitch, depth, width, columns;
  bool overwrite;
  Fetch *fetch;
} Product;

INLINE void multiply_tile(int rows, int vectors, size_t column, const Product *product) {
  size_t width = product->width, pitch = product->a_pitch, b_pitch = product->b_pitch, line_pitch = product->line_pitch;
  const float *a = product->a, *b = product->b + column / LINE * line_pitch + column % LINE;
  float *c = product->c + column;
  Fetch fetch = *product->fetch;
  floats sums[TILE_ROWS][TILE_VECTORS];
  UNROLL for (int row = 0; row < rows; row++) {
    UNROLL for (int at = 0; at < vectors; at++) {
      sums[row][at] = product->overwrite ? splat(0) : load(c + row * width + at * LANES);
    }
  }
  for (const float *end = a + product->depth; a < end; a++, b += b_pitch, fetch.at += fetch.stride) {
    floats parts[TILE_VECTORS];
    fetch_lines(fetch);
    UNROLL for (int at = 0; at < vectors; at++) parts[at] =
        load(b + at * LANES / LINE * line_pitch + at * LANES % LINE);
    UNROLL for (int row = 0; row < rows; row++) {
      floats value = splat(a[row * pitch]);
      UNROLL for (int at = 0; at < vectors; at++) sums[row][at] = multiply_add(value, parts[at], sums[row][at]);
    }
  }
  product->fetch->at = fetch.at;
  UNROLL for (int row = 0; row < rows; row++) {
    UNROLL for (int at = 0; at < vectors; at++) store(c + row * width + at * LANES, sums[row][at]);
  }
}

INLINE void multiply_rows(int rows, const Product *product) {
  size_t column = 0, wide = (size_t)TILE_VECTORS * LANES;
  for (; column + wide < product->columns + LANES; column += wide) multiply_tile(rows, TILE_VECTORS, column, product);
  size_t left = column < product->columns ? pieces(product->columns - column, LANES) : 0;
  UNROLL for (int vectors = 1; vectors < TILE_VECTORS; vectors++) {
    if (left == (size_t)vectors) multiply_tile(rows, vectors, column, product);
  }
}

static __attribute__((noinline)) void multiply(size_t rows, const Product *product) {
  switch (rows) {
  case 1: multiply_rows(1, product); break;
  case 2: multiply_rows(2, product); break;
  case 3: multiply_rows(3, product); break;
  case 4: multiply_rows(4, product); break;
  case 5: multiply_rows(5, product); break;
  default: multiply_rows(TILE_ROWS, product);
  }
}

// A query's softmax so far. Its weights are 2^(score - peak).
typedef struct {
  floats weights[SUM_VECTORS];
  float peak;
} Softmax;

// Turns one query's scores for a block into weights. A new peak shrinks all that has been `summed` before it.
INLINE void weigh(float *scores, Softmax *softmax, float *summed, size_t size) {
  floats peaks = load(scores);
  UNROLL for (int at = LANES; at < BLOCK; at += LANES) peaks = larger(peaks, load(scores + at));
  if (any_above(peaks, softmax->peak)) {
    float peak = largest_lane(peaks);
    floats factor = power_of_two(splat(softmax->peak - peak));
    for (size_t at = 0; at < size; at += LANES) store(summed + at, load(summed + at) * factor);
    UNROLL for (int at = 0; at < SUM_VECTORS; at++) softmax->weights[at] *= factor;
    softmax->peak = peak;
  }
  Softmax next = *softmax;
  UNROLL for (int at = 0; at < BLOCK / LANES; at++) {
    floats weights = power_of_two(load(scores + at * LANES) - next.peak);
    store(scores + at * LANES, weights);
    next.weights[at % SUM_VECTORS] += weights;
  }
  *softmax = next;
}

// The cells of one block that a token sees. There are none if `from` is not below `to`.
typedef struct {
  size_t offset, from, to;
} View;

INLINE View view_of(const Attention *job, const Token *token, size_t block, size_t kv_head) {
  size_t start = block * BLOCK;
  if (token->position < start) return (View){0};
  size_t from = token->oldest > start ? token->oldest - start : 0;
  return (View){block_offset(job, token, block, kv_head), from, least(token->position + 1 - start, BLOCK)};
}

INLINE void hide_unseen(float *scores, View view) {
  ints cells;
  UNROLL for (int lane = 0; lane < LANES; lane++) cells[lane] = lane;
  UNROLL for (int at = 0; at < BLOCK; at += LANES) {
    ints seen = (cells + at >= (int32_t)view.from) & (cells + at < (int32_t)view.to);
    store(scores + at, choose(seen, load(scores + at), splat(-__builtin_inff())));
  }
}

// Takes queries with the same view through its block, while the `next` view is fetched. All read the keys before any
// reads the values, as the first-level cache has no room for both.
static void attend_block(const Attention *job, View view, View next, size_t rows, const float *queries,
                         Softmax *softmax, float *summed) {
  size_t size = job->size, seen = view.to - view.from, wide = (size_t)TILE_VECTORS * LANES;
  const float *keys = job->keys + view.offset, *values = job->values + view.offset + view.from * size;
  float scores[rows * BLOCK] __attribute__((aligned(64)));
  // The fetching is spread over all the products' steps, so that memory works all the time.
  size_t steps = pieces(rows, TILE_ROWS) * (pieces(view.to, wide) * size + pieces(size, wide) * seen);
  size_t wanted = pieces(next.to, LINE) * LINE * size;
  Fetch fetch = {job->keys + next.offset, job->values + next.offset, 0, least(pieces(wanted, steps), LINE)};
  for (size_t first = 0; first < rows; first += TILE_ROWS) {
    size_t count = least(rows - first, TILE_ROWS);
    const float *own = queries + first * size;
    multiply(count, &(Product){own, keys, scores + first * BLOCK, size, LINE, size * LINE, size, BLOCK, view.to, true,
                               &fetch});
    for (size_t row = first; row < first + count; row++) {
      if (seen < BLOCK) hide_unseen(scores + row * BLOCK, view);
      weigh(scores + row * BLOCK, &softmax[row], summed + row * size, size);
    }
  }
  for (size_t first = 0; first < rows; first += TILE_ROWS) {
    const float *weights = scores + first * BLOCK + view.from;
    multiply(least(rows - first, TILE_ROWS),
             &(Product){weights, values, summed + first * size, BLOCK, size, LINE, seen, size, size, false, &fetch});
  }
  for (; fetch.at < wanted; fetch.at += LINE) fetch_lines(fetch);
}

static void attend(void *context, size_t task) {
  const Attention *job = context;
  size_t team = task % job->team_count, kv_head = task / job->team_count, size = job->size;
  size_t first = job->teams[team], count = job->teams[team + 1] - first;
  size_t group = job->heads / job->kv_heads, rows = count * group;
  const Token *tokens = job->tokens + first;
  float queries[rows * size] __attribute__((aligned(64))), summed[rows * size] __attribute__((aligned(64)));
  Softmax softmax[rows];
  memset(summed, 0, sizeof summed);

  float scale = (float)(job->scale > 0 ? LOG2_E * job->scale : LOG2_E / __builtin_sqrt((double)size));
  size_t oldest = SIZE_MAX, newest = 0;
  for (size_t row = 0; row < rows; row++) {
    const Token *token = &tokens[row / group];
    const float *query = head_of(job, first + row / group, kv_head * group + row % group);
    prepare_head(job, queries + row * size, query, job->query_gain, token->position);
    for (size_t at = 0; at < size; at++) queries[row * size + at] *= scale;
    softmax[row] = (Softmax){.peak = -__builtin_inff()};
    oldest = least(oldest, token->oldest);
    newest = token->position > newest ? token->position : newest;
  }

  for (size_t block = oldest / BLOCK; block <= newest / BLOCK; block++) {
    for (size_t start = 0, end; start < count; start = end) {
      View view = view_of(job, &tokens[start], block, kv_head), next = {0};
      for (end = start + 1; end < count; end++) {
        next = view_of(job, &tokens[end], block, kv_head);
        if (next.offset != view.offset || next.from != view.from || next.to != view.to) break;
      }
      if (view.from >= view.to) continue;
      if (end == count) next = view_of(job, tokens, block + 1, kv_head);
      // A thread's next task is most often the next team.
      if (next.to == 0 && team + 1 < job->team_count) next = view_of(job, tokens + count, 0, kv_head);
      size_t row = start * group;
      if (next.offset == view.offset || next.from >= next.to) next.to = 0;
      attend_block(job, view, next, (end - start) * group, queries + row * size, softmax + row, summed + row * size);
    }
  }

  for (size_t row = 0; row < rows; row++) {
    float *y = job->y + ((first + row / group) * job->heads + kv_head * group + row % group) * size;
    float weight = total(softmax[row].weights);
    for (size_t at = 0; at < size; at++) y[at] = summed[row * size + at] / weight;
    if (!job->gated) continue;
    const float *gate = head_of(job, first + row / group, kv_head * group + row % group) + size;
    for (size_t at = 0; at < size; at += LANES) store(y + at, load(y + at) * sigmoid(load(gate + at)));
  }
}

// A team is neighbours that begin with the same block. Teams are small enough for every thread to get two tasks.
static void form_teams(Attention *job, size_t tokens, size_t threads) {
  size_t most = least(pieces(TEAM_ROWS, job->heads / job->kv_heads), pieces(tokens * job->kv_heads, 2 * threads));
  for (size_t token = 0, first = 0; token < tokens; token++) {
    if (token > 0 && token - first < most && job->tokens[token].blocks[0] == job->tokens[first].blocks[0]) continue;
    job->teams[job->team_count++] = first = token;
  }
  job->teams[job->team_count] = tokens;
}

// Inputs: packed queries, keys and values; the two caches, which are written in place; each span's first token, and the
// count of all; each span's first position; the block table; [heads, KV heads, head size, window or 0, epsilon, the
// scores' scale or 0 for the usual one, how many channels of a head rotate, gated]; then optionally the cosines and
// sines, and the gains of queries and keys.
EXPORT Status attention(const Kernel *kernel, void *context) {
  const int32_t *bounds = input(kernel, context, 3).data;
  Input starts = input(kernel, context, 4), table = input(kernel, context, 5);
  const float *settings = input(kernel, context, 6).data;
  Attention job = {
      .qkv = input(kernel, context, 0).data,
      .keys = input(kernel, context, 1).data,
      .values = input(kernel, context, 2).data,
      .heads = (size_t)settings[0],
      .kv_heads = (size_t)settings[1],
      .size = (size_t)settings[2],
      .epsilon = settings[4],
      .scale = settings[5],
      .rotated = (size_t)settings[6],
      .gated = settings[7] > 0,
      .cos = optional(kernel, context, 7),
      .sin = optional(kernel, context, 8),
      .query_gain = optional(kernel, context, 9),
      .key_gain = optional(kernel, context, 10),
  };
  size_t window = (size_t)settings[3], spans = starts.length, tokens = (size_t)bounds[spans];
  Status error = output(kernel, context, 0, tokens, job.heads * job.size, &job.y);
  if (!error) error = output(kernel, context, 1, tokens + 1, (sizeof(Token) + sizeof(size_t)) / 4, &job.tokens);
  if (error) return error;

  for (size_t span = 0; span < spans; span++) {
    const int32_t *blocks = (const int32_t *)table.data + span * (table.length / spans);
    size_t position = (size_t)((const int32_t *)starts.data)[span];
    for (int32_t token = bounds[span]; token < bounds[span + 1]; token++, position++) {
      job.tokens[token] = (Token){blocks, position, window && position >= window ? position + 1 - window : 0};
    }
  }
  job.teams = (size_t *)(job.tokens + tokens);
  form_teams(&job, tokens, kernel->threads);
  size_t tasks = job.team_count * job.kv_heads;
  error = kernel->parallel(context, write_cache, tasks, 0, &job);
  return error ? error : kernel->parallel(context, attend, tasks, 0, &job);
}
