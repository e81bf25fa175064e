// Runs the operators without onnxruntime, on seeded inputs, and prints a digest and the sum of each result.
#include "kernel.h"
#include "matrix.h"
#include <stdio.h>
#include <stdlib.h>

size_t matrix_bytes(const Matrix *matrix);
typedef Status Operator(const Kernel *kernel, void *context);
Operator embed, linear, attention, gated_delta, route, experts;

typedef struct {
  Input inputs[13], outputs[2];
} Call;

static void *allocate(size_t bytes) {
  static char memory[1 << 25] __attribute__((aligned(64)));
  static size_t used;
  used += pieces(bytes, 64) * 64;
  if (used > sizeof memory) abort();
  return memory + used - pieces(bytes, 64) * 64;
}

static Status get_input(void *call, size_t index, void **value) {
  Input *found = &((Call *)call)->inputs[index];
  *value = found->data ? found : NULL;
  return NULL;
}

static Status get_output(void *call, size_t index, const int64_t *shape, size_t rank, void **value) {
  size_t length = (size_t)(shape[0] * shape[rank - 1]);
  *value = &((Call *)call)->outputs[index];
  *(Input *)*value = (Input){allocate(4 * length), length};
  return NULL;
}

static Status get_data(void *value, void **data) {
  *data = ((Input *)value)->data;
  return NULL;
}

static Status get_bytes(void *value, size_t *bytes) {
  *bytes = 4 * ((Input *)value)->length;
  return NULL;
}

static Status in_turn(void *call, void (*task)(void *, size_t), size_t tasks, size_t batches, void *job) {
  (void)call, (void)batches;
  for (size_t index = 0; index < tasks; index++) task(job, index);
  return NULL;
}

static uint32_t next(void) {
  static uint32_t state = 1;
  state = state * 1664525 + 1013904223;
  return state >> 8;
}

static Input noise(size_t length) {
  float *values = allocate(4 * length);
  for (size_t at = 0; at < length; at++) values[at] = (float)next() / 0x1p23f - 1;
  return (Input){values, length};
}

static Input random_stack(Type type, uint32_t members, uint32_t outputs, uint32_t inputs, bool gated) {
  Matrix header = {.type = type, .outputs = outputs, .inputs = inputs, .gated = gated, .members = members};
  Matrix *matrix = memcpy(allocate(matrix_bytes(&header)), &header, sizeof header);
  size_t rows = (size_t)members * outputs * (gated ? 2 : 1);
  void *values = noise(rows * inputs).data;
  // Both kinds of 16-bit weights stay below 1, and float16's include subnormals.
  for (size_t at = 0; at < rows * inputs && (type == FLOAT16 || type == BFLOAT16); at++) {
    ((uint16_t *)values)[at] = (uint16_t)(type == FLOAT16 ? next() & 0xb7ff : (next() & 0x81ff) | 0x3c00);
  }
  pack_rows(matrix, 0, rows, type == INT8 ? FLOAT32 : type, values);
  return (Input){matrix, 0};
}

static Input random_matrix(Type type, uint32_t outputs, uint32_t inputs, bool gated) {
  return random_stack(type, 1, outputs, inputs, gated);
}

static void run(Operator *compute, Call *call) {
  compute(&(Kernel){get_input, get_output, get_data, get_bytes, in_turn, 2}, call);
  uint32_t digest = 0;
  double sum = 0;
  for (size_t at = 0; at < call->outputs[0].length; at++) {
    uint32_t bits;
    memcpy(&bits, (float *)call->outputs[0].data + at, sizeof bits);
    digest = (digest ^ bits) * 16777619;
    sum += ((float *)call->outputs[0].data)[at];
  }
  printf("%08x %a\n", digest, sum);
}

// So many tokens that an expert has several bands. Every other one has an adapter.
static void run_mixture(Type type, bool normalized) {
  enum { TOKENS = 170, EXPERTS = 5, WIDTH = 40, INNER = 19, RANK = 3 };
  Call routing = {.inputs = {noise((size_t)TOKENS * EXPERTS), {(int32_t[]){EXPERTS, 3, normalized}, 3}}};
  run(route, &routing);
  Call call = {0};
  call.inputs[0] = noise((size_t)TOKENS * WIDTH);
  call.inputs[1] = random_stack(type, EXPERTS, INNER, WIDTH, true);
  call.inputs[2] = random_stack(type, EXPERTS, WIDTH, INNER, false);
  call.inputs[3] = routing.outputs[0];
  call.inputs[4] = routing.outputs[1];
  call.inputs[5] = (Input){(float[]){1e-5f, 0.22f}, 2};
  call.inputs[6] = noise(WIDTH);
  for (int index = 7; index <= 9; index++) call.inputs[index] = noise((size_t)TOKENS * WIDTH);
  int32_t slots[TOKENS];
  for (int token = 0; token < TOKENS; token++) slots[token] = token % 2;
  void *adapters[2][2] = {0};
  adapters[1][0] = random_stack(type == INT8 ? INT8 : FLOAT32, EXPERTS, RANK, WIDTH, false).data;
  adapters[1][1] = random_stack(FLOAT32, EXPERTS, INNER, RANK, true).data;
  call.inputs[10] = (Input){slots, TOKENS};
  call.inputs[11] = (Input){adapters, 0};
  run(experts, &call);
}

