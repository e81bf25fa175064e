import type { Option } from 'commander';
import { flag, listFlag, switchFlag } from './flags.js';

/** Their values are the AccessOptions. */
export const accessFlags: Option[] = [
  listFlag('--api-key', 'key', 'keys, one of which clients must send as a bearer token'),
  flag('--admin-key <key>', 'the key that control routes need; it also works as an API key'),
  switchFlag('--open-control-routes', 'without an admin key, serve control routes to everyone who may generate'),
];
