/** The server under test, and the comparison that the interop tests share. */
import OpenAI from 'openai';
import { startServe } from '../support/processes.js';

export const SMOLLM2 = 'HuggingFaceTB/SmolLM2-135M-Instruct';

/** Serves a model in float32 until the test `t` ends. `client` is the official JavaScript client. */
export async function serve(t, model, ...flags) {
  const { url, stop } = await startServe(['--model', model, '--device', 'cpu', '--threads', 1, ...flags]);
  t.teardown(() => stop());
  return { url, client: new OpenAI({ baseURL: `${url}/v1`, apiKey: 'none', maxRetries: 0 }) };
}

/** Asserts that two lists of logprobs have the same length and differ nowhere by 1e-4. */
export function sameLogprobs(t, found, wanted, message) {
  const numbers = wanted.length > 0 && found.length === wanted.length && [...found, ...wanted].every(Number.isFinite);
  const gap = numbers ? Math.max(...found.map((value, i) => Math.abs(value - wanted[i]))) : Number.NaN;
  t.ok(gap < 1e-4, `${message} (largest gap ${gap.toExponential(1)})`, { found, wanted });
}
