import { InvalidArgumentError, type Option } from 'commander';
import { poolDefaults } from '../gateway/resources/pool/options.js';
import { flag, integer, positiveSeconds, seconds } from './flags.js';
import { pemFile } from './text-file.js';

/** A secret often ends in a newline, and a blank variable means no key. */
function headerKey(text: string): string {
  if (/^[ -~]*$/.test(text.trim())) return text.trim();
  throw new InvalidArgumentError('Expected printable ASCII.');
}

export const workerKeyFlag = flag('--worker-key <key>', 'the key that gateways show to workers').argParser(headerKey);

/** With `--worker`, their values are the pool's options. */
export const poolFlags: Option[] = [
  flag('--request-timeout <seconds>', 'end a request that takes longer, pauses aside; 0 is no limit')
    .argParser(seconds)
    .default(poolDefaults.requestTimeout),
  flag('--worker-wait <seconds>', 'how long a request waits while no worker is available')
    .argParser(seconds)
    .default(poolDefaults.workerWait),
  flag('--max-held-requests <count>', 'how many prompts may wait while no worker is available')
    .argParser(integer(0))
    .default(poolDefaults.maxHeldRequests),
  flag('--heartbeat-timeout <seconds>', 'how long a worker may be silent before its sequences move')
    .argParser(seconds)
    .default(poolDefaults.heartbeatTimeout),
  flag('--control-timeout <seconds>', 'how long a worker may take to load weights or to obey another control call')
    .argParser(positiveSeconds)
    .default(poolDefaults.controlTimeout),
  flag('--crash-retries <count>', 'how many worker crashes in a row a running request survives; 0 fails it at once')
    .argParser(integer(0))
    .default(poolDefaults.crashRetries),
  flag('--dns-interval <seconds>', 'how often a dns: worker name is looked up')
    .argParser(seconds)
    .default(poolDefaults.dnsInterval),
  workerKeyFlag,
  flag('--worker-tls-ca <file>', 'reach workers over TLS, and trust this certificate authority').argParser(pemFile),
  flag('--worker-tls-cert <file>', 'the client certificate to show to workers').argParser(pemFile),
  flag('--worker-tls-key <file>', "the client certificate's private key").argParser(pemFile),
  flag('--worker-tls-name <name>', "the name in the workers' certificates, if it is not their host or dns: name"),
];
