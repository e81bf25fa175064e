import type { Option } from 'commander';
import { gatewayDefaults } from '../gateway/gateway-options.js';
import { flag, integer, switchFlag } from './flags.js';

/** A gateway has these, and so has a worker, for the engine that it starts. */
export const replayFlags: Option[] = [
  switchFlag('--return-sampling-mask', 'give sampling masks to every request with a filter on /inference/v1/generate'),
  flag('--max-sampling-mask <count>', 'the top_k of a request that has a sampling mask and no top_k, and its limit')
    .argParser(integer(1, 2 ** 20))
    .default(gatewayDefaults.maxSamplingMask),
  switchFlag(
    '--enable-return-routed-experts',
    "give routed experts to every request on vLLM's routes, and keep them in sessions",
  ),
];
