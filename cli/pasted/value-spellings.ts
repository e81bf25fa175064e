// How vLLM and SGLang write the values of flags that we have too. A value that our own flag takes stays as it is.

const among = (spellings: Record<string, string>) => (value: string) =>
  new Map(Object.entries(spellings)).get(value.toLowerCase()) ?? value;

/** Both read `32k` as 32,000. vLLM reads `32K` as 32,768, which SGLang writes `32Ki`. */
function count(value: string): string {
  const [, amount, prefix] = /^(\d+(?:\.\d+)?)([kKmM]|[KM]i)$/.exec(value) ?? [];
  if (!prefix) return value;
  return String(Math.floor(Number(amount) * (/^[km]/.test(prefix) ? 1000 : 1024) ** (/^k/i.test(prefix) ? 1 : 2)));
}

/** Undefined asks for our default. */
export const valueSpellings = new Map<string, (value: string) => string | undefined>([
  ['max-model-len', (value) => (/^(auto|-1)$/i.test(value) ? undefined : count(value))],
  ['max-queued-tokens', count],
  ['generation-config', among({ vllm: 'none' })],
  ['tool-call-parser', (value) => value.toLowerCase()],
  ['reasoning-parser', (value) => value.toLowerCase()],
  [
    'log-level',
    among({ trace: 'debug', debug: 'debug', info: 'info', warning: 'warn', error: 'error', critical: 'error' }),
  ],
]);
