// Linear attention by the gated delta rule, from the causal convolution before it to the gated norm after it.
//
// Each value head has a memory S of [key size, value size]. A token recalls m = kᵀS, then S becomes decay × S + k δᵀ
// with δ = β (v − decay × m), and the output is qᵀS. Tokens go one by one through the same sums, in a prompt as in
// decoding, so it does not matter where a span begins or ends. S is kept as panels of columns, each of which stays in
// the first-level cache for a whole span.
#include "kernel.h"
#include "vector.h"

#define PANEL_VECTORS 4
// Floats in a line of the processor's cache.
#define LINE 16

typedef struct {
  // A token's row of `projected` is its channels (queries, keys, values), the output's gates, b and a.
  const float *projected, *log_rates, *step_biases, *gain;
  const int32_t *bounds, *from, *to;
  // For each state, the channels of the last `taps - 1` tokens, and S for each value head.
  float *histories, *memories;
  // The convolution's weights as [tap][channel].
  float *weights;
  // A token's row is its channels after the convolution, then each value head's β, then each one's decay.
  float *mixed, *y;
  size_t key_heads, value_heads, key_size, value_size, taps, channels, spans, projected_width, mixed_width;
  float epsilon;
} Delta;

static size_t span_of(const Delta *job, size_t token) {
  size_t low = 0, high = job->spans - 1;
  while (low < high) {
    size_t middle = (low + high) / 2;
    if ((size_t)job->bounds[middle + 1] <= token) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The channels before the convolution. Rows are counted through the span's history, and on through its own tokens.
INLINE const float *channels_at(const Delta *job, size_t span, size_t row) {
  size_t kept = job->taps - 1;
  if (row < kept) return job->histories + ((size_t)job->from[span] * kept + row) * job->channels;
  return job->projected + ((size_t)job->bounds[span] + row - kept) * job->projected_width;
}

// log(1 + e^x), by the series of 2 artanh(u), in which u is at most a third.
static floats softplus(floats x) {
  floats small = exp_of_minus(larger(x, -x)), u = small / (2 + small), sum = {0};
  for (int odd = 17; odd > 0; odd -= 2) sum = multiply_add(sum, u * u, splat(2 / (float)odd));
  return multiply_add(sum, u, larger(splat(0), x));
}

static void set_length(float *head, size_t size, float length) {
  floats squares[SUM_VECTORS] = {{0}};
  for (size_t at = 0; at < size; at += SUM_LANES) {
    UNROLL for (size_t part = 0; part < SUM_VECTORS; part++) {
      floats x = load(head + at + part * LANES);
      squares[part] = multiply_add(x, x, squares[part]);
    }
  }
  float factor = length / __builtin_sqrtf(total(squares) + 1e-6f);
  for (size_t at = 0; at < size; at += LANES) store(head + at, load(head + at) * factor);
}

static void mix_token(void *context, size_t token) {
  const Delta *job = context;
  size_t span = span_of(job, token), channels = job->channels, taps = job->taps, heads = job->value_heads;
  float *mixed = job->mixed + token * job->mixed_width;
  const float *rows[taps], *weights = job->weights;
  for (size_t tap = 0; tap < taps; tap++) rows[tap] = channels_at(job, span, token - (size_t)job->bounds[span] + tap);
  for (size_t at = 0; at < channels; at += LANES) {
    floats sum = {0};
    for (size_t tap = 0; tap < taps; tap++) {
      sum = multiply_add(load(weights + tap * channels + at), load(rows[tap] + at), sum);
    }
    store(mixed + at, silu(sum));
  }

  float query_length = 1 / __builtin_sqrtf((float)job->key_size);
  for (size_t head = 0; head < 2 * job->key_heads; head++) {
    set_length(mixed + head * job->key_size, job->key_size, head < job->key_heads ? query_length : 1);
  }

  const float *b = job->projected + (token + 1) * job->projected_width - 2 * heads, *a = b + heads;
  for (size_t at = 0; at < heads; at += LANES) {
    size_t count = heads - at;
    floats rate = exp_of_minus(-load_some(job->log_rates + at, count));
    floats step = softplus(load_some(a + at, count) + load_some(job->step_biases + at, count));
    store_some(mixed + channels + at, sigmoid(load_some(b + at, count)), count);
    store_some(mixed + channels + heads + at, exp_of_minus(rate * step), count);
  }
}

// Some columns of one head's S, on their way through a span. The pointers into `mixed` and `y` are the next token's.
typedef struct {
  const float *from, *query, *key, *value, *beta;
  float *to, *y;
  // The panel that this thread is likely to take next. The first pass and the last each fetch half of it.
  const float *ahead;
} Panel;

INLINE void fetch_ahead(int vectors, Panel *panel) {
  UNROLL for (int at = 0; at < vectors * LANES / 2; at += LINE) __builtin_prefetch(panel->ahead + at, 0, 2);
  panel->ahead += vectors * LANES / 2;
}

// Takes one token through the panel. Unless it is the `last`, the same pass leaves what the next one recalls.
INLINE void take_token(int vectors, bool last, const Delta *job, Panel *panel, floats recalled[]) {
  const float *from = panel->from, *query = panel->query, *key = panel->key, *next_key = key + job->mixed_width;
  float *to = panel->to;
  floats beta = splat(panel->beta[0]), decay = splat(panel->beta[job->value_heads]);
  floats change[PANEL_VECTORS], y[PANEL_VECTORS];
  UNROLL for (int at = 0; at < vectors; at++) {
    change[at] = beta * (load(panel->value + at * LANES) - decay * recalled[at]);
    y[at] = recalled[at] = splat(0);
  }
  for (size_t row = 0, rows = job->key_size; row < rows; row++, from += vectors * LANES, to += vectors * LANES) {
    if (last) fetch_ahead(vectors, panel);
    floats k = splat(key[row]), q = splat(query[row]), next = splat(last ? 0 : next_key[row]);
    UNROLL for (int at = 0; at < vectors; at++) {
      floats cell = multiply_add(k, change[at], decay * load(from + at * LANES));
      store(to + at * LANES, cell);
      y[at] = multiply_add(q, cell, y[at]);
      if (!last) recalled[at] = multiply_add(next, cell, recalled[at]);
    }
  }
  UNROLL for (int at = 0; at < vectors; at++) store(panel->y + at * LANES, y[at]);
}

INLINE void take_span(int vectors, const Delta *job, Panel panel, size_t tokens) {
  size_t width = job->mixed_width;
  floats recalled[PANEL_VECTORS] = {{0}};
  for (size_t row = 0; row < job->key_size; row++) {
    fetch_ahead(vectors, &panel);
    UNROLL for (int at = 0; at < vectors; at++) {
      floats cell = load(panel.from + (row * vectors + at) * LANES);
      recalled[at] = multiply_add(splat(panel.key[row]), cell, recalled[at]);
    }
  }
  for (; tokens > 1; tokens--) {
    for (size_t at = 0; at < job->key_size; at += LINE) {
      __builtin_prefetch(panel.query + width + at);
      __builtin_prefetch(panel.key + 2 * width + at);
    }
    UNROLL for (int at = 0; at < vectors * LANES; at += LINE) __builtin_prefetch(panel.value + width + at);
    take_token(vectors, false, job, &panel, recalled);
    panel.from = panel.to;
    panel.query += width;
    panel.key += width;
    panel.value += width;
    panel.beta += width;
    panel.y += job->value_heads * job->value_size;
  }
  take_token(vectors, true, job, &panel, recalled);
}

INLINE float *memory_of(const Delta *job, int32_t state, size_t head) {
  return job->memories + ((size_t)state * job->value_heads + head) * job->key_size * job->value_size;
}

// Each head moves its share of the channels on.
static void keep_history(const Delta *job, size_t span, size_t head, size_t tokens) {
  size_t kept = job->taps - 1, lines = job->channels / LINE;
  size_t first = head * lines / job->value_heads * LINE, end = (head + 1) * lines / job->value_heads * LINE;
  for (size_t row = 0; row < kept; row++) {
    float *to = job->histories + ((size_t)job->to[span] * kept + row) * job->channels;
    memcpy(to + first, channels_at(job, span, tokens + row) + first, (end - first) * sizeof(float));
  }
}

static void run_head(void *context, size_t task) {
  const Delta *job = context;
  size_t heads = job->value_heads, size = job->value_size, span = task / heads, head = task % heads;
  size_t first = (size_t)job->bounds[span], tokens = (size_t)job->bounds[span + 1] - first;
  size_t keys = job->key_heads * job->key_size, next = least(task + 1, job->spans * heads - 1);
  const float *mixed = job->mixed + first * job->mixed_width, *from = memory_of(job, job->from[span], head);
  const float *query = mixed + head / (heads / job->key_heads) * job->key_size;
  float *y = job->y + (first * heads + head) * size;

  for (size_t column = 0, end; column < size; column = end) {
    bool wide = column + (size_t)PANEL_VECTORS * LANES <= size;
    end = column + (size_t)(wide ? PANEL_VECTORS : 1) * LANES;
    Panel panel = {
        .from = from + column * job->key_size,
        .to = memory_of(job, job->to[span], head) + column * job->key_size,
        .query = query,
        .key = query + keys,
        .value = mixed + 2 * keys + head * size + column,
        .beta = mixed + job->channels + head,
        .y = y + column,
        .ahead = end < size ? from + end * job->key_size : memory_of(job, job->from[next / heads], next % heads),
    };
    if (wide) take_span(PANEL_VECTORS, job, panel, tokens);
    else take_span(1, job, panel, tokens);
  }

  const float *gate = job->projected + first * job->projected_width + job->channels + head * size;
  for (size_t token = 0; token < tokens; token++, y += heads * size, gate += job->projected_width) {
    normalize(y, y, job->gain, size, job->epsilon);
    for (size_t at = 0; at < size; at += LANES) store(y + at, load(y + at) * silu(load(gate + at)));
  }
  keep_history(job, span, head, tokens);
}

// Inputs: the projections; the histories and the memories, which are written in place; each span's first token, and the
// count of all; the state that each span reads, and the one that it writes; [key heads, value heads, key size, value
// size, taps, epsilon], in which the sizes are multiples of 16; the convolution's weights as [channel][tap]; A_log;
// dt_bias; the norm's gain.
EXPORT Status gated_delta(const Kernel *kernel, void *context) {
  Input from = input(kernel, context, 4);
  const float *settings = input(kernel, context, 6).data, *weights = input(kernel, context, 7).data;
  Delta job = {
      .projected = input(kernel, context, 0).data,
      .histories = input(kernel, context, 1).data,
      .memories = input(kernel, context, 2).data,
      .bounds = input(kernel, context, 3).data,
      .from = from.data,
      .to = input(kernel, context, 5).data,
      .spans = from.length,
      .key_heads = (size_t)settings[0],
      .value_heads = (size_t)settings[1],
      .key_size = (size_t)settings[2],
      .value_size = (size_t)settings[3],
      .taps = (size_t)settings[4],
      .epsilon = settings[5],
      .log_rates = input(kernel, context, 8).data,
      .step_biases = input(kernel, context, 9).data,
      .gain = input(kernel, context, 10).data,
  };
  size_t tokens = (size_t)job.bounds[job.spans], values = job.value_heads * job.value_size;
  job.channels = 2 * job.key_heads * job.key_size + values;
  job.projected_width = job.channels + values + 2 * job.value_heads;
  job.mixed_width = job.channels + pieces(2 * job.value_heads, LINE) * LINE;
  Status error = output(kernel, context, 0, tokens, values, &job.y);
  if (!error) error = output(kernel, context, 1, tokens + job.taps, job.mixed_width, &job.mixed);
  if (error) return error;

  job.weights = job.mixed + tokens * job.mixed_width;
  for (size_t tap = 0; tap < job.taps; tap++) {
    for (size_t at = 0; at < job.channels; at++) job.weights[tap * job.channels + at] = weights[at * job.taps + tap];
  }
  error = kernel->parallel(context, mix_token, tokens, kernel->threads, &job);
  return error ? error : kernel->parallel(context, run_head, job.spans * job.value_heads, 0, &job);
}
