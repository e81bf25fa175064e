// Renders a template as jinja2 does for transformers, or fails with a message that names the construct.
import { LRUCache } from 'lru-cache';
import { Scope } from './evaluate.js';
import { textOfFrame } from './execute.js';
import { globals } from './globals.js';
import { loads } from './json.js';
import { parse } from './parser.js';
import type { Frame } from './syntax.js';
import type { Dict } from './values.js';

const templates = new LRUCache<string, Frame>({ max: 4, memoMethod: (source) => parse(source) });

/** On a thread, a template's refusal must not look like the thread's own failure. */
export function tryRender(input: Parameters<typeof render>[0]): string | { refusal: string } {
  try {
    return render(input);
  } catch (error) {
    return { refusal: (error as Error).message };
  }
}

/** `variables` are JSON objects, and a later one's keys replace an earlier one's. */
export function render({ source, variables }: { source: string; variables: string[] }): string {
  const given = new Scope();
  for (const [name, value] of Object.entries(globals)) given.variables.set(name, value);
  for (const json of variables) {
    for (const [name, value] of (loads(json) as Dict).entries()) given.variables.set(name as string, value);
  }
  return textOfFrame(templates.memo(source), new Scope(given));
}
