// `tokenwire gateway`.

import { once } from 'node:events';
import { existsSync, statSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { InvalidArgumentError, type Option } from 'commander';
import type { Logger } from 'pino';
import { toolFormats } from '../gateway/conversations/assistant/tool-formats.js';
import type { Gateway } from '../gateway/gateway.js';
import { type GatewayOptions, gatewayDefaults } from '../gateway/gateway-options.js';
import type { StoreOptions } from '../gateway/resources/store/open-store.js';
import { redisAddress } from '../gateway/resources/store/redis-address.js';
import { ChatTemplate } from '../gateway/resources/text/chat-template.js';
import { formatChoices, reasoningFormats } from '../gateway/resources/text/reasoning-formats.js';
import { routesFormats } from '../gateway/routes/formats/replay-data.js';
import { spellings } from '../gateway/routes/formats/token-fields.js';
import { MOST_ALTERNATIVES } from '../proto/contract.js';
import { accessFlags } from './access-flags.js';
import { flag, integer, listFlag, positiveSeconds, seconds, switchFlag } from './flags.js';
import { fleetFlags } from './fleet-flags.js';
import { intakeFlags } from './intake-flags.js';
import { createLogger, type LogOptions } from './logging.js';
import { poolFlags } from './pool-flags.js';
import { replayFlags } from './replay-flags.js';
import { storeFlags } from './store-flags.js';
import { temporaryCheckpointDir } from './temporary-folder.js';
import { readText } from './text-file.js';

export interface GatewayCommandOptions extends GatewayOptions, LogOptions {
  drainDelay: number;
  drainTimeout: number;
}

const toolTemplate = fileURLToPath(new URL('../gateway/resources/text/tools.jinja', import.meta.url));

/**
 * A file, `tools` if no file has that name, or the template itself. Python reads any line ending as a newline, so the
 * prompt is the same here.
 */
function chatTemplate(text: string): string {
  if (text === 'tools' && !statSync(text, { throwIfNoEntry: false })?.isFile()) text = toolTemplate;
  const inline = !existsSync(text) && /\{[{%]/.test(text);
  try {
    const source = (inline ? text : readText(text)).replace(/\r\n?/g, '\n');
    ChatTemplate.check(source);
    return source;
  } catch (error) {
    throw new InvalidArgumentError((error as Error).message);
  }
}

function spellingList(text: string): string[] {
  const names = text.split(',').map((name) => name.trim());
  if (names.every((name) => spellings.some((spelling) => spelling === name))) return names;
  throw new InvalidArgumentError(`Expected some of ${spellings.join(', ')}.`);
}

/** All but the flags that `serve` treats in its own way. */
export const gatewayFlags: Option[] = [
  listFlag(
    '--served-model-name',
    'name',
    'the names that requests may give as `model` (default: as the worker has it)',
  ),
  flag(
    '--chat-template <file>',
    "a Jinja chat template to use in place of the model's, or `tools` for ChatML with tool calls",
  ).argParser(chatTemplate),
  flag(
    '--generation-config <source>',
    "whether the model's generation_config.json gives sampling defaults to all requests or to none (default: to all but rollouts)",
  ).choices(['auto', 'none']),
  flag('--max-logprobs <count>', 'the most alternatives that may come with a logprob; -1 is the highest')
    .argParser((text) => (text === '-1' ? MOST_ALTERNATIVES : integer(0, MOST_ALTERNATIVES)(text)))
    .default(gatewayDefaults.maxLogprobs),
  flag('--tool-call-parser <format>', 'how the model writes tool calls; auto asks the chat template')
    .choices(formatChoices(toolFormats))
    .default(gatewayDefaults.toolCallParser),
  flag('--reasoning-parser <format>', 'how the model marks its reasoning; auto asks the chat template')
    .choices(formatChoices(reasoningFormats))
    .default(gatewayDefaults.reasoningParser),
  flag('--token-id-fields <spellings>', 'which spellings of the token ID fields to send, separated by commas')
    .argParser(spellingList)
    .default(gatewayDefaults.tokenIdFields, spellings.join(',')),
  ...replayFlags,
  flag(
    '--routed-experts-format <format>',
    "how /inference/v1/generate spells routed experts: as vLLM's, or as prime-rl's",
  )
    .choices(routesFormats)
    .default(gatewayDefaults.routedExpertsFormat),
  switchFlag('--incremental-streaming-output', 'make /generate stream deltas, not all so far'),
  flag('--read-timeout <seconds>', 'close a reply that its client has stopped reading')
    .argParser(positiveSeconds)
    .default(gatewayDefaults.readTimeout),
  flag('--keep-alive-timeout <seconds>', "close an idle connection; keep it above the load balancer's")
    .argParser(positiveSeconds)
    .default(gatewayDefaults.keepAliveTimeout),
  flag('--drain-delay <seconds>', 'how long new requests are still taken after SIGTERM').argParser(seconds).default(0),
  ...intakeFlags,
  ...poolFlags,
  ...fleetFlags,
  ...storeFlags,
  ...accessFlags,
];

export const workerAddressFlag = listFlag(
  '--worker',
  'address',
  'HOST:PORT, or dns:NAME:PORT for all addresses of a name; after MODEL=, for another model than the first',
);

/** Redis outlives this process, and must not name weights that have gone with it. */
export const defaultCheckpointDir = (options: StoreOptions) =>
  redisAddress(options) ? undefined : temporaryCheckpointDir();

/** Starts listening. On a signal it drains, then runs `afterDrain` and ends the process. */
export async function listen(
  options: GatewayCommandOptions,
  logger: Logger,
  afterDrain?: () => Promise<void>,
): Promise<Gateway> {
  const { startGateway } = await import('../gateway/gateway.js');
  const gateway = await startGateway(options, logger);
  let stopping: 'gently' | 'now' | undefined;
  const stop = async (how: typeof stopping, delay: number, timeout: number) => {
    if (stopping === how || stopping === 'now') return;
    stopping = how;
    logger.info('gateway draining');
    await gateway.close({ delay, timeout });
    await afterDrain?.();
    process.exit(0);
  };
  process.on('SIGTERM', () => stop('gently', options.drainDelay, options.drainTimeout));
  // Ctrl-C does not wait for running requests.
  process.on('SIGINT', () => stop('now', 0, 0));
  return gateway;
}

export async function runGateway(options: GatewayCommandOptions): Promise<void> {
  if (options.worker.length === 0) throw new Error('Name at least one worker with --worker, or use `tokenwire serve`.');
  options.checkpointDir ||= defaultCheckpointDir(options);
  const logger = createLogger('gateway', options);
  const { port, pool, models, modelLoaded } = await listen(options, logger);
  logger.info({ host: options.host, port, page: '/ui' }, 'gateway ready');
  await modelLoaded;
  // With several models, a restart would hand one's name to the strangers, and cut the others' requests.
  if (models.all.length > 1) return;
  await once(pool.roster, 'outdated');
  throw new Error('The workers now serve another model. Start the gateway again to follow them.');
}
