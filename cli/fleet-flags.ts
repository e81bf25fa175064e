import type { Option } from 'commander';
import { KEEP_CHECKPOINTS } from '../gateway/fleet/checkpoints.js';
import { flag, integer, listFlag } from './flags.js';

/** Workers take it too. */
export const checkpointDirFlag = flag(
  '--checkpoint-dir <folder>',
  'where updated weights are kept, shared by all gateways and workers',
);

/** Their values are the fleet's options. */
export const fleetFlags: Option[] = [
  listFlag('--weights-root', 'folder', 'allow weight updates from folders under this one'),
  checkpointDirFlag,
  flag('--keep-checkpoints <count>', 'how many checkpoints stay there').argParser(integer(1)).default(KEEP_CHECKPOINTS),
];
