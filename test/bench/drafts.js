/** What drafts gain. The prompts are words, as the text that follows random tokens says nothing about real text. */
import { randomUUID } from 'node:crypto';
import { drive } from './client.js';
import { alternate, contestants } from './contestants.js';

const QUESTIONS = [
  'A tank is filled by one pipe in 6 hours and by another in 9, and a leak empties it in 18. How long does it take to fill ' +
    'with both pipes open? Reason step by step, and check your answer.',
  'Write a Python function that merges overlapping intervals. Explain how it works, and add some tests.',
  'Explain to a student why the seasons change, and why they are opposite in the two hemispheres.',
];

/** Each is a list of groups: a question, and the lengths of its samples. */
const WORKLOADS = {
  'single, arithmetic': [[QUESTIONS[0], [256]]],
  'single, code': [[QUESTIONS[1], [256]]],
  'single, prose': [[QUESTIONS[2], [256]]],
  // The sixteen quantiles of a log-normal distribution with a median of 64 and a σ of 1.
  tail: [
    [QUESTIONS[0], [10, 29, 36, 59, 69, 114, 139, 412]],
    [QUESTIONS[1], [17, 23, 43, 50, 81, 96, 176, 239]],
  ],
};

/** Servers that get the same `round` write the same text. The salt keeps an earlier round from helping. */
function send(server, groups, round) {
  const settings = { temperature: 1, top_p: 1, logprobs: true, return_token_ids: true, cache_salt: randomUUID() };
  const bodies = groups.flatMap(([content, lengths]) =>
    lengths.map((length, at) => ({
      messages: [{ role: 'user', content }],
      min_tokens: length,
      max_tokens: length,
      seed: 100 * round + at,
      ...settings,
    })),
  );
  return drive(server, '/v1/chat/completions', bodies, { stream: false });
}

export async function draftGain({ model, rounds }, results) {
  const tokenwire = Object.entries({ without: '--disable-drafts', with: '' }).map(([name, value]) => ({ name, value }));
  const turns = [];
  for (const contestant of contestants({ model, tokenwire })) {
    const server = await contestant.start();
    // This is long enough for the int8 copy to be made.
    await send(server, [['Tell me a story.', [80]]], 0);
    turns.push({ server, round: 0 });
  }
  for (const turn of alternate(turns, rounds)) {
    turn.round++;
    for (const [name, groups] of Object.entries(WORKLOADS)) {
      const { seconds } = await send(turn.server, groups, turn.round);
      results.add(name, turn.server.name, { Seconds: seconds });
    }
  }
  results.compare(['without']);
}
