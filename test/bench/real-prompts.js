/** Workloads in words. How often a draft is right after random tokens says nothing about real text. */
import { randomUUID } from 'node:crypto';

const QUESTIONS = [
  'A tank is filled by one pipe in 6 hours and by another in 9, and a leak empties it in 18. How long does it take to fill ' +
    'with both pipes open? Reason step by step, and check your answer.',
  'Write a Python function that merges overlapping intervals. Explain how it works, and add some tests.',
  'Explain to a student why the seasons change, and why they are opposite in the two hemispheres.',
];

/** The sixteen quantiles of a log-normal distribution with a median of 64 and a σ of 1, dealt out to two groups. */
const TAIL = [
  [10, 29, 36, 59, 69, 114, 139, 412],
  [17, 23, 43, 50, 81, 96, 176, 239],
];

/** Each is a list of groups: a question, and the lengths of its samples. */
export const REAL_WORKLOADS = {
  'single-real': { groups: [[QUESTIONS[2], [256]]] },
  tail: { groups: TAIL.map((lengths, at) => [QUESTIONS[at], lengths]) },
};

/**
 * Request bodies for /v1/chat/completions. Contestants that get the same `round` write the same text. The salt keeps an
 * earlier run from helping.
 */
export function chatBodies({ groups }, round) {
  const cache_salt = randomUUID();
  return groups.flatMap(([content, lengths]) =>
    lengths.map((length, at) => ({
      messages: [{ role: 'user', content }],
      min_tokens: length,
      max_tokens: length,
      seed: 100 * round + at,
      temperature: 1,
      top_p: 1,
      logprobs: true,
      return_token_ids: true,
      cache_salt,
    })),
  );
}
