// Prints how many float32 operations a second all cores reach on multiply-adds that touch no memory.
#include "vector.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { CHAINS = 12, ROUNDS = 50000000, TRIES = 5 };

static void *spin(void *seed) {
  floats factor = splat(*(volatile float *)seed), sums[CHAINS];
  UNROLL for (int chain = 0; chain < CHAINS; chain++) sums[chain] = splat((float)chain);
  for (int round = 0; round < ROUNDS; round++) {
    UNROLL for (int chain = 0; chain < CHAINS; chain++) sums[chain] = multiply_add(factor, factor, sums[chain]);
  }
  UNROLL for (int chain = 1; chain < CHAINS; chain++) sums[0] += sums[chain];
  return largest_lane(sums[0]) < 0 ? seed : NULL;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

int main(int count, char **arguments) {
  long cores = count > 1 ? strtol(arguments[1], NULL, 10) : 1;
  pthread_t threads[cores];
  float seed = 0.001f;
  double best = 0;
  for (int try = 0; try < TRIES; try++) {
    double start = now();
    for (int core = 0; core < cores; core++) pthread_create(&threads[core], NULL, spin, &seed);
    for (int core = 0; core < cores; core++) pthread_join(threads[core], NULL);
    double rate = 2.0 * LANES * CHAINS * ROUNDS * (double)cores / (now() - start);
    best = rate > best ? rate : best;
  }
  printf("%.0f\n", best);
}
