/** Columns as plain lists: `logprobs`, `topLogprobs` (a list of alternatives), `ranks`, and any other in camel case. */
import assert from 'node:assert/strict';
import { COLUMNS, Column, Columns, logprobCells, wants } from '#proto/columns.js';

const camelCase = (name) => name.replace(/_(.)/g, (_, letter) => letter.toUpperCase());
const LISTS = ['top_ids', 'top_logprobs', 'given_logprobs'];
const NAMES = Object.keys(COLUMNS).filter((name) => !LISTS.includes(name));

/** A column of fixed width is one flat list, from the input position `inputRowsFrom`. */
export function toColumns(start, { topLogprobs = [], inputRowsFrom, ...lists }) {
  const columns = new Columns();
  const column = (name) =>
    columns.get(name) ?? columns.add(new Column(name, COLUMNS[name].positions === 'input' ? inputRowsFrom : start));
  for (const name of NAMES) for (const cell of lists[camelCase(name)] ?? []) column(name).push(cell);
  for (const top of topLogprobs) {
    for (const [name, cell] of Object.entries(logprobCells(undefined, top))) if (cell) column(name).push(cell);
  }
  return columns.toMessages();
}

/** An update in the contract's form. The loss mask has its zeros at `forcedPositions` and at the request's forced tokens. */
export function encodeUpdate({ promptScores, forcedPositions = [], ...update }, sampling = {}) {
  const { start = 0, tokenIds = [] } = update;
  const forced = (position) => forcedPositions.includes(position) || position < sampling.forcedTokenIds?.length;
  const lossMask = wants(sampling, 'loss_mask') ? tokenIds.map((_, at) => Number(!forced(start + at))) : undefined;
  return {
    ...update,
    columns: update.columns ?? toColumns(start, { lossMask, ...update }),
    promptScores: promptScores && { start: promptScores.start, columns: toColumns(promptScores.start, promptScores) },
  };
}

/** The lists in an update's or a score's columns, which are empty for those that it lacks. */
export function fromColumns({ start, columns: messages }) {
  const columns = new Columns();
  for (const message of messages ?? []) {
    columns.add(new Column(message.name, message.start)).receive(message);
    assert(message.start === start || COLUMNS[message.name].positions === 'input', `${message.name} starts elsewhere`);
  }
  const rows = (column, read) => Array.from({ length: column ? column.end - start : 0 }, (_, at) => read(start + at));
  const lists = NAMES.map((name) => {
    const column = columns.get(name);
    const ragged = COLUMNS[name].width === 'ragged';
    return [camelCase(name), ragged ? rows(column, (at) => column.list(at, at + 1)) : (column?.list() ?? [])];
  });
  const topLogprobs = rows(columns.get('top_ids') ?? columns.get('given_logprobs'), (at) => columns.alternatives(at));
  return { ...Object.fromEntries(lists), topLogprobs };
}

/** Adds to a received update, and to its scores, their columns as lists. */
export function decodeUpdate(update) {
  if (update.promptScores) Object.assign(update.promptScores, fromColumns(update.promptScores));
  return Object.assign(update, fromColumns(update));
}

/** Appends an update's lists to those of a record. */
export function foldColumns(record, update) {
  for (const [name, list] of Object.entries(fromColumns(update))) {
    record[name] ??= [];
    for (const item of list) record[name].push(item);
  }
}
