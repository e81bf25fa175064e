// The sampler's pass over whole rows of logits. As onnxruntime's operators it is five passes, each through memory.
#include "kernel.h"
#include "vector.h"

typedef struct {
  const float *logits, *coldness, *thresholds;
  size_t groups, width;
  float *peaks, *masses;
} Weighing;

// As `load_some`, but the other lanes are never drawn.
INLINE floats load_logits(const float *from, size_t count) {
  floats x = load_some(from, count);
  for (size_t lane = count; lane < LANES; lane++) x[lane] = -__builtin_inff();
  return x;
}

static void weigh_row(void *context, size_t row) {
  const Weighing *job = context;
  size_t width = job->width, first = row * job->groups;
  float peak = -__builtin_inff(), coldness = job->coldness[row];
  float threshold = job->thresholds ? job->thresholds[row] : -__builtin_inff();
  for (size_t group = first; group < first + job->groups; group++) {
    const float *logits = job->logits + group * width;
    floats peaks = splat(-__builtin_inff());
    for (size_t at = 0; at < width; at += LANES) peaks = larger(load_logits(logits + at, width - at), peaks);
    job->peaks[group] = largest_lane(peaks);
    peak = job->peaks[group] > peak ? job->peaks[group] : peak;
  }
  for (size_t group = first; group < first + job->groups; group++) {
    floats sums[SUM_VECTORS] = {{0}};
    for (size_t start = 0; start < width; start += SUM_LANES) {
      UNROLL for (size_t part = 0; part < SUM_VECTORS; part++) {
        size_t at = start + part * LANES;
        if (at >= width) continue;
        floats x = load_logits(job->logits + group * width + at, width - at);
        floats exponent = (x - peak) * coldness * (float)LOG2_E;
        sums[part] += choose((exponent < -64) | (x < threshold), splat(0), power_of_two(exponent));
      }
    }
    job->masses[group] = total(sums);
  }
}

// Inputs: the logits, in whole groups; each row's coldness; [groups, their width]; optionally each row's least logit.
// Outputs: each group's best logit, and its sum of exp((logit - the row's best) × coldness).
EXPORT Status masses(const Kernel *kernel, void *context) {
  Input coldness = input(kernel, context, 1);
  const int32_t *sizes = input(kernel, context, 2).data;
  Weighing job = {
      .logits = input(kernel, context, 0).data,
      .coldness = coldness.data,
      .groups = (size_t)sizes[0],
      .width = (size_t)sizes[1],
      .thresholds = optional(kernel, context, 3),
  };
  Status error = output(kernel, context, 0, coldness.length, job.groups, &job.peaks);
  if (!error) error = output(kernel, context, 1, coldness.length, job.groups, &job.masses);
  return error || coldness.length == 0 ? error : kernel->parallel(context, weigh_row, coldness.length, 0, &job);
}
