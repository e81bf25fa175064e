import { type Logger, pino } from 'pino';
import { flag } from './flags.js';

export interface LogOptions {
  logLevel: string;
}

export const logLevelFlag = flag('--log-level <level>', 'the least level to log')
  .choices(['debug', 'info', 'warn', 'error', 'silent'])
  .default('info');

/** JSON lines on standard output. */
export function createLogger(name: string, options: LogOptions): Logger {
  return pino({ name, level: options.logLevel, formatters: { level: (level) => ({ level }) } });
}

/** Ends a command that cannot go on. The message is for the operator, so it has no stack. */
export function exitWithError(error: Error): never {
  console.error(`tokenwire: ${error.message}`);
  process.exit(1);
}
