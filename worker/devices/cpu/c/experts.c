// A mixture of experts: which experts each token goes to, and the weighted sum of their gated MLPs.
//
// Tokens are grouped by expert, so an expert's weights are read once a step. Its products are band.c's, and a token's
// are added up best expert first, so a token's result does not depend on the other tokens.
#include "band.h"
#include "kernel.h"

typedef struct {
  const float *logits;
  size_t experts, per_token;
  bool normalized;
  int32_t *choices;
  float *weights;
} Routing;

INLINE float exponential(float x) { return power_of_two(splat(x * (float)LOG2_E))[0]; }

static void route_token(void *context, size_t token) {
  const Routing *job = context;
  size_t count = job->per_token;
  const float *logits = job->logits + token * job->experts;
  int32_t *choices = job->choices + token * count;
  // An expert passes only those with a smaller logit, so the lower index wins a tie.
  for (size_t expert = 0; expert < job->experts; expert++) {
    size_t place = least(expert, count);
    for (; place > 0 && logits[expert] > logits[choices[place - 1]]; place--) {
      if (place < count) choices[place] = choices[place - 1];
    }
    if (place < count) choices[place] = (int32_t)expert;
  }
  float *weights = job->weights + token * count, peak = logits[choices[0]], sum = 0;
  for (size_t at = 0; at < count; at++) weights[at] = exponential(logits[choices[at]] - peak);
  for (size_t at = 0; at < count && job->normalized; at++) sum += weights[at];
  for (size_t expert = 0; expert < job->experts && !job->normalized; expert++)
    sum += exponential(logits[expert] - peak);
  for (size_t at = 0; at < count; at++) weights[at] /= sum;
}

// Inputs: the router's logits; [experts, experts for a token, whether a token's weights add up to 1].
// Outputs: each token's experts, best first, and their weights.
EXPORT Status route(const Kernel *kernel, void *context) {
  Input logits = input(kernel, context, 0);
  const int32_t *settings = input(kernel, context, 1).data;
  Routing job = {
      .logits = logits.data,
      .experts = (size_t)settings[0],
      .per_token = (size_t)settings[1],
      .normalized = settings[2],
  };
  size_t tokens = logits.length / job.experts;
  Status error = output(kernel, context, 0, tokens, job.per_token, &job.choices);
  if (!error) error = output(kernel, context, 1, tokens, job.per_token, &job.weights);
  return error || tokens == 0 ? error : kernel->parallel(context, route_token, tokens, kernel->threads, &job);
}

// A token at one of its experts is a visit. Visits are sorted by expert, and a band is some of one expert's.
typedef struct {
  size_t expert, first, rows;
} Band;

// Lists the bands, and returns their number. Gives each visit its place in their order, and each place its token.
static size_t sort_visits(Input choices, size_t per_token, size_t experts, Band *bands, int32_t *places,
                          int32_t *tokens) {
  const int32_t *chosen = choices.data;
  size_t next[experts], count = 0;
  memset(next, 0, sizeof next);
  for (size_t visit = 0; visit < choices.length; visit++) next[chosen[visit]]++;
  for (size_t expert = 0, first = 0; expert < experts; expert++) {
    size_t rows = next[expert], parts = pieces(rows, BAND_ROWS);
    for (size_t part = 0; part < parts; part++) {
      bands[count++] = (Band){expert, first + part * rows / parts, (part + 1) * rows / parts - part * rows / parts};
    }
    next[expert] = first;
    first += rows;
  }
  for (size_t visit = 0; visit < choices.length; visit++) {
    places[visit] = (int32_t)next[chosen[visit]]++;
    tokens[places[visit]] = (int32_t)(visit / per_token);
  }
  return count;
}

static void prepare_band(void *context, size_t band) {
  Linear *job = (Linear *)context + band;
  for (size_t row = 0; row < job->rows; row++) pack_row(job, row);
  for (size_t task = 0; task < adapter_tasks(job); task++) apply_a(job, task);
}

static void multiply_bands(void *context, size_t task) {
  Linear *jobs = context;
  multiply_band(jobs + task / panel_count(jobs->matrix), task % panel_count(jobs->matrix));
}

// Runs `layer`, whose x and y are those of all places, as one job for each band.
static Status run_bands(const Kernel *kernel, void *context, const Linear *layer, const Band *bands, size_t count,
                        Linear *jobs, float *scratch) {
  const Matrix *matrix = layer->matrix;
  for (size_t index = 0; index < count; index++) {
    size_t first = bands[index].first;
    Linear *job = &jobs[index];
    *job = *layer;
    job->member = bands[index].expert;
    job->next = index + 1 < count ? panel_of(matrix, bands[index + 1].expert, 0) : NULL;
    job->rows = bands[index].rows;
    job->y += first * matrix->outputs;
    if (job->sources) job->sources += first;
    else job->x += first * matrix->inputs;
    if (job->slots) job->slots += first;
    prepare(job, scratch + first * scratch_width(layer));
  }
  Status error = kernel->parallel(context, prepare_band, count, 0, jobs);
  return error ? error : kernel->parallel(context, multiply_bands, count * panel_count(matrix), 0, jobs);
}

