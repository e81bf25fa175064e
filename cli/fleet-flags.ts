import type { Option } from 'commander';
import { KEEP_CHECKPOINTS } from '../gateway/fleet/checkpoints.js';
import { flag, integer, listFlag } from './flags.js';

/** Their values are the fleet's options. */
export const fleetFlags: Option[] = [
  listFlag('--weights-root', 'folder', 'allow weight updates from folders under this one'),
  flag('--checkpoint-dir <folder>', 'where updated weights are kept, shared by all gateways and workers'),
  flag('--keep-checkpoints <count>', 'how many checkpoints stay there').argParser(integer(1)).default(KEEP_CHECKPOINTS),
];
