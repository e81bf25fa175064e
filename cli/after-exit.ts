import { spawn } from 'node:child_process';

/**
 * Has a shell run `script`, with `argument` as its $0, once this process has ended. After SIGKILL no code of ours runs, but
 * the pipe to that shell closes. It is in no process group of ours.
 */
export function afterExit(script: string, argument: string): void {
  spawn('sh', ['-c', `read -r _; ${script}`, argument], { detached: true, stdio: ['pipe', 'ignore', 'ignore'] })
    .on('error', () => {})
    .unref();
}