typedef struct {
  const float *results, *weights, *shared, *shared_gates, *residual;
  const int32_t *places;
  size_t width, per_token;
  float scale, *y;
} Mixture;

static void mix(void *context, size_t token) {
  const Mixture *job = context;
  size_t width = job->width, first = token * job->per_token;
  floats gate = sigmoid(splat(job->shared ? job->shared_gates[token] : 0));
  for (size_t column = 0; column < width; column += LANES) {
    size_t count = width - column, at = token * width + column;
    floats sum = {0};
    for (size_t visit = first; visit < first + job->per_token; visit++) {
      floats result = load_some(job->results + (size_t)job->places[visit] * width + column, count);
      sum = multiply_add(splat(job->weights[visit]), result, sum);
    }
    if (job->shared) sum = multiply_add(gate, load_some(job->shared + at, count), sum);
    sum *= job->scale;
    if (job->residual) sum += load_some(job->residual + at, count);
    store_some(job->y + at, sum, count);
  }
}

// y = residual + scale × (Σ weight × expert(norm(x)) + sigmoid(shared gate) × shared)
//
// Inputs: x; the stack of gated matrices; the stack of those after them; the choices; their weights; [the norm's
// epsilon, the scale]; then optionally the norm's gain, the residual, a shared expert's output and its gate, each row's
// slot, and each slot's Adapter for either stack.
EXPORT Status experts(const Kernel *kernel, void *context) {
  Input x = input(kernel, context, 0), choices = input(kernel, context, 3);
  const float *settings = input(kernel, context, 5).data;
  const int32_t *slots = optional(kernel, context, 10);
  Linear up = {
      .x = x.data,
      .matrix = input(kernel, context, 1).data,
      .epsilon = settings[0],
      .scale = 1,
      .gain = optional(kernel, context, 6),
      .adapters = optional(kernel, context, 11),
  };
  Linear down = {.matrix = input(kernel, context, 2).data, .scale = 1, .adapters = optional(kernel, context, 12)};
  Mixture mixture = {
      .weights = input(kernel, context, 4).data,
      .width = down.matrix->outputs,
      .scale = settings[1],
      .residual = optional(kernel, context, 7),
      .shared = optional(kernel, context, 8),
      .shared_gates = optional(kernel, context, 9),
  };
  size_t tokens = x.length / up.matrix->inputs, visits = choices.length;
  up.middle_chunks = rank_chunks(up.adapters, slots, tokens);
  down.middle_chunks = rank_chunks(down.adapters, slots, tokens);

  size_t packed = scratch_width(&up) > scratch_width(&down) ? scratch_width(&up) : scratch_width(&down);
  size_t most_bands = least(visits, up.matrix->members + visits / BAND_ROWS);
  size_t bytes = most_bands * (sizeof(Linear) + sizeof(Band));
  size_t length = pieces(visits * (packed + mixture.width + up.matrix->outputs + 3), 2) * 2;
  float *scratch = NULL;
  Status error = output(kernel, context, 0, tokens, mixture.width, &mixture.y);
  if (!error) error = output(kernel, context, 1, 1, length + bytes / 4, &scratch);
  if (error || tokens == 0) return error;

  mixture.results = down.y = scratch + visits * packed;
  down.x = up.y = down.y + visits * mixture.width;
  int32_t *places = (int32_t *)(up.y + visits * up.matrix->outputs), *sources = places + visits;
  int32_t *sorted_slots = sources + visits;
  Linear *jobs = (Linear *)(scratch + length);
  Band *bands = (Band *)(jobs + most_bands);
  mixture.per_token = visits / tokens;
  mixture.places = places;
  up.sources = sources;
  size_t count = sort_visits(choices, mixture.per_token, up.matrix->members, bands, places, sources);
  for (size_t place = 0; slots && place < visits; place++) sorted_slots[place] = slots[sources[place]];
  if (slots) up.slots = down.slots = sorted_slots;

  error = run_bands(kernel, context, &up, bands, count, jobs, scratch);
  if (!error) error = run_bands(kernel, context, &down, bands, count, jobs, scratch);
  return error ? error : kernel->parallel(context, mix, tokens, kernel->threads, &mixture);
}
