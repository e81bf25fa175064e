/** Stands in for the commands `vllm` and `sglang`: a mock engine with a child process, as the real ones have. */
import { spawn } from 'node:child_process';
import { appendFileSync } from 'node:fs';
import { mockEngine } from './mock-engine.js';

const [engine, ...args] = process.argv.slice(2);
const last = (flag) => args[args.lastIndexOf(flag) + 1];
if (args.includes('--unknown-flag')) {
  console.error('error: unrecognized arguments: --unknown-flag');
  process.exit(2);
}
const child = spawn('sleep', ['600'], { stdio: 'ignore' });
const { env, pid } = process;
appendFileSync(env.ENGINE_STARTS, `${JSON.stringify({ args, env, pids: [pid, child.pid] })}\n`);
const folder = engine === 'vllm' ? args[1] : last('--model-path');
const keys = { apiKey: env.VLLM_API_KEY, adminKey: env.SGLANG_ADMIN_API_KEY };
await mockEngine({ teardown() {} }, engine, folder, { ...keys, port: Number(last('--port')) });
