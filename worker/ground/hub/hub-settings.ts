import { existsSync, readFileSync } from 'node:fs';
import { homedir } from 'node:os';
import { join } from 'node:path';

export interface HubSettings {
  endpoint: string;
  token?: string;
  /** HF_HUB_DISABLE_IMPLICIT_TOKEN keeps any token back. */
  anonymous: boolean;
  cacheFolder: string;
  offline: boolean;
}

export const COMMIT = /^[0-9a-f]{40}$/;

/** Expands a leading `~`, which no shell has done for a path from a .env file or a container's definition. */
export function expandHome(path: string): string {
  return path.replace(/^~(?=$|[/\\])/, homedir);
}

const isOn = (value = '') => /^(1|on|yes|true)$/i.test(value);

/** Reads the variables that Python's huggingface_hub reads, with its precedence, so that both find the same files. */
export function readHubSettings(env: NodeJS.ProcessEnv): HubSettings {
  const home = expandHome(env.HF_HOME || join(env.XDG_CACHE_HOME || '~/.cache', 'huggingface'));
  const tokenFile = expandHome(env.HF_TOKEN_PATH || join(home, 'token'));
  const token =
    env.HF_TOKEN || env.HUGGING_FACE_HUB_TOKEN || (existsSync(tokenFile) ? readFileSync(tokenFile, 'utf8') : '');
  const anonymous = isOn(env.HF_HUB_DISABLE_IMPLICIT_TOKEN);
  return {
    endpoint: (env.HF_ENDPOINT || 'https://huggingface.co').replace(/\/+$/, ''),
    token: (!anonymous && token.trim()) || undefined,
    anonymous,
    cacheFolder: expandHome(env.HF_HUB_CACHE || env.HUGGINGFACE_HUB_CACHE || join(home, 'hub')),
    offline: isOn(env.HF_HUB_OFFLINE || env.TRANSFORMERS_OFFLINE),
  };
}