// A prefill in place, beside two spans that read one snapshot. A state's layout is its build's own, so all start at
// zero.
static void run_gated_delta(void) {
  enum { KEY_HEADS = 3, HEADS = 18, KEY_SIZE = 32, SIZE = 80, TAPS = 4, TOKENS = 12, STATES = 4 };
  size_t values = (size_t)HEADS * SIZE, channels = (size_t)2 * KEY_HEADS * KEY_SIZE + values;
  Call call = {.inputs = {
                   noise(TOKENS * (channels + values + (size_t)2 * HEADS)),
                   {allocate(sizeof(float) * STATES * (TAPS - 1) * channels), 0},
                   {allocate(sizeof(float) * STATES * KEY_SIZE * values), 0},
                   {(int32_t[]){0, 9, 10, TOKENS}, 4},
                   {(int32_t[]){0, 1, 1}, 3},
                   {(int32_t[]){0, 2, 3}, 3},
                   {(float[]){KEY_HEADS, HEADS, KEY_SIZE, SIZE, TAPS, 1e-6f}, 6},
               }};
  size_t lengths[] = {channels * TAPS, HEADS, HEADS, SIZE};
  for (size_t at = 0; at < 4; at++) call.inputs[7 + at] = noise(lengths[at]);
  run(gated_delta, &call);
  call.inputs[4].data = call.inputs[5].data;
  run(gated_delta, &call);
}

int main(void) {
  enum { INPUTS = 75, OUTPUTS = 45 };
  for (Type type = FLOAT32; type <= INT8; type++) {
    for (size_t rows = 1; rows <= 13; rows++) {
      Call plain = {.inputs = {noise(rows * INPUTS),
                               random_matrix(type, OUTPUTS, INPUTS, false),
                               {(float[]){0, 0.7f, 0, 1e-5f}, 4}}};
      plain.inputs[5] = noise(rows * OUTPUTS);
      run(linear, &plain);
      plain.inputs[8] = noise(OUTPUTS);
      run(linear, &plain);
      float settings[] = {1e-5f, 1, (float)(rows % 2), 0};
      Call gated = {.inputs = {noise(rows * INPUTS), random_matrix(type, OUTPUTS, INPUTS, true), {settings, 4}}};
      gated.inputs[3] = noise(INPUTS);
      gated.inputs[4] = noise((size_t)2 * OUTPUTS);
      run(linear, &gated);
      // The rows take turns among no adapter, and two of ranks 3 and 37.
      void *adapters[3][2] = {0};
      for (uint32_t slot = 1, rank = 3; slot < 3; slot++, rank += 34) {
        adapters[slot][0] = random_matrix(type == INT8 ? INT8 : FLOAT32, rank, INPUTS, false).data;
        adapters[slot][1] = random_matrix(FLOAT32, OUTPUTS, rank, true).data;
      }
      gated.inputs[6] = (Input){(int32_t[]){1, 0, 2, 2, 1, 0, 0, 2, 1, 1, 2, 0, 1}, rows};
      gated.inputs[7] = (Input){adapters, 0};
      run(linear, &gated);
    }
    run_mixture(type, type % 2);
    if (type == INT8) continue;
    run(embed, &(Call){.inputs = {{(int32_t[]){44, 0, 17}, 3}, random_matrix(type, OUTPUTS, INPUTS, false)}});
  }

  // A prefill runs beside two decodes that share a block.
  float settings[][8] = {{6, 2, 64, 0, 1e-6f, 0, 64}, {7, 1, 16, 70, 1e-6f, 0.1f, 16}, {2, 2, 80, 3, 1e-6f, 0, 20, 1}};
  for (size_t index = 0; index < 3; index++) {
    size_t heads = (size_t)settings[index][0], kv_heads = (size_t)settings[index][1], size = (size_t)settings[index][2];
    Call call = {0};
    call.inputs[0] = noise(72 * (2 * heads + 2 * kv_heads) * size);
    for (int cache = 1; cache <= 2; cache++) call.inputs[cache] = noise(kv_heads * size * 64 * 5);
    call.inputs[3] = (Input){(int32_t[]){0, 70, 71, 72}, 4};
    call.inputs[4] = (Input){(int32_t[]){30, 100, 64}, 3};
    call.inputs[5] = (Input){(int32_t[]){4, 0, 1, 3, 1, 2}, 6};
    call.inputs[6] = (Input){settings[index], 8};
    for (int table = 7; table <= 8; table++) call.inputs[table] = noise(64 * size);
    for (int gain = 9; gain <= 10 && index > 0; gain++) call.inputs[gain] = noise(size);
    run(attention, &call);
  }
  run_gated_delta();
}
