#!/usr/bin/env node
import { Command, type Option } from 'commander';
import { version } from '../gateway/ground/version.js';
import { auditCommand } from './audit/command.js';
import { doctorFlags, runDoctor } from './doctor.js';
import { flag, integer } from './flags.js';
import { gatewayFlags, runGateway, workerAddressFlag } from './gateway.js';
import { exitWithError, logLevelFlag } from './logging.js';
import { serveArguments } from './pasted/serve-arguments.js';
import { runServe, serveFlags } from './serve.js';
import { runWorker } from './worker.js';
import { poolNameFlag, workerFlags } from './worker-flags.js';

const program = new Command('tokenwire')
  .description('An OpenAI-compatible rollout server with exact token IDs')
  .version(version);

/** A flag that both the worker and the gateway take is declared once under `serve`. */
function command<Options>(
  name: string,
  summary: string,
  flags: Option[],
  run: (options: Options) => Promise<void>,
): Command {
  const added = program.command(name).description(summary).action(run);
  for (const option of new Map(flags.map((option) => [option.name(), option])).values()) added.addOption(option);
  return added;
}

const listening = (port: number) => [
  flag('--host <address>', 'the address to listen on').default('127.0.0.1'),
  flag('--port <port>', 'the port to listen on; 0 takes a free one').argParser(integer(0, 65_535)).default(port),
  logLevelFlag,
];
const drainFlags = workerFlags.filter((option) => option.name() === 'drain-timeout');

const serve = command(
  'serve',
  'Run a gateway and its workers',
  [...listening(8000), ...serveFlags, ...workerFlags, ...gatewayFlags],
  runServe,
)
  .usage('[model] [options]')
  .addHelpText('after', "\nThe flags of vLLM's and SGLang's servers are understood too: see docs/running.md.");
command('worker', 'Run one worker', [...listening(50_051), poolNameFlag, ...workerFlags], runWorker);
command(
  'gateway',
  'Run one gateway',
  [...listening(8000), workerAddressFlag, ...gatewayFlags, ...drainFlags],
  runGateway,
);
command('doctor', 'Check the libraries and the device', doctorFlags, runDoctor);
program.addCommand(auditCommand);

async function main(words: string[]): Promise<void> {
  const args = words[0] === 'serve' ? ['serve', ...serveArguments(serve, words.slice(1))] : words;
  await program.parseAsync(args, { from: 'user' });
}

await main(process.argv.slice(2)).catch(exitWithError);
