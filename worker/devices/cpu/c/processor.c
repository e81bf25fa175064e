// Built on its own, for any processor: says which of the builds in build.ts this one can run.
__attribute__((visibility("default"))) const char *best_build(void) {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "portable";
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq")) return "avx2";
  return __builtin_cpu_supports("avx512vnni") ? "avx512-vnni" : "avx512";
#elif defined(__aarch64__)
  return "neon";
#else
  return "portable";
#endif
}
