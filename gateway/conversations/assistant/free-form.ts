// A free-form tool takes one text. A model writes its call as any other, with that text as the only argument.

export const freeFormArguments = (input: string) => JSON.stringify({ input });

/** The text in a well-formed call's arguments. Undefined if they hold anything else, which the text could not give back. */
export function freeFormInput(json: string): string | undefined {
  const { input, ...others } = JSON.parse(json) as Record<string, unknown>;
  return typeof input === 'string' && Object.keys(others).length === 0 ? input : undefined;
}
