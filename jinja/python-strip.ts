/** Unlike JavaScript's white space, Python's has U+001C to U+001F and U+0085, and lacks U+FEFF. */
export const WHITE_SPACE =
  '\t\n\v\f\r\x1c\x1d\x1e\x1f \x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a' +
  '\u2028\u2029\u202f\u205f\u3000';

export type StripMethod = 'strip' | 'lstrip' | 'rstrip';

/** Python's `str.strip(characters)` and its one-sided forms. */
export function pythonStrip(text: string, method: StripMethod, characters = WHITE_SPACE): string {
  const stripped = [...characters];
  let start = 0;
  let end = text.length;
  while (method !== 'rstrip') {
    const found = stripped.find((character) => text.startsWith(character, start));
    if (!found) break;
    start += found.length;
  }
  while (method !== 'lstrip' && end > start) {
    const found = stripped.find((character) => text.endsWith(character, end));
    if (!found) break;
    end -= found.length;
  }
  return text.slice(start, end);
}
