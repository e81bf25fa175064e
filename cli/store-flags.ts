import type { Option } from 'commander';
import { STORE_DEFAULTS } from '../gateway/resources/store/limits.js';
import { flag, integer, listFlag } from './flags.js';
import { pemFile } from './text-file.js';

/** Their values are the StoreOptions. The URL has no parser here, because commander would print a bad one's password. */
export const storeFlags: Option[] = [
  flag('--redis <url>', 'the Redis that gateways share, as redis[s]://[USER:PASSWORD@]HOST[:PORT][/DATABASE]'),
  flag('--redis-password <password>', 'the password, in place of one in the URL'),
  flag('--redis-ca <file>', 'the PEM certificates to trust for a rediss:// URL').argParser(pemFile),
  listFlag('--redis-sentinel', 'host:port', "Sentinels to ask for the master that the URL's host names"),
  flag('--redis-sentinel-password <password>', "the Sentinels' own password"),
  flag('--redis-prefix <prefix>', 'what starts every key; give each pool that shares a Redis its own').default(
    STORE_DEFAULTS.redisPrefix,
  ),
  flag('--redis-timeout <seconds>', 'how long Redis may stay silent before calls fail')
    .argParser(integer(1, 3600))
    .default(STORE_DEFAULTS.redisTimeout),
  flag('--store-ttl <seconds>', 'how long a session or stored response lasts after its last write')
    .argParser(integer(1, 2_000_000))
    .default(STORE_DEFAULTS.storeTtl),
  flag('--store-record-mib <size>', 'the most that one session or stored response may hold')
    .argParser(integer(1))
    .default(STORE_DEFAULTS.storeRecordMib),
  flag('--store-total-mib <size>', 'the most that all may hold; only exported sessions are evicted')
    .argParser(integer(1))
    .default(STORE_DEFAULTS.storeTotalMib),
];
