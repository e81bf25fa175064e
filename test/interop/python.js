/** Calls into the Python environments that run.js installs. Python only reports; the assertions are in the tests. */
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import { startProcess } from '../support/processes.js';

export const environmentFolder = (name) => fileURLToPath(new URL(`../../.cache/python/${name}`, import.meta.url));
export const TRL_FOLDER = environmentFolder('trl');

/** The path of a real chat template: `qwen2_5`, `qwen3` or `llama3_1`. */
export const templateFile = (name) => join(TRL_FOLDER, `trl/chat_templates/${name}.jinja`);

/** Python stays off the network, so it reads a Hub model from where Tokenwire has downloaded it. */
const OFFLINE = { HF_HUB_OFFLINE: '1', HF_DATASETS_OFFLINE: '1', OPENAI_AGENTS_DISABLE_TRACING: '1' };

/** uv installs no bytecode. Where an image forbids writing it, every process would compile torch and transformers anew. */
const CHEAP = { PYTHONDONTWRITEBYTECODE: '', OMP_NUM_THREADS: '1' };

/** Starts a Python process that ends with the test `t`. */
export function startPython(t, args, { environment = 'main', ...options } = {}) {
  const python = join(environmentFolder(environment), 'bin/python');
  const started = startProcess(python, args, { env: { ...OFFLINE, ...CHEAP }, ...options });
  t.teardown(() => started.stop());
  return started;
}

/** Loads python/NAME.py, and returns `call(functionName, keywordArguments)`, which resolves to the function's result. */
export function pythonModule(t, name, environment) {
  const script = fileURLToPath(new URL('python/answer_calls.py', import.meta.url));
  const { child, exited, output } = startPython(t, [script, name], { environment, stdio: Array(4).fill('pipe') });
  const replies = createInterface({ input: child.stdio[3] })[Symbol.asyncIterator]();
  return async (functionName, keywords) => {
    child.stdin.write(`${JSON.stringify([functionName, keywords])}\n`);
    const { value, done } = await replies.next();
    if (done) throw new Error(`${name}.py exited with ${await exited}:\n${output()}`);
    const { result, error } = JSON.parse(value);
    if (error) throw new Error(`${name}.${functionName} failed:\n${error}`);
    return result;
  };
}
