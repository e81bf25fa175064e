import { InvalidArgumentError, type Option } from 'commander';
import { gatewayDefaults } from '../gateway/gateway-options.js';
import { normalHost } from '../gateway/resources/text/images/image-download.js';
import { commaList, flag, integer, listFlag, positiveSeconds } from './flags.js';

function hostList(text: string, previous: string[]): string[] {
  try {
    return [...previous, ...commaList(text).map(normalHost)];
  } catch (error) {
    throw new InvalidArgumentError((error as Error).message);
  }
}

/** What the gateway takes in: bodies, and images by URL. */
export const intakeFlags: Option[] = [
  flag('--upload-timeout <seconds>', 'close a request whose headers, or next 64 KiB of body, take longer')
    .argParser(positiveSeconds)
    .default(gatewayDefaults.uploadTimeout),
  flag('--body-budget-mib <size>', 'room for the bodies of running requests, in each class of size')
    .argParser(integer(1))
    .default(gatewayDefaults.bodyBudgetMib, "an eighth of Node's heap"),
  listFlag('--allowed-media-domains', 'host', "HOST or HOST:PORT that an image's URL may name").argParser(hostList),
];
