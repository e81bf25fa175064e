// Gives turns the text of their tokens, each by the tokenizer of its own model.
import { fetchFleets, fetchTokenTexts, NotFound, Outage } from './api.js';
import type { Turn } from './replies.js';

const PER_CALL = { turns: 1024, tokens: 2 ** 18 };

const idsOf = (turn: Turn) => turn.prompt_token_ids.concat(turn.token_ids);

/** Undefined for the first model and its adapters. */
const samplerOf = ({ weight_versions: [span], model }: Turn) => (span ? span.model : (model ?? undefined));

export async function addTexts(turns: Turn[]): Promise<void> {
  for (const model of new Set(turns.map(samplerOf))) {
    const own = turns.filter((turn) => samplerOf(turn) === model);
    const texts = await textsBy(model, own).catch((error) => {
      if (error instanceof NotFound) return textsByAnyModel(own);
      throw error;
    });
    for (const [at, turn] of own.entries()) turn.texts = texts[at];
  }
}

async function textsBy(model: string | undefined, turns: Turn[]): Promise<string[][]> {
  const texts: string[][] = [];
  for (const waiting = turns.map(idsOf); waiting.length > 0; ) {
    let tokens = 0;
    const full = waiting.findIndex((ids, at) => {
      tokens += ids.length;
      return at > 0 && (at === PER_CALL.turns || tokens > PER_CALL.tokens);
    });
    texts.push(...(await fetchTokenTexts(waiting.splice(0, full < 0 ? Infinity : full), model)));
  }
  return texts;
}

/** A deleted snapshot does not say whose it was. A tokenizer is the right one if it spells a stored reply. */
async function textsByAnyModel(turns: Turn[]): Promise<string[][]> {
  const [first] = await fetchFleets();
  for (const model of first?.models ?? []) {
    const texts = await textsBy(model, turns).catch((error) => (error instanceof Outage ? Promise.reject(error) : []));
    const spells = ({ message: { content } }: Turn, at: number) =>
      content?.trim() && texts[at]?.join('').includes(content.trim());
    if (turns.some(spells)) return texts;
  }
  return [];
}
