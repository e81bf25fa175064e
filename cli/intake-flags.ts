import type { Option } from 'commander';
import { gatewayDefaults } from '../gateway/gateway-options.js';
import { flag, integer, positiveSeconds } from './flags.js';

/** Their values are the IntakeOptions. */
export const intakeFlags: Option[] = [
  flag('--upload-timeout <seconds>', 'close a request whose headers, or next 64 KiB of body, take longer')
    .argParser(positiveSeconds)
    .default(gatewayDefaults.uploadTimeout),
  flag('--body-budget-mib <size>', 'room for the bodies of running requests, in each class of size')
    .argParser(integer(1))
    .default(gatewayDefaults.bodyBudgetMib, "an eighth of Node's heap"),
];
