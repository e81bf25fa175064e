import { InvalidArgumentError, type Option } from 'commander';
import { parse } from 'jsonc-parser';
import { KEEP_CHECKPOINTS } from '../gateway/fleet/checkpoints.js';
import { uploadDefaults } from '../gateway/fleet/uploads.js';
import { flag, integer, listFlag, positiveSeconds, switchFlag } from './flags.js';

/** Workers take it too. */
export const checkpointDirFlag = flag(
  '--checkpoint-dir <folder>',
  'where updated weights are kept; gateways and workers may share it (default: a temporary folder)',
);

/** NAME=PATH, or vLLM's JSON form. */
function adapterModule(text: string, previous: { name: string; folder: string }[]) {
  const [, ...parts] = /^(.*?)=(.*)$/s.exec(text) ?? [];
  const { name, path } = text.startsWith('{') ? Object(parse(text)) : { name: parts[0], path: parts[1] };
  if (![name, path].every((part) => part && typeof part === 'string'))
    throw new InvalidArgumentError('Expected NAME=PATH.');
  if (name === 'default') throw new InvalidArgumentError('"default" names the base model.');
  return [...previous, { name, folder: path }];
}

/** Their values are the fleet's options. */
export const fleetFlags: Option[] = [
  listFlag('--weights-root', 'folder', 'allow weight updates from folders under this one'),
  flag('--lora-modules <name=path...>', 'adapters to load at start-up').argParser(adapterModule).default([], 'none'),
  switchFlag(
    '--ignore-updated-tokenizer',
    "take an update's weights even if its tokenizer, template or EOS tokens differ",
  ),
  checkpointDirFlag,
  flag('--keep-checkpoints <count>', 'how many checkpoints stay there').argParser(integer(1)).default(KEEP_CHECKPOINTS),
  flag('--max-upload-gib <size>', 'the most that one upload of weights may hold; 0 turns uploads off')
    .argParser(integer(0))
    .default(uploadDefaults.maxUploadGib),
  flag('--upload-expiry <seconds>', 'remove an upload that has had no file or commit for this long')
    .argParser(positiveSeconds)
    .default(uploadDefaults.uploadExpiry),
];
