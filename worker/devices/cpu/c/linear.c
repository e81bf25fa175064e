// The linear layer: cuts its rows into bands, and shares their panels among the threads.
#include "band.h"
#include "kernel.h"

INLINE size_t band_count(const Linear *layer) { return pieces(layer->rows, BAND_ROWS); }
INLINE size_t band_scratch(const Linear *layer) {
  return pieces(layer->rows, band_count(layer)) * scratch_width(layer);
}

// Bands are as even as they can be.
static Linear band_of(const Linear *layer, size_t band, float *scratch) {
  size_t first = band * layer->rows / band_count(layer);
  Linear job = *layer;
  job.rows = (band + 1) * layer->rows / band_count(layer) - first;
  job.x += first * layer->matrix->inputs;
  job.y += first * layer->matrix->outputs;
  if (job.residual) job.residual += first * layer->matrix->outputs;
  if (job.slots) job.slots += first;
  prepare(&job, scratch);
  return job;
}

// A task is a band times a panel. A share is one thread's run of tasks, from which others take once theirs are done.
typedef struct {
  size_t next, end;
} __attribute__((aligned(128))) Share;

typedef struct {
  const Linear *layer;
  float *scratch;
  Share *shares;
  size_t threads;
} Crew;

// Each thread packs the band for itself. That takes less than waiting for the others, and then reading their caches.
static void work(void *context, size_t thread) {
  const Crew *crew = context;
  size_t panels = panel_count(crew->layer->matrix), packed = SIZE_MAX;
  Linear job;
  for (size_t turn = 0; turn < crew->threads; turn++) {
    Share *share = &crew->shares[(thread + turn) % crew->threads];
    for (size_t task; (task = __atomic_fetch_add(&share->next, 1, __ATOMIC_RELAXED)) < share->end;) {
      if (task / panels != packed) {
        packed = task / panels;
        job = band_of(crew->layer, packed, crew->scratch + thread * band_scratch(crew->layer));
        for (size_t row = 0; row < job.rows; row++) pack_row(&job, row);
      }
      multiply_band(&job, task % panels);
    }
  }
}

static Status run_in_one_stage(const Kernel *kernel, void *context, const Linear *layer) {
  size_t tasks = band_count(layer) * panel_count(layer->matrix), threads = least(kernel->threads, tasks);
  Share shares[threads];
  for (size_t at = 0; at < threads; at++) shares[at] = (Share){at * tasks / threads, (at + 1) * tasks / threads};
  Crew crew = {.layer = layer, .shares = shares, .threads = threads};
  Status error = output(kernel, context, 1, threads, band_scratch(layer), &crew.scratch);
  return error ? error : kernel->parallel(context, work, threads, 0, &crew);
}

// An adapter's A x is too much work for each thread to repeat.
static Status run_with_adapters(const Kernel *kernel, void *context, const Linear *layer) {
  float *scratch = NULL;
  Status error = output(kernel, context, 1, 1, band_scratch(layer), &scratch);
  for (size_t band = 0; band < band_count(layer) && !error; band++) {
    Linear job = band_of(layer, band, scratch);
    error = kernel->parallel(context, pack_row, job.rows, kernel->threads, &job);
    if (!error) error = kernel->parallel(context, apply_a, adapter_tasks(&job), 0, &job);
    if (!error) error = kernel->parallel(context, multiply_band, panel_count(job.matrix), 0, &job);
  }
  return error;
}

// A norm of the output needs whole rows, so it and the residual come in a pass of their own.
typedef struct {
  float *y;
  const float *gain, *residual;
  size_t width;
  float epsilon;
} OutputNorm;

static void normalize_output(void *context, size_t row) {
  const OutputNorm *job = context;
  float *y = job->y + row * job->width;
  normalize(y, y, job->gain, job->width, job->epsilon);
  for (size_t at = 0; job->residual && at < job->width; at++) y[at] += job->residual[row * job->width + at];
}

// Inputs: x, the matrix, [the norm's epsilon, the scale, GELU, the output norm's epsilon]; then optionally the norm's
// gain, the bias, the residual, each row's slot, each slot's Adapter, and the output norm's gain.
EXPORT Status linear(const Kernel *kernel, void *context) {
  Input x = input(kernel, context, 0);
  const float *settings = input(kernel, context, 2).data;
  Linear job = {
      .x = x.data,
      .matrix = input(kernel, context, 1).data,
      .epsilon = settings[0],
      .scale = settings[1],
      .gelu = settings[2] > 0,
      .gain = optional(kernel, context, 3),
      .bias = optional(kernel, context, 4),
      .residual = optional(kernel, context, 5),
      .slots = optional(kernel, context, 6),
      .adapters = optional(kernel, context, 7),
  };
  job.rows = x.length / job.matrix->inputs;
  job.middle_chunks = rank_chunks(job.adapters, job.slots, job.rows);
  Status error = output(kernel, context, 0, job.rows, job.matrix->outputs, &job.y);
  if (error || job.rows == 0) return error ? error : output(kernel, context, 1, 0, 1, &job.packed);
  OutputNorm after = {job.y, optional(kernel, context, 8), job.residual, job.matrix->outputs, settings[3]};
  if (after.gain) job.residual = NULL;
  error = (job.middle_chunks ? run_with_adapters : run_in_one_stage)(kernel, context, &job);
  return error || !after.gain ? error : kernel->parallel(context, normalize_output, job.rows, kernel->threads, &after);
}
