// A stored turn's values for each token, besides its IDs and the reply's logprobs.
import { columnModes } from '../../generation/settings/logprobs-modes.js';
import type { TokenRecord } from '../../generation/token-record.js';
import type { StoredTurn } from './session-format.js';

type StoredColumns = Pick<StoredTurn, 'rawLogprobs' | 'temperedLogprobs' | 'forcedPositions'>;

/** A column that equals another is stored as that one's name. */
export function storedColumns(record: TokenRecord): StoredColumns {
  const raw = record.column('raw');
  const tempered = record.column('tempered');
  return {
    rawLogprobs: raw === record.logprobs ? 'same' : raw,
    temperedLogprobs: tempered === record.logprobs ? 'same' : tempered && tempered === raw ? 'raw' : tempered,
    forcedPositions: record.forcedPositions,
  };
}

/** `sampling` is that of the turn's exchange. What the turn does not state is given where those settings prove it. */
export function columnsOf(turn: Pick<StoredTurn, 'tokenIds' | 'logprobs'> & StoredColumns, sampling: string) {
  const raw = turn.rawLogprobs === 'same' ? turn.logprobs : turn.rawLogprobs;
  const { temperedLogprobs, forcedPositions } = turn.forcedPositions ? turn : provenColumns(turn.tokenIds, sampling);
  const lossMask = turn.tokenIds.map((): number => 1);
  for (const position of forcedPositions ?? []) lossMask[position] = 0;
  return {
    raw_logprobs: raw,
    tempered_logprobs:
      temperedLogprobs === 'same' ? turn.logprobs : temperedLogprobs === 'raw' ? raw : temperedLogprobs,
    loss_mask: lossMask,
  };
}

function provenColumns(tokenIds: number[], sampling: string): StoredColumns {
  const settings = JSON.parse(sampling);
  const { logprobs, tempered } = columnModes(settings, settings.structured_outputs);
  const forced = new Set(settings.allowed_token_ids).size === 1 ? Infinity : (settings.forced_token_ids?.length ?? 0);
  return {
    temperedLogprobs: tempered === logprobs ? 'same' : tempered === 'raw' ? 'raw' : undefined,
    forcedPositions: [...tokenIds.slice(0, forced).keys()],
  };
}
