// A plug-in that closes a <think> span once the output has spent `thinking_budget` tokens in it. It reads text, not
// IDs, because a model may spell a marker with one token or with several, and in more than one way.
import type { Plugin } from './plugin.js';

const OPEN = '<think>';
const CLOSE = '</think>';

const thinkingBudget: Plugin = ({ tokens, special }) => {
  /** By how many characters of CLOSE have been written: the longest token that goes on with it. */
  const closers = Array.from(CLOSE, (_, written) => {
    const candidates = Array.from(CLOSE.slice(written), (_, cut) => CLOSE.slice(written, CLOSE.length - cut));
    return candidates.map((text) => tokens.lastIndexOf(text)).find((id) => id >= 0);
  });
  if (closers.includes(undefined)) throw new Error(`The vocabulary cannot spell ${CLOSE}.`);

  return ({ promptIds, arguments: { thinking_budget: budget } }) => {
    if (typeof budget !== 'number' || !Number.isInteger(budget) || budget < 0) {
      throw new Error('vllm_xargs.thinking_budget must be an integer of at least 0.');
    }
    let thinking = false;
    /** The end of the text, where a marker may have begun. */
    let tail = '';
    const read = (id: number) => {
      const text = tail + tokens[id];
      const [opened, closed] = [text.lastIndexOf(OPEN), text.lastIndexOf(CLOSE)];
      if (opened !== closed) thinking = opened > closed;
      tail = text.slice(1 - CLOSE.length);
    };
    // Only the turn that is being written counts: an earlier one may merely mention the marker.
    const turn = promptIds.findLastIndex((id) => special.has(id));
    for (const id of promptIds.slice(Math.max(turn, 0))) read(id);

    let position = 0;
    let spent = 0;
    return (outputIds) => {
      for (; position < outputIds.length; position++) {
        if (thinking) spent++;
        read(outputIds[position] as number);
      }
      if (!thinking || spent < budget) return undefined;
      const written = closers.findLastIndex((_, length) => tail.endsWith(CLOSE.slice(0, length)));
      return { allow: [closers[written] as number] };
    };
  };
};

export default thinkingBudget;
