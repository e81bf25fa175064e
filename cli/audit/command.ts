// `tokenwire audit`

import { statSync } from 'node:fs';
import { Command, InvalidArgumentError } from 'commander';
import { flag, integer, switchFlag } from '../flags.js';
import { readText } from '../text-file.js';
import { type AuditSettings, audit } from './audit.js';
import { GatewayClient, GatewayError } from './gateway-client.js';
import { reportText } from './report-text.js';
import { recordedSession } from './trajectories.js';

interface AuditOptions extends AuditSettings {
  url: string;
  apiKey?: string;
  adminKey?: string;
  json?: boolean;
}

function tolerance(text: string): number {
  if (text.trim() && Number.isFinite(Number(text)) && Number(text) >= 0) return Number(text);
  throw new InvalidArgumentError('Expected a number of at least 0.');
}

/** 2 is for an audit that could not be done. */
const exitCodes = { passed: 0, failed: 1, incomplete: 3 };

export const auditCommand = new Command('audit')
  .description("score a session's turns again, and compare them with the record")
  .argument('<session|file>', 'a session ID, or a file saved from /sessions/ID/trajectories')
  .addOption(flag('--url <url>', "the gateway's address").default('http://127.0.0.1:8000'))
  .addOption(flag('--api-key <key>', 'a key that the gateway accepts, which is enough for a file'))
  .addOption(flag('--admin-key <key>', "the gateway's admin key, which reading a session needs"))
  .addOption(flag('--tolerance <gap>', 'the largest logprob gap that passes').argParser(tolerance).default(1e-3))
  .addOption(
    flag('--max-differing <share>', "the share of a turn's positions whose sampling masks or routed experts may differ")
      .argParser(tolerance)
      .default(0),
  )
  .addOption(flag('--concurrency <turns>', 'how many turns to score at once').argParser(integer(1, 1024)).default(16))
  .addOption(switchFlag('--allow-unchecked', 'pass even if only some tokens could be checked'))
  .addOption(switchFlag('--json', 'print the report as JSON'))
  .exitOverride((exit) => process.exit(exit.exitCode === 0 ? 0 : 2))
  .action(async (source: string, options: AuditOptions, command: Command) => {
    try {
      // The variable may hold a gateway's whole list of keys.
      const gateway = new GatewayClient(options.url, options.adminKey || options.apiKey?.split(',')[0]?.trim());
      const exported = await readExport(source, gateway);
      const report = await audit(recordedSession(exported), gateway, options);
      console.log(options.json ? JSON.stringify(report, null, 2) : reportText(report));
      process.exitCode = exitCodes[report.outcome];
    } catch (error) {
      command.error(`error: ${(error as Error).message}`);
    }
  });

async function readExport(source: string, gateway: GatewayClient): Promise<unknown> {
  if (statSync(source, { throwIfNoEntry: false })?.isDirectory() === false) {
    const text = readText(source);
    try {
      return JSON.parse(text);
    } catch (error) {
      throw new Error(`${source} is not JSON: ${(error as Error).message}`);
    }
  }
  return gateway.exportSession(source).catch((error) => {
    const unknown = error instanceof GatewayError && (error.status === 404 || error.status === 400);
    throw unknown ? new Error(`${source} is neither a file nor a session of this gateway.`) : error;
  });
}
