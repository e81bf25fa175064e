import type { Command } from 'commander';
import { createLogger } from '../logging.js';
import { readLaunchLine } from './launch-line.js';

/** What `serve` should parse in place of these words. It sets the line's variables, which workers inherit. */
export function serveArguments(serve: Command, words: string[]): string[] {
  const { args, env, idle, differs } = readLaunchLine(words, serve.options);
  Object.assign(process.env, env);
  serve.hook('preAction', () => {
    const logger = createLogger('gateway', serve.opts());
    if (Object.keys(idle).length > 0) logger.info({ flags: idle }, 'these flags have no effect here');
    if (Object.keys(differs).length > 0) logger.warn({ flags: differs }, 'these flags are not followed');
  });
  return args;
}
