import { readFileSync } from 'node:fs';
import { isIP } from 'node:net';
import type { ConnectionOptions } from 'node:tls';
import type { RedisOptions } from 'ioredis';

export interface RedisAddressOptions {
  /** With Sentinel, the URL's host is the name of the master. */
  redis?: string;
  redisPassword?: string;
  /** A PEM file. */
  redisCa?: string;
  redisSentinel?: string[];
  redisSentinelPassword?: string;
}

/** Turns the flags into ioredis's options, or undefined if they name no Redis. No error repeats a password. */
export function redisAddress(options: RedisAddressOptions): RedisOptions | undefined {
  const { redis, redisCa, redisSentinel = [] } = options;
  if (!redis?.trim()) {
    if (redisSentinel.length > 0) throw new Error('--redis-sentinel needs --redis redis://MASTER_NAME.');
    return undefined;
  }
  const { host, port = 6379, secure, ...login } = parseUrl('--redis', redis);
  if (redisCa && !secure) throw new Error('--redis-ca needs a rediss:// URL.');
  login.password = options.redisPassword || login.password;
  const tls = secure ? trusting(redisCa) : undefined;

  if (redisSentinel.length === 0) {
    return { ...login, host, port, tls: tls && Object.assign(tls, { servername: isIP(host) ? undefined : host }) };
  }
  return {
    ...login,
    name: host,
    sentinels: redisSentinel.map((address) => {
      const { host, port = 26379 } = parseUrl('--redis-sentinel', address);
      return { host, port };
    }),
    sentinelPassword: options.redisSentinelPassword,
    tls,
    sentinelTLS: tls,
    enableTLSForSentinelMode: secure,
  };
}

/** ioredis reads `ca` for each connection, so a renewed file needs no restart. */
function trusting(file: string | undefined): ConnectionOptions {
  if (!file) return {};
  let ca = readFileSync(file);
  return {
    get ca() {
      try {
        ca = readFileSync(file);
      } catch {
        // It is being replaced.
      }
      return ca;
    },
  };
}

function parseUrl(flag: string, text: string) {
  const malformed = new Error(
    `${flag} must look like redis[s]://[USER:PASSWORD@]HOST[:PORT][/DATABASE]. ` +
      'Percent-encode the password, or give it by --redis-password.',
  );
  try {
    const url = new URL(text.includes('://') ? text : `redis://${text.trim()}`);
    const rest = url.pathname + url.search + url.hash;
    if (!/^rediss?:$/.test(url.protocol) || !url.hostname || !/^(\/\d*)?$/.test(rest)) throw malformed;
    return {
      secure: url.protocol === 'rediss:',
      host: url.hostname.replace(/^\[|\]$/g, ''),
      port: url.port ? Number(url.port) : undefined,
      username: decodeURIComponent(url.username),
      password: decodeURIComponent(url.password),
      db: Number(rest.slice(1)),
    };
  } catch {
    throw malformed;
  }
}
