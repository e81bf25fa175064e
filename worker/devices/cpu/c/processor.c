// Built on its own, for any processor: says which of the builds in build.ts this one can run.
#include <stdbool.h>

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

// A process must ask Linux for the tiles. The answer holds for all its threads.
static bool gets_amx(void) {
  enum { AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  unsigned a, b, c, features;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &features) || !(features & AMX_BF16) || !(features & AMX_TILE)) return false;
  return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#elif defined(__x86_64__)
static bool gets_amx(void) { return false; }
#endif

__attribute__((visibility("default"))) const char *best_build(void) {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "portable";
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq")) return "avx2";
  if (!__builtin_cpu_supports("avx512vnni")) return "avx512";
  return gets_amx() ? "amx" : "avx512-vnni";
#elif defined(__aarch64__)
  return "neon";
#else
  return "portable";
#endif
}
